// What elementwise arithmetic is written in, beside the operators. It has no branch and no `?:`, so the same
// source works on a vector, for the interpreter, and on a Symbol (symbol.h), which writes it out as LLVM IR.
#pragma once

#include <cmath>
#include <limits>

#include "core/narrow.h"
#include "cpu/kernels/vector.h"

namespace pk::cpu::PK_ISA {

using std::abs, std::ceil, std::copysign, std::floor, std::rint, std::sqrt, std::trunc;

using Floats = Vec<float>;

template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class V, class = void>
struct Lanes {  // A single value.
  using Element = V;
};
template <class V>
struct Lanes<V, std::void_t<decltype(std::declval<V>()[0])>> {
  using Element = std::decay_t<decltype(std::declval<V>()[0])>;
  using Bits = Vec<Unsigned<Element>>;
};

template <class V>
using ElementOf = typename Lanes<V>::Element;
template <class V>
constexpr bool kIsSingle = std::is_same_v<ElementOf<V>, float>;

template <class V>
PK_INLINE V constant(ElementOf<V> value) {
  if constexpr (std::is_constructible_v<V, ElementOf<V>>) {
    return V(value);
  } else {
    return splat(value);
  }
}

template <class Mask, class V>
PK_INLINE V select(Mask mask, V if_true, V if_false) {
  return mask ? if_true : if_false;
}

template <class To, class From>
PK_INLINE To reinterpreted(From value) {
  return (To)value;
}

template <class V>
PK_INLINE auto to_bits(V x) {
  return reinterpreted<typename Lanes<V>::Bits>(x);
}

// The compiler makes one instruction of this.
template <class V, class = std::enable_if_t<!std::is_same_v<V, ElementOf<V>>>, class = decltype(V{}[0])>
PK_INLINE V sqrt(V x) {
  V root;
  for (int lane = 0; lane < kLanes<ElementOf<V>>; ++lane) root[lane] = std::sqrt(x[lane]);
  return root;
}

// A function of float64 lanes, applied to float32 ones.
template <class Function, class... Singles>
PK_INLINE Vec<float> in_double(const Function& function, Vec<float> first, Singles... others) {
  typedef double Wide __attribute__((vector_size(2 * kVectorBytes)));
  const auto half = [](Vec<float> x, int which) {
    const Wide wide = __builtin_convertvector(x, Wide);
    return load(reinterpret_cast<const double*>(&wide) + which * kLanes<double>);
  };
  const Vec<double> halves[] = {function(half(first, 0), half(others, 0)...),
                                function(half(first, 1), half(others, 1)...)};
  Wide both;
  std::memcpy(&both, halves, sizeof both);
  return __builtin_convertvector(both, Vec<float>);
}

// `result`, but with function(x, y) in the lanes that are rare.
template <class Mask, class V, class T>
PK_INLINE V patched(Mask is_rare, V result, T (*function)(T, T), V x, V y) {
  if (__builtin_expect(sum_lanes<T>(is_rare ? splat(T{1}) : V{}) > 0, false)) {
    for (int lane = 0; lane < kLanes<T>; ++lane)
      if (is_rare[lane]) result[lane] = function(x[lane], y[lane]);
  }
  return result;
}

}  // namespace pk::cpu::PK_ISA
