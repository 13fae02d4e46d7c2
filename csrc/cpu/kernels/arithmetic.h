// Scalar arithmetic as NumPy does it: integers wrap round, and a complex product is the plain formula.
#pragma once

#include <limits>

#include "core/dtype.h"
#include "cpu/kernels/vector.h"

// For explicit instantiations, which add the integer types that they need.
#define PK_EACH_INEXACT_TYPE(MACRO) \
  MACRO(float) MACRO(double) MACRO(std::complex<float>) MACRO(std::complex<double>)

namespace pk::cpu::PK_ISA {

template <class T, bool = std::is_integral_v<T>>
struct Wrapping {
  using Type = T;
};
template <class T>
struct Wrapping<T, true> {
  using Type = std::make_unsigned_t<T>;
};

// Running sums of integers must be of the unsigned type. GCC 12 gives wrong results when it vectorises
// several that are converted at each step.
template <class Function>
decltype(auto) with_sum_type(DType dtype, const Function& function) {
  return with_number_type(dtype,
                          [&](auto zero) { return function(typename Wrapping<decltype(zero)>::Type{}); });
}

template <class T>
PK_INLINE T plus(T a, T b) {
  using W = typename Wrapping<T>::Type;
  return static_cast<T>(static_cast<W>(a) + static_cast<W>(b));
}

template <class T>
PK_INLINE T minus(T a, T b) {
  using W = typename Wrapping<T>::Type;
  return static_cast<T>(static_cast<W>(a) - static_cast<W>(b));
}

template <class T>
PK_INLINE T times(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  } else {
    using W = typename Wrapping<T>::Type;
    return static_cast<T>(static_cast<W>(a) * static_cast<W>(b));
  }
}

template <class T>
PK_INLINE T shifted_left(T a, T count) {
  return static_cast<T>(static_cast<typename Wrapping<T>::Type>(a) << count);
}

// A real factor scales the parts separately, so that an infinite one does not make the other NaN.
template <class T>
PK_INLINE T scaled(T factor, T value) {
  if constexpr (kIsComplex<T>) {
    if (factor.imag() == 0) return value * factor.real();
  }
  return times(factor, value);
}

// A float becomes an integer by truncation. Out of range it saturates, and NaN gives 0.
template <class To, class From>
PK_INLINE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsNarrow<From>) {
    return convert<To>(value.widened());
  } else if constexpr (kIsNarrow<To> && std::is_same_v<From, float>) {
    return To::nearest(value);
  } else if constexpr (kIsNarrow<To>) {
    return To::nearest(to_sticky_float(convert<double>(value)));
  } else if constexpr (std::is_same_v<From, Bool>) {
    return To(value != Bool{});
  } else if constexpr (std::is_same_v<To, Bool>) {
    return static_cast<Bool>(value != From{});
  } else if constexpr (kIsComplex<To> && !kIsComplex<From>) {
    return To(static_cast<typename To::value_type>(value));
  } else if constexpr (kIsComplex<From> && !kIsComplex<To>) {
    return convert<To>(value.real());
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    constexpr To least = std::numeric_limits<To>::min(), most = std::numeric_limits<To>::max();
    if (value >= -static_cast<From>(least)) return most;
    return value >= static_cast<From>(least) ? static_cast<To>(value) : value < 0 ? least : 0;
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace pk::cpu::PK_ISA
