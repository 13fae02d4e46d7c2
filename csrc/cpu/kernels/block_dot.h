// The dot product of two short contiguous runs, summed in their own type.
#pragma once

#include "cpu/kernels/vector.h"

namespace pk::cpu::PK_ISA {

template <class T>
PK_INLINE T block_dot(const T* a, const T* b, int64_t count) {
  constexpr int kChains = 4;
  Vec<T> sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains * kLanes<T> <= count; i += kChains * kLanes<T>) {
    PK_UNROLL
    for (int chain = 0; chain < kChains; ++chain)
      sums[chain] =
          multiply_add(load(a + i + chain * kLanes<T>), load(b + i + chain * kLanes<T>), sums[chain]);
  }
  for (; i + kLanes<T> <= count; i += kLanes<T>) sums[0] = multiply_add(load(a + i), load(b + i), sums[0]);
  if (const LaneMask rest = first_lanes(static_cast<int>(count - i)))
    sums[1] = multiply_add(load_lanes(a + i, rest), load_lanes(b + i, rest), sums[1]);
  return sum_lanes<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace pk::cpu::PK_ISA
