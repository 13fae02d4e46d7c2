// The arithmetic of each opcode in core/opcodes.h, for the interpreter and for staged code alike. An opcode
// takes the first of these forms that it has for its type:
//   one_by_one   plain C++ on one element. Staged code calls it.
//   on_elements  in the terms of lanes.h. The interpreter gives it single values, in a loop that the compiler
//                vectorizes.
//   on_vectors   in the same terms, for what the compiler would leave scalar.
#pragma once

#include "core/opcodes.h"
#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/vector_angles.h"

namespace pk::cpu::PK_ISA {

template <class T>
constexpr bool kIsInteger = std::is_integral_v<ElementOf<T>>;
template <class T>
constexpr bool kIsReal = std::is_floating_point_v<ElementOf<T>>;

#define PK_FORM(form, condition)                             \
  template <class T, std::enable_if_t<condition>* = nullptr> \
  PK_INLINE T form
#define PK_ON_ELEMENTS \
  template <class T>   \
  PK_INLINE T on_elements
#define PK_ON_VECTORS \
  template <class T>  \
  PK_INLINE T on_vectors
#define PK_ON_INTEGERS PK_FORM(on_elements, kIsInteger<T>)
#define PK_ON_FLOATS PK_FORM(on_elements, kIsReal<T>)
#define PK_ONE_FLOAT PK_FORM(one_by_one, kIsReal<T>)
#define PK_ONE_DOUBLE PK_FORM(one_by_one, kIsReal<T> && !kIsSingle<T>)
#define PK_ONE_COMPLEX PK_FORM(one_by_one, kIsComplex<T>)

template <class T, class Mask>
PK_INLINE T truth(Mask mask) {
  return select(mask, T(1), T(0));
}

// A divisor of 0 gives 0, and the least integer over -1 wraps round.
template <class T>
PK_INLINE T truncated_quotient(T x, T y) {
  const auto is_awkward = (y == 0) | (y == -1);
  return select(is_awkward, times(x, y), x / select(is_awkward, T(1), y));
}

template <class T>
PK_INLINE T truncated_rest(T x, T y) {
  return select(y == 0, y, minus(x, times(truncated_quotient(x, y), y)));
}

// Whether the quotient was rounded up, given the rest that it left.
template <class T>
PK_INLINE auto is_over_floor(T rest, T y) {
  return (rest != 0) & ((rest < 0) != (y < 0));
}

template <class T>
T floored_quotient(T x, T y) {
  if (y == 0) return x / y;
  const T rest = std::fmod(x, y), quotient = (x - rest) / y - is_over_floor(rest, y), whole = floor(quotient);
  return quotient == 0 ? copysign(T{}, x / y) : whole + (quotient - whole > T(0.5));
}

// A negative power is 0, unless x is 1 or -1.
template <class T>
T whole_power(T x, T y) {
  T result = y >= 0 || x == 1 || x == -1;
  for (auto bits = static_cast<Unsigned<T>>(y); bits; bits >>= 1, x = times(x, x))
    if (bits & 1) result = times(result, x);
  return result;
}

// A shift by a negative count, or by all the bits, leaves only the sign.
template <class T>
constexpr int kTopBit = 8 * sizeof(ElementOf<T>) - 1;
template <class T>
PK_INLINE auto is_in_word(T count) {
  return (count & ~kTopBit<T>) == 0;
}

// clang-format off
PK_ON_ELEMENTS(op::Load, T x) { return x; }
PK_ON_ELEMENTS(op::Square, T x) { return times(x, x); }
PK_ON_ELEMENTS(op::Sqrt, T x) { return sqrt(x); }
PK_ON_ELEMENTS(op::Floor, T x) { return floor(x); }
PK_ON_ELEMENTS(op::Ceil, T x) { return ceil(x); }
PK_ON_ELEMENTS(op::Trunc, T x) { return trunc(x); }
PK_ON_ELEMENTS(op::Round, T x) { return rint(x); }
PK_ON_ELEMENTS(op::Sign, T x) { return select(x > 0, T(1), select(x < 0, T(-1), select(x == 0, T(0), x))); }
PK_ON_ELEMENTS(op::IsFinite, T x) { return truth<T>(minus(x, x) == T{}); }
PK_ON_ELEMENTS(op::Add, T x, T y) { return plus(x, y); }
PK_ON_ELEMENTS(op::Sub, T x, T y) { return minus(x, y); }
PK_ON_ELEMENTS(op::Mul, T x, T y) { return times(x, y); }
PK_ON_ELEMENTS(op::Div, T x, T y) { return x / y; }
PK_ON_ELEMENTS(op::CopySign, T x, T y) { return copysign(x, y); }
PK_ON_ELEMENTS(op::Equal, T x, T y) { return truth<T>(x == y); }
PK_ON_ELEMENTS(op::NotEqual, T x, T y) { return truth<T>(x != y); }
PK_ON_ELEMENTS(op::Less, T x, T y) { return truth<T>(x < y); }
PK_ON_ELEMENTS(op::LessEqual, T x, T y) { return truth<T>(x <= y); }
PK_ON_ELEMENTS(op::Maximum, T x, T y) { return select((y > x) | (y != y), y, x); }
PK_ON_ELEMENTS(op::Minimum, T x, T y) { return select((y < x) | (y != y), y, x); }
PK_ON_ELEMENTS(op::Where, T test, T x, T y) { return select(test != T{}, x, y); }

PK_ON_FLOATS(op::Abs, T x) { return abs(x); }
PK_ON_FLOATS(op::IsInf, T x) { return truth<T>(abs(x) == T(INFINITY)); }

PK_ON_INTEGERS(op::Abs, T x) { return select(x < 0, minus(T{}, x), x); }
PK_ON_INTEGERS(op::And, T x, T y) { return x & y; }
PK_ON_INTEGERS(op::Or, T x, T y) { return x | y; }
PK_ON_INTEGERS(op::Xor, T x, T y) { return x ^ y; }
PK_ON_INTEGERS(op::ShiftLeft, T x, T y) { return select(is_in_word(y), shifted_left(x, y & kTopBit<T>), T{}); }
PK_ON_INTEGERS(op::ShiftRight, T x, T y) { return x >> select(is_in_word(y), y, T(kTopBit<T>)); }
PK_ON_INTEGERS(op::TruncDivide, T x, T y) { return truncated_quotient(x, y); }
PK_ON_INTEGERS(op::Fmod, T x, T y) { return truncated_rest(x, y); }
PK_ON_INTEGERS(op::FloorDivide, T x, T y) { return minus(truncated_quotient(x, y), truth<T>(is_over_floor(truncated_rest(x, y), y))); }
PK_ON_INTEGERS(op::Remainder, T x, T y) { const T rest = truncated_rest(x, y); return select(is_over_floor(rest, y), plus(rest, y), rest); }

PK_ON_VECTORS(op::Exp, T x) { return exp(x); }
PK_ON_VECTORS(op::Exp2, T x) { return exp2(x); }
PK_ON_VECTORS(op::Expm1, T x) { return expm1(x); }
PK_ON_VECTORS(op::Log, T x) { return log(x); }
PK_ON_VECTORS(op::Log2, T x) { return log2(x); }
PK_ON_VECTORS(op::Log1p, T x) { return log1p(x); }
PK_ON_VECTORS(op::Sin, T x) { return sine<0>(x); }
PK_ON_VECTORS(op::Cos, T x) { return sine<1>(x); }
PK_ON_VECTORS(op::Tan, T x) { return sine<0>(x) / sine<1>(x); }
PK_ON_VECTORS(op::Tanh, T x) { return tanh(x); }
PK_ON_VECTORS(op::Erf, T x) { return erf(x); }
PK_ON_VECTORS(op::Erfc, T x) { return erfc(x); }
PK_ON_VECTORS(op::Relu, T x) { return relu(x); }
PK_ON_VECTORS(op::Quantize, T x) { return quantized(x); }
PK_ON_VECTORS(op::Sigmoid, T x) { return sigmoid(x); }
PK_ON_VECTORS(op::Softplus, T x) { return softplus(x); }
PK_ON_VECTORS(op::Gelu, T x) { return gelu(x); }
PK_ON_VECTORS(op::Asin, T x) { return asin(x); }
PK_ON_VECTORS(op::Acos, T x) { return acos(x); }
PK_ON_VECTORS(op::Atan, T x) { return atan(x); }
PK_ON_VECTORS(op::Sinh, T x) { return sinh(x); }
PK_ON_VECTORS(op::Cosh, T x) { return cosh(x); }
PK_ON_VECTORS(op::Asinh, T x) { return asinh(x); }
PK_ON_VECTORS(op::Acosh, T x) { return acosh(x); }
PK_ON_VECTORS(op::Atanh, T x) { return atanh(x); }
PK_ON_VECTORS(op::Atan2, T y, T x) { return atan2(y, x); }
PK_ON_VECTORS(op::Hypot, T x, T y) { return hypot(x, y); }
PK_ON_VECTORS(op::Fmod, T x, T y) { return fmod(x, y); }
PK_ON_VECTORS(op::Remainder, T x, T y) { return floored_rest(x, y); }
PK_ON_VECTORS(op::Log10, T x) { return log10(x); }
PK_ON_VECTORS(op::Pow, T x, T y) { return power(x, y); }
PK_ON_VECTORS(op::ReluBackward, T dy, T y) { return select(y <= 0, T{}, dy); }
PK_ON_VECTORS(op::TanhBackward, T dy, T y) { return dy * (1 - y * y); }
PK_ON_VECTORS(op::SigmoidBackward, T dy, T y) { return dy * y * (1 - y); }
PK_ON_VECTORS(op::GeluBackward, T dy, T x) { return dy * gelu_slope(x); }

PK_ONE_DOUBLE(op::Log10, T x) { return std::log10(x); }
PK_ONE_FLOAT(op::Lgamma, T x) { int sign; return static_cast<T>(lgamma_r(x, &sign)); }
PK_ONE_FLOAT(op::FloorDivide, T x, T y) { return floored_quotient(x, y); }
PK_ONE_DOUBLE(op::Pow, T x, T y) { return std::pow(x, y); }
PK_FORM(one_by_one, kIsInteger<T>)(op::Pow, T x, T y) { return whole_power(x, y); }

// A real result is the real part.
PK_ONE_COMPLEX(op::Abs, T z) { return std::hypot(z.real(), z.imag()); }
PK_ONE_COMPLEX(op::IsInf, T z) { return std::isinf(z.real()) || std::isinf(z.imag()); }
PK_ONE_COMPLEX(op::Conj, T z) { return {z.real(), -z.imag()}; }
PK_ONE_COMPLEX(op::Imag, T z) { return z.imag(); }
PK_ONE_COMPLEX(op::FromParts, T x, T y) { return {x.real(), y.real()}; }
// clang-format on

// Which form an opcode has for elements of type T.
#define PK_DETECT(form, name)                                                                    \
  template <class Op, class... Ts>                                                               \
  auto has_##form(int, Ts... xs) -> decltype(form(Op{}, xs...), std::true_type{});               \
  template <class Op, class... Ts>                                                               \
  std::false_type has_##form(long, Ts...);                                                       \
  template <class Op, class T>                                                                   \
  constexpr bool name =                                                                          \
      decltype(has_##form<Op>(0, T{}))::value || decltype(has_##form<Op>(0, T{}, T{}))::value || \
      decltype(has_##form<Op>(0, T{}, T{}, T{}))::value;
PK_DETECT(one_by_one, kGoesOneByOne)
PK_DETECT(on_elements, kGoesOnElements)

}  // namespace pk::cpu::PK_ISA
