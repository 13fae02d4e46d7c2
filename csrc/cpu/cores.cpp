#include "cpu/cores.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <string>
#include <vector>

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

bool is_binding_asked_for() {
  constexpr const char* kSettings[] = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  return std::any_of(std::begin(kSettings), std::end(kSettings),
                     [](const char* name) { return std::getenv(name); });
}

// There may be several, since each wheel brings its own.
std::vector<std::string> openmp_libraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        const std::string path = library->dlpi_name ? library->dlpi_name : "";
        for (const char* name : {"libgomp", "libomp", "libiomp"})
          if (path.find(name) != path.npos) static_cast<std::vector<std::string>*>(found)->push_back(path);
        return 0;
      },
      &paths);
  return paths;
}

// OpenMP took them from the affinity that the process had before, so `taskset` is still obeyed.
std::vector<cpu_set_t> places_of(void* library) {
  const auto count = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_places"));
  const auto size_of = reinterpret_cast<int (*)(int)>(dlsym(library, "omp_get_place_num_procs"));
  const auto list = reinterpret_cast<void (*)(int, int*)>(dlsym(library, "omp_get_place_proc_ids"));
  const auto cores_before = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_procs"));
  if (!count || !size_of || !list || !cores_before) return {};
  std::vector<cpu_set_t> places(count());
  // GOMP_CPU_AFFINITY alone may name cores from outside that affinity, of which only the size is known.
  cpu_set_t all{};
  for (int place = 0; place < static_cast<int>(places.size()); ++place) {
    std::vector<int> cores(size_of(place));
    list(place, cores.data());
    for (int core : cores) CPU_SET(core, &places[place]);
    CPU_OR(&all, &all, &places[place]);
    if (CPU_COUNT(&all) > cores_before()) places.resize(place);
  }
  return places;
}

}  // namespace

std::optional<cpu_set_t> allowed_cores() {
  cpu_set_t own;
  if (sched_getaffinity(0, sizeof own, &own) != 0) return std::nullopt;
  if (!is_binding_asked_for()) return own;
  cpu_set_t allowed = own;
  for (const std::string& path : openmp_libraries()) {
    void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!library) continue;
    const std::vector<cpu_set_t> places = places_of(library);
    dlclose(library);
    if (places.empty() || !CPU_EQUAL(&places.front(), &own)) continue;  // The affinity is the user's own.
    for (const cpu_set_t& place : places) CPU_OR(&allowed, &allowed, &place);
  }
  return allowed;
}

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
