// Which cores our threads may use, and moves between them where Linux would be slow. Each move leaves the
// thread's affinity as it was.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <cstdint>
#include <optional>

namespace pk::cpu {

// This thread's affinity, or the cores of all OpenMP's places if OpenMP has bound it to the first. With
// OMP_PROC_BIND set, merely importing PyTorch does that. None on a machine that is too large for a cpu_set_t.
std::optional<cpu_set_t> allowed_cores();

// If this thread is on `core`, it goes to another.
void leave_core(int core);

// How long a thread has run, or -1.
int64_t nanoseconds_run(pthread_t thread);

// While this lives, `thread` has the caller's core. Afterwards it is sent away again.
class LentCore {
 public:
  explicit LentCore(pthread_t thread);
  LentCore(const LentCore&) = delete;
  ~LentCore();

 private:
  pthread_t thread_;
  int core_;
  cpu_set_t allowed_;
  bool is_lent_ = false;
};

}  // namespace pk::cpu
