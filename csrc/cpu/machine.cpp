#include "cpu/machine.h"

#include <unistd.h>

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "core/errors.h"
#include "cpu/cores.h"

namespace pk::cpu {

// kernels/ is compiled once into each of these namespaces. `make demo` links only one, and leaves the rest
// null.
#define PK_DECLARE(isa)                                          \
  namespace isa {                                                \
  [[gnu::weak]] const Backend& backend();                        \
  [[gnu::weak]] std::string llvm_of(Opcode opcode, DType dtype); \
  }
PK_DECLARE(avx512)
PK_DECLARE(avx2)
PK_DECLARE(neon)
PK_DECLARE(generic)

namespace {

struct Isa {
  const char* name;
  const Backend& (*backend)();
  std::string (*llvm_of)(Opcode, DType);
};

const std::vector<Isa>& isas() {
  // Never destroyed, since a daemon thread may outlast static destructors.
  static const std::vector<Isa>& found = *[] {
    auto& list = *new std::vector<Isa>;
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
      list.push_back({"avx512", avx512::backend, avx512::llvm_of});
    if (has_avx2) list.push_back({"avx2", avx2::backend, avx2::llvm_of});
#elif defined(__aarch64__)
    list.push_back({"neon", neon::backend, neon::llvm_of});
#endif
    list.push_back({"generic", generic::backend, generic::llvm_of});
    return &list;
  }();
  return found;
}

std::atomic<const Isa*> selected{nullptr};

const Isa& selected_isa() {
  if (!selected) {
    const char* setting = std::getenv("PYKERNELS_ISA");
    select_isa(setting && *setting ? setting : isas().front().name);
  }
  return *selected;
}

int64_t read_l2_cache_bytes() {
  int64_t bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  if (bytes > 0) return bytes;
  int64_t kibibytes = 0;  // On Arm only the kernel knows.
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index2/size") >> kibibytes;
  return kibibytes > 0 ? kibibytes << 10 : 512 << 10;
}

}  // namespace

int usable_cores() {
  if (const std::optional<cpu_set_t> cores = allowed_cores()) return CPU_COUNT(&*cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

int64_t l2_cache_bytes() {
  // A larger figure is a cache that several cores share.
  static const int64_t bytes = std::clamp<int64_t>(read_l2_cache_bytes(), 256 << 10, 2 << 20);
  return bytes;
}

#if defined(__x86_64__)
bool multiplies_bfloat16_pairs() { return __builtin_cpu_supports("avx512bf16"); }
bool multiplies_int8_quads() { return __builtin_cpu_supports("avx512vnni"); }
#elif defined(__aarch64__)
constexpr unsigned long kHasBFloat16 = 1 << 14, kHasDotProduct = 1 << 20;  // Older headers lack their names.
bool multiplies_bfloat16_pairs() { return getauxval(AT_HWCAP2) & kHasBFloat16; }
bool multiplies_int8_quads() { return getauxval(AT_HWCAP) & kHasDotProduct; }
#else
bool multiplies_bfloat16_pairs() { return false; }
bool multiplies_int8_quads() { return false; }
#endif

std::vector<std::string> usable_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : isas())
    if (isa.backend) names.push_back(isa.name);
  return names;
}

std::string current_isa() { return selected_isa().name; }

void select_isa(const std::string& name) {
  std::string known;
  for (const Isa& isa : isas()) {
    if (name == isa.name) {
      if (!isa.backend)
        throw ValueError("the ", name, " kernels were left out by `make demo`; `make build` builds them all");
      selected = &isa;
      return;
    }
    known += text(known.empty() ? "" : ", ", isa.name);
  }
  throw ValueError("PYKERNELS_ISA is '", name, "', but this processor runs only: ", known);
}

const Backend& backend() { return selected_isa().backend(); }

std::string llvm_of(Opcode opcode, DType dtype) { return selected_isa().llvm_of(opcode, dtype); }

}  // namespace pk::cpu
