// What reductions, scans and scatters fold with.
#pragma once

#include "cpu/kernels/arithmetic.h"

namespace pk::cpu::PK_ISA {

// The type of a running sum or product. For why integers are unsigned, see with_sum_type.
template <class T>
using TotalOf =
    std::conditional_t<kIsComplex<T>, std::complex<double>,
                       std::conditional_t<std::is_integral_v<T>, typename Wrapping<T>::Type, double>>;

// These two pass on a NaN.
template <class T>
PK_INLINE T larger(T a, T b) {
  return (b > a) | (b != b) ? b : a;
}

template <class T>
PK_INLINE T smaller(T a, T b) {
  return (b < a) | (b != b) ? b : a;
}

}  // namespace pk::cpu::PK_ISA
