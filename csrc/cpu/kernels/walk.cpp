#include "cpu/kernels/walk.h"

namespace pk::cpu::PK_ISA {

#define PK_WIDE_WALKS(T)                                                  \
  template void Walk::read_wide(const char*, int64_t, int64_t, T*) const; \
  template void Walk::write_wide(char*, int64_t, int64_t, const T*) const;
PK_EACH_INEXACT_TYPE(PK_WIDE_WALKS)
PK_WIDE_WALKS(int32_t)
PK_WIDE_WALKS(int64_t)

}  // namespace pk::cpu::PK_ISA
