// Trigonometric and hyperbolic functions of whole vectors, and their inverses, as vector_math.h has the
// others.
#pragma once

#include "cpu/kernels/vector_math.h"

namespace pk::cpu::PK_ISA {

// sin(x + QuarterTurns * pi / 2). x is reduced to [-pi / 4, pi / 4] in float64, with pi / 2 in parts whose
// products with the number of turns are exact. Lanes that are too large for that go through libm.
template <int QuarterTurns, class V>
PK_INLINE V sine(V x) {
  using T = ElementOf<V>;
  const auto turns_in = [](auto wide) { return nearest_whole(wide * M_2_PI); };
  const auto rest_of = [&](auto wide) {
    const auto turns = turns_in(wide), rough = (wide - turns * 0x1.921fb544p0) - turns * 0x1.0b4611a6p-34;
    return (rough - turns * 0x1.3198a2ep-69) - turns * 0x1.b839a252049c1p-104;
  };
  constexpr auto f = over_factorial;
  V turns, odd, even;
  if constexpr (kIsSingle<V>) {
    const V rest = in_double(rest_of, x), z = rest * rest;
    turns = in_double(turns_in, x);
    odd = rest * polynomial(z, -1.958794987e-4, 8.332748635e-3, -1.666666467e-1, 1.0);
    even = polynomial(z, 2.454799131e-5, -1.388830334e-3, 4.166666466e-2, -0.5, 1.0);
  } else {  // Taylor's.
    const V rest = rest_of(x), z = rest * rest;
    turns = turns_in(x);
    odd = rest * polynomial(z, f(17), -f(15), f(13), -f(11), f(9), -f(7), f(5), -f(3), f(1));
    even = polynomial(z, f(16), -f(14), f(12), -f(10), f(8), -f(6), f(4), -f(2), f(0));
  }
  const auto quadrant = to_bits(turns + (FloatFormat<T>::kRounder + QuarterTurns));
  const V size = select((quadrant & 1) != 0, even, odd), result = select((quadrant & 2) != 0, -size, size);
  return patched(
      magnitude(x) > T(0x1p20), result, +[](T a, T) { return QuarterTurns ? std::cos(a) : std::sin(a); }, x,
      x);
}

// The angle of the point (x, y), where y is not negative. The smaller side over the larger is reduced to at
// most tan(pi / 8), by a turn of pi / 4.
PK_MATH angle_of(V y, V x) {
  const V across = magnitude(x);
  const auto is_steep = y > across;
  const V low = select(is_steep, across, y), high = select(is_steep, y, across);
  const auto is_turned = low > T(M_SQRT2 - 1) * high;
  const V t = select(is_turned, low - high, low) / select(is_turned, low + high, high), z = t * t;
  V series;
  if constexpr (kIsSingle<V>) {
    series = polynomial(z, -6.450377352e-2, 1.074326338e-1, -1.426391227e-1, 1.999953923e-1, -3.333333176e-1);
  } else {
    series = polynomial(z, -0.0191659065063043, 0.03922268882347632, -0.05085139148706638,
                        0.05858089538610203, -0.06664504610032648, 0.0769218270524632, -0.09090904557214267,
                        0.11111111014741562, -0.1428571428466014, 0.1999999999999549, -0.3333333333333333);
  }
  const V shallow = multiply_add(series * z, t, t) + select(is_turned, constant<V>(M_PI_4), V{});
  const V acute = select(is_steep, T(M_PI_2) - shallow, shallow);
  return select(x < 0, T(M_PI) - acute, acute);
}

PK_MATH atan(V x) { return with_sign_of(x, angle_of(magnitude(x), constant<V>(1))); }

PK_MATH atan2(V y, V x) {
  const V size = magnitude(x) + magnitude(y), usual = with_sign_of(y, angle_of(magnitude(y), x));
  return patched((size < std::numeric_limits<T>::min()) | (size == F::kInfinity), usual,
                 +[](T a, T b) { return std::atan2(a, b); }, y, x);
}

PK_MATH other_side(V x) { return sqrt((1 - x) * (1 + x)); }
PK_MATH asin(V x) { return with_sign_of(x, angle_of(magnitude(x), other_side(x))); }
PK_MATH acos(V x) { return angle_of(other_side(x), x); }

// Past these, e^x or x^2 is near to overflowing.
template <class T>
constexpr T kLargeExponent = sizeof(T) == 4 ? 88 : 709;
template <class T>
constexpr T kLargeRoot = sizeof(T) == 4 ? 1e15 : 1e140;

PK_MATH hypot(V x, V y) {
  const V usual = sqrt(multiply_add(x, x, y * y));
  const auto is_rare = (usual < 1 / kLargeRoot<T>) | (usual - usual != 0);
  return patched(is_rare, usual, +[](T a, T b) { return std::hypot(a, b); }, x, y);
}

PK_MATH sinh(V x) {
  const V size = magnitude(x), excess = expm1(size),
          usual = with_sign_of(x, T(0.5) * (excess + excess / (excess + 1)));
  return patched(size > kLargeExponent<T>, usual, +[](T a, T) { return std::sinh(a); }, x, x);
}

PK_MATH cosh(V x) {
  const V size = magnitude(x), power = exp(size);
  return patched(
      size > kLargeExponent<T>, T(0.5) * power + T(0.5) / power, +[](T a, T) { return std::cosh(a); }, x, x);
}

PK_MATH tanh(V x) {
  const V size = at_most(magnitude(x), 20), square = x * x;
  const Exponential<V> e = Exponential<V>::of(size + size);
  if constexpr (kIsSingle<V>) {
    const V near = x * polynomial(square, -6.104942116e-3, 2.100363604e-2, -5.385249595e-2, 1.333278225e-1,
                                  -3.333332910e-1, 1.0);
    return select(size < 0.625f, near, with_sign_of(x, 1 - 2 / (e.value() + 1)));
  } else {
    const V scale = e.first * e.second, less_one = multiply_add(e.excess, scale, scale - 1);
    return with_sign_of(x, less_one / (less_one + 2));
  }
}

PK_MATH asinh(V x) {
  const V size = magnitude(x), square = x * x,
          usual = with_sign_of(x, log1p(size + square / (1 + sqrt(1 + square))));
  return patched(size > kLargeRoot<T>, usual, +[](T a, T) { return std::asinh(a); }, x, x);
}

PK_MATH acosh(V x) {
  const V excess = x - 1, usual = log1p(excess + sqrt(excess * (x + 1)));
  return patched((x < 1) | (x > kLargeRoot<T>), usual, +[](T a, T) { return std::acosh(a); }, x, x);
}

PK_MATH atanh(V x) {
  const V size = magnitude(x);
  return with_sign_of(x, T(0.5) * log1p((size + size) / (1 - size)));
}

}  // namespace pk::cpu::PK_ISA
