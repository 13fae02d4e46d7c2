// The element types, their conversions, and arithmetic as NumPy does it.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/arguments/common.h"

#define PK_DEVICE __device__ __forceinline__
// `bounds` is (threads), or (threads, the blocks that a multiprocessor must have registers for).
#define PK_BOUNDED_KERNEL(name, bounds, Arguments)          \
  extern "C" __global__ void __launch_bounds__ bounds name( \
      const __grid_constant__ pk::cuda::Arguments arguments)
#define PK_KERNEL(name, threads, Arguments) PK_BOUNDED_KERNEL(name, (threads), Arguments)

// Each calls MACRO(suffix of the kernel's name, type).
#define PK_EACH_FLOAT(MACRO) \
  MACRO(float16, Half) MACRO(bfloat16, BFloat) MACRO(float32, float) MACRO(float64, double)
#define PK_EACH_NUMBER(MACRO) \
  PK_EACH_FLOAT(MACRO)        \
  MACRO(int32, int32_t)       \
  MACRO(int64, int64_t) MACRO(complex64, Complex<float>) MACRO(complex128, Complex<double>)

namespace pk::cuda {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T real, imag;
};

template <class T>
constexpr bool kIsComplex = false;
template <class T>
constexpr bool kIsComplex<Complex<T>> = true;
template <class T>
constexpr bool kIsNarrow = std::is_same_v<T, Half> || std::is_same_v<T, BFloat>;

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<kIsNarrow<T>, float, T>;

template <class T>
PK_DEVICE T value_of(const Number& number) {
  T value;
  memcpy(&value, __builtin_assume_aligned(number.bytes, alignof(Number)), sizeof value);
  return value;
}

template <class T>
PK_DEVICE bool is_zero(T value) {
  if constexpr (kIsComplex<T>) {
    return value.real == 0 && value.imag == 0;
  } else {
    return value == T{};
  }
}

// Rounds to odd, so that a second rounding, to 16 bits, gives what one rounding would.
PK_DEVICE float to_sticky_float(double value) {
  const float truncated = __double2float_rz(value);
  return __uint_as_float(__float_as_uint(truncated) | (truncated != value));
}

// A float becomes an integer by truncation. Out of range it saturates, and NaN gives 0.
template <class To, class From>
PK_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Half>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return convert<To>(wide);
  } else if constexpr (std::is_same_v<From, BFloat>) {
    return convert<To>(__uint_as_float(uint32_t{value.bits} << 16));
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(int32_t{value != Bool{}});
  } else if constexpr (std::is_same_v<To, Bool>) {
    return static_cast<Bool>(!is_zero(value));
  } else if constexpr (kIsComplex<To>) {
    using Part = decltype(To::real);
    if constexpr (kIsComplex<From>) {
      return {static_cast<Part>(value.real), static_cast<Part>(value.imag)};
    } else {
      return {static_cast<Part>(value), 0};
    }
  } else if constexpr (kIsComplex<From>) {
    return convert<To>(value.real);
  } else if constexpr (kIsNarrow<To> && !std::is_same_v<From, float>) {
    return convert<To>(to_sticky_float(static_cast<double>(value)));
  } else if constexpr (kIsNarrow<To>) {
    To narrow;
    if constexpr (std::is_same_v<To, Half>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    if constexpr (std::is_same_v<To, BFloat>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    return narrow;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    if (value != value) return 0;
    if (sizeof(To) == 1) return max(-128, min(127, __double2int_rz(value)));
    return sizeof(To) == 4 ? __double2int_rz(value) : __double2ll_rz(value);
  } else {
    return static_cast<To>(value);
  }
}

// Two neighbours, each rounded to 16 bits.
template <class T>
PK_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (std::is_same_v<T, BFloat>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Calls `function` with a zero of the type that `dtype` names.
template <class Function>
PK_DEVICE void with_type(DType dtype, const Function& function) {
  // clang-format off
  switch (dtype) {
    case DType::Bool: return function(Bool{});
    case DType::Int32: return function(int32_t{});
    case DType::Int64: return function(int64_t{});
    case DType::Float32: return function(float{});
    case DType::Float64: return function(double{});
    case DType::Complex64: return function(Complex<float>{});
    case DType::Complex128: return function(Complex<double>{});
    case DType::Int8: return function(int8_t{});
    case DType::Float16: return function(Half{});
    default: return function(BFloat{});
  }
  // clang-format on
}

// Integers are combined as unsigned ones, so that they wrap round.
template <class T>
PK_DEVICE auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(value);
  } else {
    return value;
  }
}

template <class T>
PK_DEVICE T plus(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return {a.real + b.real, a.imag + b.imag};
  } else {
    return wrapping(a) + wrapping(b);
  }
}

template <class T>
PK_DEVICE T minus(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return {a.real - b.real, a.imag - b.imag};
  } else {
    return wrapping(a) - wrapping(b);
  }
}

template <class T>
PK_DEVICE T times(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  } else {
    return wrapping(a) * wrapping(b);
  }
}

// A real factor scales the parts separately, so that an infinite one does not make the other NaN.
template <class T>
PK_DEVICE T scaled(T factor, T value) {
  if constexpr (kIsComplex<T>) {
    if (factor.imag == 0) return {factor.real * value.real, factor.real * value.imag};
  }
  return times(factor, value);
}

// Complex numbers go by Smith's rule, which squares nothing and so does not overflow.
template <class T>
PK_DEVICE T over(T a, T b) {
  if constexpr (kIsComplex<T>) {
    if (is_zero(b)) return {a.real / b.real, a.imag / b.real};
    if (fabs(b.real) < fabs(b.imag)) a = {a.imag, -a.real}, b = {b.imag, -b.real};
    const auto ratio = b.imag / b.real, size = b.real + b.imag * ratio;
    return {(a.real + a.imag * ratio) / size, (a.imag - a.real * ratio) / size};
  } else {
    return a / b;
  }
}

template <class T>
PK_DEVICE bool are_equal(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return a.real == b.real && a.imag == b.imag;
  } else {
    return a == b;
  }
}

}  // namespace pk::cuda
