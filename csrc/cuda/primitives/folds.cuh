// What reductions, scans and scatters fold with.
#pragma once

#include "cuda/primitives/numbers.cuh"

namespace pk::cuda {

// The type of a running total.
template <class T>
using TotalOf = std::conditional_t<kIsComplex<T>, Complex<double>,
                                   std::conditional_t<std::is_floating_point_v<Wide<T>>, double, int64_t>>;

template <class Total>
PK_DEVICE Total identity_of(Combine combine) {
  if constexpr (std::is_same_v<Total, double>) {
    if (combine == Combine::Max || combine == Combine::Min)
      return combine == Combine::Max ? -INFINITY : INFINITY;
  } else if constexpr (std::is_same_v<Total, int64_t>) {
    if (combine == Combine::Max || combine == Combine::Min)
      return combine == Combine::Max ? INT64_MIN : INT64_MAX;
  }
  return convert<Total>(int32_t{combine == Combine::Mul});
}

// Calls `function` with the fold that `combine` names, which is not Assign. Max and Min pass on a NaN.
template <class T, class Function>
PK_DEVICE void with_fold(Combine combine, const Function& function) {
  if (combine == Combine::Add) return function([](T a, T b) { return plus(a, b); });
  if constexpr (!kIsComplex<T>) {
    if (combine == Combine::Max) return function([](T a, T b) { return (b > a) | (b != b) ? b : a; });
    if (combine == Combine::Min) return function([](T a, T b) { return (b < a) | (b != b) ? b : a; });
  }
  function([](T a, T b) { return times(a, b); });
}

}  // namespace pk::cuda
