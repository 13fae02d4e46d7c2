// The arithmetic of each opcode in core/opcodes.h, on one element, for the map kernel and for staged code
// alike.
#pragma once

#include "core/opcodes.h"
#include "cuda/primitives/activations.cuh"
#include "cuda/primitives/sine.cuh"

namespace pk::cuda {

#define PK_ARITHMETIC \
  template <class T>  \
  PK_DEVICE T compute
#define PK_ON(condition)                                     \
  template <class T, std::enable_if_t<condition>* = nullptr> \
  PK_DEVICE T compute
#define PK_ON_INTEGERS PK_ON(std::is_integral_v<T>)
#define PK_ON_FLOATS PK_ON(std::is_floating_point_v<T>)
#define PK_ON_COMPLEX PK_ON(kIsComplex<T>)

template <class T>
PK_DEVICE T truth(bool holds) {
  return holds ? T{1} : T{};
}

// A divisor of 0 gives 0, and the least integer over -1 wraps round.
template <class T>
PK_DEVICE T truncated_quotient(T x, T y) {
  return y == 0 || y == -1 ? times(x, y) : x / y;
}

template <class T>
PK_DEVICE T truncated_rest(T x, T y) {
  if constexpr (std::is_integral_v<T>) {
    return y == 0 ? 0 : minus(x, times(truncated_quotient(x, y), y));
  } else {
    return fmod(x, y);
  }
}

// Whether the quotient was rounded up, given the rest that it left.
template <class T>
PK_DEVICE bool is_over_floor(T rest, T y) {
  return rest != 0 && (rest < 0) != (y < 0);
}

template <class T>
PK_DEVICE T floored_quotient(T x, T y) {
  const T rest = truncated_rest(x, y);
  if constexpr (std::is_integral_v<T>) {
    return truncated_quotient(x, y) - is_over_floor(rest, y);
  } else {
    const T quotient = (x - rest) / y - is_over_floor(rest, y), whole = floor(quotient);
    return y == 0 ? x / y : quotient == 0 ? copysign(T{}, x / y) : whole + (quotient - whole > T(0.5));
  }
}

template <class T>
PK_DEVICE T floored_rest(T x, T y) {
  const T rest = truncated_rest(x, y);
  if constexpr (std::is_floating_point_v<T>) {
    if (rest == 0) return copysign(rest, y);
  }
  return is_over_floor(rest, y) ? rest + y : rest;
}

// A negative power is 0, unless x is 1 or -1.
template <class T>
PK_DEVICE T whole_power(T x, T y) {
  T result = y >= 0 || x == 1 || x == -1;
#pragma unroll 1
  for (auto bits = wrapping(y); bits; bits >>= 1, x = times(x, x))
    if (bits & 1) result = times(result, x);
  return result;
}

// A shift by a negative count, or by all the bits, leaves only the sign.
template <class T>
PK_DEVICE bool is_in_word(T count) {
  return wrapping(count) < 8 * sizeof(T);
}

// clang-format off
PK_ARITHMETIC(op::Square, T x) { return times(x, x); }
PK_ARITHMETIC(op::Sign, T x) { return x > 0 ? T{1} : x < 0 ? T{-1} : x == 0 ? T{} : x; }
PK_ARITHMETIC(op::Floor, T x) { return floor(x); }
PK_ARITHMETIC(op::Ceil, T x) { return ceil(x); }
PK_ARITHMETIC(op::Trunc, T x) { return trunc(x); }
PK_ARITHMETIC(op::Round, T x) { return rint(x); }
PK_ARITHMETIC(op::Quantize, T x) { return quantized(x); }
PK_ARITHMETIC(op::Sqrt, T x) { return sqrt(x); }
PK_ARITHMETIC(op::Exp, T x) { return exp(x); }
PK_ARITHMETIC(op::Exp2, T x) { return exp2(x); }
PK_ARITHMETIC(op::Expm1, T x) { return expm1(x); }
PK_ARITHMETIC(op::Log, T x) { return log(x); }
PK_ARITHMETIC(op::Log2, T x) { return log2(x); }
PK_ARITHMETIC(op::Log10, T x) { return log10(x); }
PK_ARITHMETIC(op::Log1p, T x) { return log1p(x); }
PK_ARITHMETIC(op::Sin, T x) { return sine(x, 0); }
PK_ARITHMETIC(op::Cos, T x) { return sine(x, 1); }
PK_ARITHMETIC(op::Tan, T x) { return sine(x, 0) / sine(x, 1); }
PK_ARITHMETIC(op::Asin, T x) { return asin(x); }
PK_ARITHMETIC(op::Acos, T x) { return acos(x); }
PK_ARITHMETIC(op::Atan, T x) { return atan(x); }
PK_ARITHMETIC(op::Sinh, T x) { return sinh(x); }
PK_ARITHMETIC(op::Cosh, T x) { return cosh(x); }
PK_ARITHMETIC(op::Tanh, T x) { return tanh(x); }
PK_ARITHMETIC(op::Asinh, T x) { return asinh(x); }
PK_ARITHMETIC(op::Acosh, T x) { return x < 1 ? T(NAN) : acosh(x); }
PK_ARITHMETIC(op::Atanh, T x) { return atanh(x); }
PK_ARITHMETIC(op::Erf, T x) { return erf(x); }
PK_ARITHMETIC(op::Erfc, T x) { return erfc(x); }
PK_ARITHMETIC(op::Lgamma, T x) { return lgamma(x); }
PK_ARITHMETIC(op::Relu, T x) { return relu(x); }
PK_ARITHMETIC(op::Sigmoid, T x) { return sigmoid(x); }
PK_ARITHMETIC(op::Softplus, T x) { return relu(x) + log1p(exp(-fabs(x))); }
PK_ARITHMETIC(op::Gelu, T x) { return gelu(x); }
PK_ARITHMETIC(op::IsFinite, T x) { return truth<T>(is_zero(minus(x, x))); }
PK_ARITHMETIC(op::Add, T x, T y) { return plus(x, y); }
PK_ARITHMETIC(op::Sub, T x, T y) { return minus(x, y); }
PK_ARITHMETIC(op::Mul, T x, T y) { return times(x, y); }
PK_ARITHMETIC(op::Div, T x, T y) { return over(x, y); }
PK_ARITHMETIC(op::TruncDivide, T x, T y) { return truncated_quotient(x, y); }
PK_ARITHMETIC(op::FloorDivide, T x, T y) { return floored_quotient(x, y); }
PK_ARITHMETIC(op::Remainder, T x, T y) { return floored_rest(x, y); }
PK_ARITHMETIC(op::Fmod, T x, T y) { return truncated_rest(x, y); }
PK_ARITHMETIC(op::Atan2, T y, T x) { return atan2(y, x); }
PK_ARITHMETIC(op::Hypot, T x, T y) { return hypot(x, y); }
PK_ARITHMETIC(op::CopySign, T x, T y) { return copysign(x, y); }
PK_ARITHMETIC(op::Maximum, T x, T y) { return (y > x) | (y != y) ? y : x; }
PK_ARITHMETIC(op::Minimum, T x, T y) { return (y < x) | (y != y) ? y : x; }
PK_ARITHMETIC(op::Equal, T x, T y) { return truth<T>(are_equal(x, y)); }
PK_ARITHMETIC(op::NotEqual, T x, T y) { return truth<T>(!are_equal(x, y)); }
PK_ARITHMETIC(op::Less, T x, T y) { return truth<T>(x < y); }
PK_ARITHMETIC(op::LessEqual, T x, T y) { return truth<T>(x <= y); }
PK_ARITHMETIC(op::And, T x, T y) { return x & y; }
PK_ARITHMETIC(op::Or, T x, T y) { return x | y; }
PK_ARITHMETIC(op::Xor, T x, T y) { return x ^ y; }
PK_ARITHMETIC(op::ShiftLeft, T x, T y) { return is_in_word(y) ? wrapping(x) << y : 0; }
PK_ARITHMETIC(op::ShiftRight, T x, T y) { return x >> (is_in_word(y) ? y : 8 * sizeof(T) - 1); }
PK_ARITHMETIC(op::ReluBackward, T dy, T y) { return y <= 0 ? T{} : dy; }
PK_ARITHMETIC(op::TanhBackward, T dy, T y) { return dy * (1 - y * y); }
PK_ARITHMETIC(op::SigmoidBackward, T dy, T y) { return dy * y * (1 - y); }
PK_ARITHMETIC(op::GeluBackward, T dy, T x) { return dy * gelu_slope(x); }
PK_ARITHMETIC(op::Where, T test, T x, T y) { return is_zero(test) ? y : x; }

PK_ON_INTEGERS(op::Abs, T x) { return x < 0 ? minus(T{}, x) : x; }
PK_ON_INTEGERS(op::Pow, T x, T y) { return whole_power(x, y); }

PK_ON_FLOATS(op::Abs, T x) { return fabs(x); }
PK_ON_FLOATS(op::IsInf, T x) { return truth<T>(isinf(x)); }
PK_ON_FLOATS(op::Pow, T x, T y) { return pow(x, y); }

// A real result is the real part.
PK_ON_COMPLEX(op::Abs, T z) { return {hypot(z.real, z.imag)}; }
PK_ON_COMPLEX(op::IsInf, T z) { return truth<T>(isinf(z.real) || isinf(z.imag)); }
PK_ON_COMPLEX(op::Conj, T z) { return {z.real, -z.imag}; }
PK_ON_COMPLEX(op::Imag, T z) { return {z.imag}; }
PK_ON_COMPLEX(op::FromParts, T x, T y) { return {x.real, y.real}; }
// clang-format on

}  // namespace pk::cuda
