// The one pool of worker threads. Workers start on first use, sleep when idle, and start afresh in a
// forked child.
#pragma once

#include <cstdint>

namespace pk::cpu {

constexpr int kMaxThreads = 1024;

int thread_count();
void set_thread_count(int64_t count);

// For a CPU quota. It bounds the count that is taken from the cores, and none that the user gives.
void limit_default_threads(int most);

// How many threads work of about `cycles` repays waking.
int threads_worth(double cycles);

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context);

// Calls task(0) ... task(count - 1) on at most `threads` threads, the caller's among them, and passes on an
// exception from any. A task's result must not depend on which thread runs it.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  if (count == 1) return task(0);
  run_tasks(
      count, threads, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

// Where part `index` starts when `total` items are cut into `parts` near-equal runs.
constexpr int64_t share_start(int64_t total, int64_t parts, int64_t index) {
  return total / parts * index + (index < total % parts ? index : total % parts);
}

// Calls range(first, end) once a thread, on runs that cover [0, total).
template <class Range>
void parallel_ranges(int64_t total, int threads, const Range& range) {
  const int64_t parts = total < threads ? total : threads;
  parallel_for(parts, threads, [&](int64_t part) {
    range(share_start(total, parts, part), share_start(total, parts, part + 1));
  });
}

}  // namespace pk::cpu
