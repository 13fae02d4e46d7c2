// The caller works too, and waits only for tasks that a worker has claimed. So a worker that is asleep, or
// has lost its core, costs nothing but its help.
#include "cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/errors.h"
#include "cpu/cores.h"
#include "cpu/machine.h"

namespace pk::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two calls from Python, and too short to show in a process that is idle.
constexpr auto kSpinTime = std::chrono::microseconds(200);
// A yield is a system call, which would add to the time of the shortest tasks.
constexpr auto kEagerTime = std::chrono::microseconds(20);
// A worker that loses its core in mid-task would hold up its caller for milliseconds. A caller that has
// waited this long looks whether one has, by watching its clock for as long again.
constexpr auto kPatience = std::chrono::microseconds(15);
// Handing work to a spinning thread and collecting it costs a few thousand cycles.
constexpr double kCyclesWorthAThread = 12'000;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(const Condition& ready, Clock::duration longest) {
  if (ready()) return true;
  const auto start = Clock::now();
  auto now = start;
  do {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
      relax();
    }
    now = Clock::now();
    if (now > start + kEagerTime)
      std::this_thread::yield();  // The thread that we wait for may need this core.
  } while (now < start + longest);
  return false;
}

// A place to wait for a condition on atomics: spin for a moment, then sleep until `wake`.
class WaitingRoom {
 public:
  template <class Condition>
  void wait(bool spin, const Condition& ready) {
    if (spin && spin_until(ready, kSpinTime)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    signal_.wait(lock, ready);
    --sleepers_;
  }

  void wake() {
    if (sleepers_ == 0) return;
    mutex_.lock();  // A sleeper is now either before its test or inside its wait.
    mutex_.unlock();
    signal_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable signal_;
  std::atomic<int> sleepers_{0};
};

class Pool {
 public:
  // False if another caller has the pool.
  bool try_run(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    start_workers(threads - 1);
    task_ = task;
    context_ = context;
    count_ = count;
    helpers_ = threads - 1;
    caller_core_.store(sched_getcpu(), std::memory_order_relaxed);
    unfinished_ = count;
    unclaimed_ = count - 1;
    workers_room_.wake();
    run_task(0);  // Always the caller's, so that its share of the data stays in its cache.
    claim_tasks();
    wait_for_workers();
    const std::exception_ptr failure = std::move(failure_);
    failure_ = nullptr;
    failed_ = false;
    busy_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  struct alignas(64) Worker {
    pthread_t thread;
    int64_t had_run;  // When the caller last looked.
    std::atomic<bool> is_working{false};
  };

  void start_workers(int count) {
    if (static_cast<int>(workers_.size()) >= count) return;
    try {
      const std::optional<cpu_set_t> cores = allowed_cores();  // They would inherit OpenMP's binding.
      while (static_cast<int>(workers_.size()) < count) {
        workers_.reserve(count);
        auto worker = std::make_unique<Worker>();
        std::thread thread(&Pool::work, this, static_cast<int>(workers_.size()), worker.get());
        worker->thread = thread.native_handle();
        if (cores) pthread_setaffinity_np(worker->thread, sizeof *cores, &*cores);
        thread.detach();
        workers_.push_back(std::move(worker));
      }
    } catch (const std::exception&) {
      // Out of threads. Those that exist do the same tasks.
    }
  }

  void work(int number, Worker* worker) {
    pthread_setname_np(pthread_self(), "pykernels");
    for (;;) {
      workers_room_.wait(number < cores_, [&] { return unclaimed_ > 0 && number < helpers_; });
      // When the other cores are busy, Linux wakes a worker on its caller's, where the two only take turns.
      // Half of a busy core is worth more.
      if (helpers_ < cores_) leave_core(caller_core_.load(std::memory_order_relaxed));
      worker->is_working = true;
      claim_tasks();
      worker->is_working = false;
    }
  }

  void wait_for_workers() {
    const auto is_finished = [&] { return unfinished_ == 0; };
    if (spin_until(is_finished, kPatience)) return;
    std::optional<LentCore> lent;
    if (helpers_ < cores_) {
      for (auto& worker : workers_)
        worker->had_run = worker->is_working ? nanoseconds_run(worker->thread) : -1;
      if (spin_until(is_finished, kPatience)) return;
      for (const auto& worker : workers_)
        if (!lent && worker->had_run >= 0 && worker->is_working &&
            nanoseconds_run(worker->thread) == worker->had_run)
          lent.emplace(worker->thread);
    }
    caller_room_.wait(true, is_finished);
  }

  // The job's fields are read only while holding one of its tasks, which keeps the job from ending.
  void claim_tasks() {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      run_task(count_ - left);
      left = unclaimed_;
    }
  }

  void run_task(int64_t index) {
    try {
      task_(context_, index);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) caller_room_.wake();
  }

  const int cores_ = usable_cores();
  std::atomic<bool> busy_{false}, failed_{false};
  std::exception_ptr failure_;
  std::vector<std::unique_ptr<Worker>> workers_;
  WaitingRoom workers_room_, caller_room_;

  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int> helpers_{0}, caller_core_{-1};
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

// Never freed: detached workers use it until the process ends, and after a fork its locks may be held.
std::atomic<Pool*> current_pool{nullptr};
std::atomic<int> chosen_thread_count{0}, most_by_default{kMaxThreads};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* existing = current_pool;
  if (existing) return *existing;
  Pool* fresh = new Pool;
  if (current_pool.compare_exchange_strong(existing, fresh)) return *fresh;
  delete fresh;
  return *existing;
}

int default_thread_count() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const long asked = setting ? std::strtol(setting, nullptr, 10) : 0;
  return static_cast<int>(
      std::min<long>(asked > 0 ? asked : std::min<int>(usable_cores(), most_by_default), kMaxThreads));
}

}  // namespace

int thread_count() {
  if (chosen_thread_count == 0) chosen_thread_count = default_thread_count();
  return chosen_thread_count;
}

void set_thread_count(int64_t count) {
  if (count < 1 || count > kMaxThreads)
    throw ValueError("set_num_threads: n is ", count, ", but must be from 1 to ", kMaxThreads);
  chosen_thread_count = static_cast<int>(count);
}

void limit_default_threads(int most) { most_by_default = std::max(most, 1); }

int threads_worth(double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesWorthAThread, 1, thread_count()));
}

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
  threads = static_cast<int>(std::min<int64_t>({threads, thread_count(), count}));
  if (threads > 1 && pool().try_run(count, threads, task, context)) return;
  for (int64_t index = 0; index < count; ++index) task(context, index);
}

}  // namespace pk::cpu
