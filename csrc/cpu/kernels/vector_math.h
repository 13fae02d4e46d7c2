// Functions of whole vectors. float32 uses polynomials, good to a few units in the last place; float64 goes
// through libm a lane at a time. Each polynomial is a least-squares fit at Chebyshev points of its range.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/kernels/vector.h"

namespace pk::cpu::PK_ISA {

using Floats = Vec<float>;
using Doubles = Vec<double>;

template <class V, class Function>
PK_INLINE V each_lane(V x, const Function& function) {
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(x[0]); ++lane) x[lane] = function(x[lane]);
  return x;
}

template <class V>
PK_INLINE V relu(V x) {
  return x < 0 ? V{} : x;  // This way round, NaN stays NaN.
}

// The nearest whole number that int8 holds, with ties to even.
template <class V>
PK_INLINE V quantized(V x) {
  using T = std::decay_t<decltype(x[0])>;
  constexpr T rounder = T{1.5} / std::numeric_limits<T>::epsilon();
  return (clamped(x, T{-127}, T{127}) + rounder) - rounder;
}

template <class V>
PK_INLINE V magnitude(V x) {
  return x < 0 ? -x : x;
}

// Coefficients run from the highest power down.
template <class... Rest>
PK_INLINE Floats polynomial(Floats x, float leading, Rest... rest) {
  Floats sum = splat(leading);
  ((sum = multiply_add(sum, x, splat(rest))), ...);
  return sum;
}

// ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693145751953125f, kLn2Low = 1.42860677e-6f;

PK_INLINE Floats exp(Floats x) {
  x = x > 89.0f ? splat(89.0f) : x;  // Past these the result is already infinite, or zero.
  x = x < -105.0f ? splat(-105.0f) : x;
  constexpr float rounder = 1.5f * (1 << 23);  // Adding this leaves a whole number in the low bits.
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(rounder)), twos = shifted - rounder;
  const Floats r = multiply_add(twos, splat(-kLn2Low), multiply_add(twos, splat(-kLn2High), x));
  const Floats tail = polynomial(r, 1.393365035e-3f, 8.363180122e-3f, 4.166646491e-2f, 1.666657698e-1f, 0.5f);
  // The power of two is applied in halves, so that each is a normal number.
  const IntVec<float> power = x == x ? (IntVec<float>)shifted - (IntVec<float>)splat(rounder) : 0;
  const IntVec<float> half = power >> 1;
  return (multiply_add(tail, r * r, r) + 1.0f) * (Floats)((half + 127) << 23) *
         (Floats)((power - half + 127) << 23);
}

PK_INLINE Floats log(Floats x) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const auto subnormal = x < std::numeric_limits<float>::min();
  const IntVec<float> bits = (IntVec<float>)(subnormal ? x * 0x1p23f : x) & 0x7fffffff;
  // x = m * 2^power with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
  const IntVec<float> power = (bits - (IntVec<float>)splat(0.70710678f)) >> 23;
  const Floats m = (Floats)(bits - power * (1 << 23)), s = (m - 1.0f) / (m + 1.0f);
  const Floats twos = __builtin_convertvector(subnormal ? power - 23 : power, Floats);
  const Floats tail = s * s * s * polynomial(s * s, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3);
  const Floats result = multiply_add(twos, splat(kLn2High), s + s + multiply_add(twos, splat(kLn2Low), tail));
  const Floats special = x == 0  ? splat(-infinity)
                         : x < 0 ? splat(std::numeric_limits<float>::quiet_NaN())
                                 : x;
  return (x > 0) & (x < infinity) ? result : special;
}

PK_INLINE Floats tanh(Floats x) {
  const Floats size = magnitude(x), square = x * x;
  const Floats far = 1.0f - 2.0f / (exp(size + size) + 1.0f);
  const Floats tail = polynomial(square, -6.104942116e-3f, 2.100363604e-2f, -5.385249595e-2f, 1.333278225e-1f,
                                 -3.333332910e-1f);
  return size < 0.625f ? x * multiply_add(tail, square, splat(1.0f)) : x < 0 ? -far : far;
}

// sin(x + QuarterTurns * pi / 2). x is reduced to [-pi / 4, pi / 4] in float64, which is exact enough up to
// 2^24. Larger lanes go through libm.
template <int QuarterTurns>
PK_INLINE Floats sine(Floats x) {
  typedef double Wide __attribute__((vector_size(2 * sizeof(Floats))));
  constexpr double rounder = 0x1.8p52, half_pi_high = 0x1.921fb54p0, half_pi_low = 0x1.10b4611a62633p-30;
  const auto is_large = magnitude(x) > 0x1p24f;
  const Wide wide = __builtin_convertvector(is_large ? Floats{} : x, Wide);
  const Wide turns = (wide * M_2_PI + rounder) - rounder;
  const Floats r = __builtin_convertvector((wide - turns * half_pi_high) - turns * half_pi_low, Floats);
  const Floats whole = __builtin_convertvector(turns, Floats), square = r * r;
  const auto quadrant = __builtin_convertvector(x == x ? whole : Floats{}, IntVec<float>) + QuarterTurns;
  const Floats odd = r * polynomial(square, -1.958794987e-4f, 8.332748635e-3f, -1.666666467e-1f, 1.0f);
  const Floats even = polynomial(square, 2.454799131e-5f, -1.388830334e-3f, 4.166666466e-2f, -0.5f, 1.0f);
  const Floats size = (quadrant & 1) != 0 ? even : odd;
  Floats result = (quadrant & 2) != 0 ? -size : size;
  if (__builtin_expect(sum_lanes<float>(is_large ? splat(1.0f) : Floats{}) > 0, false)) {
    for (int lane = 0; lane < kLanes<float>; ++lane)
      if (is_large[lane]) result[lane] = QuarterTurns ? std::cos(x[lane]) : std::sin(x[lane]);
  }
  return result;
}

// The standard normal distribution function, through erfc z = t P(t) exp(-z^2) with t = 2 / (2 + z).
PK_INLINE Floats normal_cdf(Floats x) {
  const Floats t = 2.0f / multiply_add(magnitude(x), splat(0.70710678f), splat(2.0f));
  const Floats scaled =
      polynomial(t, -5.854863724e-2f, 2.823123206e-1f, -4.831114090e-1f, 2.740943073e-1f, -2.438208682e-2f,
                 2.019451004e-1f, 2.432406234e-1f, 2.823629490e-1f, 2.820867978e-1f);
  const Floats tail = 0.5f * t * scaled * exp(-0.5f * x * x);
  return x < 0 ? tail : 1.0f - tail;
}

PK_INLINE Doubles exp(Doubles x) {
  return each_lane(x, [](double lane) { return std::exp(lane); });
}
PK_INLINE Doubles log(Doubles x) {
  return each_lane(x, [](double lane) { return std::log(lane); });
}
PK_INLINE Doubles tanh(Doubles x) {
  return each_lane(x, [](double lane) { return std::tanh(lane); });
}
PK_INLINE Doubles normal_cdf(Doubles x) {
  return each_lane(x, [](double lane) { return 0.5 * std::erfc(-lane * M_SQRT1_2); });
}

template <class V>
PK_INLINE V sigmoid(V x) {
  const V small = exp(-magnitude(x));
  return (x < 0 ? small : V{} + 1) / (1 + small);
}

template <class V>
PK_INLINE V gelu(V x) {
  return x * normal_cdf(x);
}

template <class V>
PK_INLINE V gelu_slope(V x) {
  using T = std::decay_t<decltype(x[0])>;
  return normal_cdf(x) + x * exp(T(-0.5) * x * x) * T(M_2_SQRTPI * M_SQRT1_2 / 2);
}

}  // namespace pk::cpu::PK_ISA
