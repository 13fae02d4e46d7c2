#include "cpu/cores.h"

#include <ctime>

namespace pk::cpu {
namespace {

bool may_run_on(pthread_t thread, int core, cpu_set_t& allowed) {
  return core >= 0 && core < CPU_SETSIZE && pthread_getaffinity_np(thread, sizeof allowed, &allowed) == 0 &&
         CPU_ISSET(core, &allowed);
}

void send_away(pthread_t thread, int core, const cpu_set_t& allowed) {
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  pthread_setaffinity_np(thread, sizeof others, &others);
  pthread_setaffinity_np(thread, sizeof allowed, &allowed);
}

}  // namespace

void leave_core(int core) {
  cpu_set_t allowed;
  if (sched_getcpu() == core && may_run_on(pthread_self(), core, allowed))
    send_away(pthread_self(), core, allowed);
}

int64_t nanoseconds_run(pthread_t thread) {
  clockid_t clock;
  timespec time;
  if (pthread_getcpuclockid(thread, &clock) != 0 || clock_gettime(clock, &time) != 0) return -1;
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

LentCore::LentCore(pthread_t thread) : thread_(thread), core_(sched_getcpu()) {
  if (!may_run_on(thread, core_, allowed_)) return;
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(core_, &only);
  is_lent_ = pthread_setaffinity_np(thread, sizeof only, &only) == 0;
}

LentCore::~LentCore() {
  cpu_set_t now;  // If someone has set another affinity meanwhile, that stands.
  if (is_lent_ && may_run_on(thread_, core_, now) && CPU_COUNT(&now) == 1)
    send_away(thread_, core_, allowed_);
}

}  // namespace pk::cpu
