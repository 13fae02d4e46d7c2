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
#include <mutex>
#include <thread>

#include "core/errors.h"
#include "cpu/machine.h"

namespace pk::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two calls from Python, and too short to show in a process that is idle.
constexpr auto kSpinTime = std::chrono::microseconds(200);
// A yield is a system call, which would add to the time of the shortest tasks.
constexpr auto kEagerTime = std::chrono::microseconds(20);
// A worker that loses its core in mid-task holds up its caller for milliseconds. After that, short jobs run
// on the caller alone for a while, so that such stalls stay a small share of the time.
constexpr auto kShortTask = std::chrono::microseconds(100), kStall = std::chrono::microseconds(1000);
constexpr auto kLongestAlone = std::chrono::milliseconds(100);
constexpr int kAloneForEachStall = 25;
// Handing work to a spinning thread and collecting it costs a few thousand cycles.
constexpr double kCyclesWorthAThread = 12'000;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// When the other cores are busy, Linux wakes a worker on its caller's, where the two only take turns. Half of
// a busy core is worth more.
void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || core >= CPU_SETSIZE || sched_getcpu() != core ||
      sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

// A place to wait for a condition on atomics: spin for a moment, then sleep until `wake`.
class WaitingRoom {
 public:
  template <class Condition>
  void wait(bool spin, const Condition& ready) {
    if (spin && spin_until(ready)) return;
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
  template <class Condition>
  static bool spin_until(const Condition& ready) {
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
    } while (now < start + kSpinTime);
    return false;
  }

  std::mutex mutex_;
  std::condition_variable signal_;
  std::atomic<int> sleepers_{0};
};

class Pool {
 public:
  // Whether a short job lately waited for a worker that had lost its core.
  bool has_stalled() const { return Clock::now() < alone_until_.load(std::memory_order_relaxed); }
  void forget_stall() { alone_until_ = Clock::time_point{}; }

  // False if another caller has the pool.
  bool try_run(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    const Clock::time_point start = Clock::now();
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
    const Clock::time_point worked = Clock::now();
    caller_room_.wait(true, [&] { return unfinished_ == 0; });
    if (const auto stall = Clock::now() - worked; worked - start < kShortTask && stall > kStall)
      alone_until_ = worked + std::min<Clock::duration>(kAloneForEachStall * stall, kLongestAlone);
    const std::exception_ptr failure = std::move(failure_);
    failure_ = nullptr;
    failed_ = false;
    busy_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  void start_workers(int count) {
    try {
      for (; workers_ < count; ++workers_) std::thread(&Pool::work, this, workers_).detach();
    } catch (const std::exception&) {
      // Out of threads. Those that exist do the same tasks.
    }
  }

  void work(int worker) {
    pthread_setname_np(pthread_self(), "pykernels");
    for (;;) {
      workers_room_.wait(worker < cores_, [&] { return unclaimed_ > 0 && worker < helpers_; });
      if (helpers_ < cores_) leave_core(caller_core_.load(std::memory_order_relaxed));
      claim_tasks();
    }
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
  std::atomic<Clock::time_point> alone_until_{};
  std::exception_ptr failure_;
  int workers_ = 0;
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
std::atomic<int> chosen_thread_count{0};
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
  return static_cast<int>(std::min<long>(asked > 0 ? asked : usable_cores(), kMaxThreads));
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

int threads_worth(double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesWorthAThread, 1, thread_count()));
}

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
  threads = static_cast<int>(std::min<int64_t>({threads, thread_count(), count}));
  const bool holds_back = threads > 1 && pool().has_stalled();
  if (threads > 1 && !holds_back && pool().try_run(count, threads, task, context)) return;
  const Clock::time_point start = holds_back ? Clock::now() : Clock::time_point{};
  for (int64_t index = 0; index < count; ++index) {
    task(context, index);
    if (!holds_back || Clock::now() - start < 2 * kShortTask) continue;
    pool().forget_stall();  // This job is long, so the workers take part in the rest.
    return parallel_for(count - index - 1, threads, [&](int64_t rest) { task(context, index + 1 + rest); });
  }
}

}  // namespace pk::cpu
