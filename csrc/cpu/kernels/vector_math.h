// Functions of whole vectors, good to a few units in the last place, in the terms of lanes.h. A polynomial
// is a near-minimax fit on its range, unless it is said to be a Taylor series.
#pragma once

#include "cpu/kernels/lanes.h"

namespace pk::cpu::PK_ISA {

template <class T>
struct FloatFormat {
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  // Adding this leaves the nearest whole number in the low bits.
  static constexpr T kRounder = T{1.5} / std::numeric_limits<T>::epsilon();
  // ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
  static constexpr T kLn2High = sizeof(T) == 4 ? 0x1.62e4p-1 : 0x1.62e42fefa2p-1;
  static constexpr T kLn2Low = sizeof(T) == 4 ? 1.42860677e-6 : 0x1.9ef35793c7673p-41;
};

#define PK_MATH                                                        \
  template <class V, class T = ElementOf<V>, class F = FloatFormat<T>> \
  PK_INLINE V

// In these three, NaN stays NaN.
PK_MATH at_most(V x, ElementOf<V> most) { return select(x > most, constant<V>(most), x); }
PK_MATH at_least(V x, ElementOf<V> least) { return select(x < least, constant<V>(least), x); }
PK_MATH relu(V x) { return at_least(x, 0); }

PK_MATH magnitude(V x) { return reinterpreted<V>(to_bits(x) & (~Unsigned<T>{} >> 1)); }

// `size` is not negative.
PK_MATH with_sign_of(V x, V size) {
  return reinterpreted<V>(to_bits(size) | (to_bits(x) & ~(~Unsigned<T>{} >> 1)));
}

PK_MATH nearest_whole(V x) { return (x + F::kRounder) - F::kRounder; }

// The nearest whole number that int8 holds, with ties to even. NaN gives 0.
PK_MATH quantized(V x) { return nearest_whole(at_most(at_least(select(x == x, x, V{}), -127), 127)); }

// Coefficients run from the highest power down.
template <class V, class... Rest>
PK_INLINE V polynomial(V x, double leading, Rest... rest) {
  V sum = constant<V>(leading);
  ((sum = multiply_add(sum, x, constant<V>(rest))), ...);
  return sum;
}

constexpr double over_factorial(int n) { return n ? over_factorial(n - 1) / n : 1; }

// e^(x + correction) as (1 + excess) * first * second. The two are powers of two, and normal numbers.
template <class V>
struct Exponential {
  using T = ElementOf<V>;
  using F = FloatFormat<T>;
  // Past these the result is already zero, or infinite.
  static constexpr T kLeast = kIsSingle<V> ? -105 : -746, kMost = kIsSingle<V> ? 89 : 710;
  static constexpr T kShift = F::kRounder + 2 * F::kBias;

  V excess, first, second;

  // `twos` is a whole number plus kShift, and `rest` is at most half of ln 2 in size.
  PK_INLINE Exponential(V twos, V rest) {
    constexpr auto f = over_factorial;
    V tail;
    if constexpr (kIsSingle<V>) {
      tail = polynomial(rest, 1.393365035e-3, 8.363180122e-3, 4.166646491e-2, 1.666657698e-1, 0.5);
    } else {  // Taylor's.
      tail = polynomial(rest, f(13), f(12), f(11), f(10), f(9), f(8), f(7), f(6), f(5), f(4), f(3), f(2));
    }
    const auto half = to_bits(twos) >> 1;
    excess = multiply_add(tail, rest * rest, rest);
    first = reinterpreted<V>(half << F::kFractionBits);
    second = reinterpreted<V>((to_bits(twos) - half) << F::kFractionBits);
  }

  template <class... Correction>
  static PK_INLINE Exponential of(V x, Correction... correction) {
    const V shifted = multiply_add((x + ... + correction), constant<V>(M_LOG2E), constant<V>(kShift));
    const V twos = shifted - kShift, rest = multiply_add(twos, constant<V>(-F::kLn2High), x);
    return {shifted, multiply_add(twos, constant<V>(-F::kLn2Low), (rest + ... + correction))};
  }

  PK_INLINE V value() const { return multiply_add(excess, first, first) * second; }
};

PK_MATH exp(V x) {
  using E = Exponential<V>;
  return E::of(at_least(at_most(x, E::kMost), E::kLeast)).value();
}

PK_MATH exp_of_negative(V x) { return Exponential<V>::of(at_least(x, Exponential<V>::kLeast)).value(); }

PK_MATH exp2(V x) {
  using E = Exponential<V>;
  x = at_least(at_most(x, E::kMost * T(M_LOG2E)), E::kLeast * T(M_LOG2E));
  const V shifted = x + E::kShift;
  return E(shifted, (x - (shifted - E::kShift)) * T(M_LN2)).value();
}

PK_MATH expm1(V x) {
  const auto [excess, first, second] = Exponential<V>::of(at_least(at_most(x, Exponential<V>::kMost), -40));
  const V inverse = reinterpreted<V>((Unsigned<T>{2 * F::kBias} << F::kFractionBits) - to_bits(second));
  return select(x == 0, x, multiply_add(excess, first, first - inverse) * second);
}

// x = m * 2^twos, with m between sqrt(1/2) and sqrt(2). `combine` takes twos and log m.
template <class V, class Combine>
PK_INLINE V logarithm(V x, const Combine& combine) {
  using T = ElementOf<V>;
  using F = FloatFormat<T>;
  const auto is_subnormal = x < std::numeric_limits<T>::min();
  const auto bits = to_bits(select(is_subnormal, x * T(0x1p60), x)), one = to_bits(constant<V>(1));
  const auto exponent = (bits + (one - to_bits(constant<V>(M_SQRT1_2)))) >> F::kFractionBits;
  const V f = reinterpreted<V>(bits + one - (exponent << F::kFractionBits)) - 1, s = f / (f + 2), z = s * s;
  const V twos =
      reinterpreted<V>(exponent | to_bits(constant<V>(F::kRounder))) -
      select(is_subnormal, constant<V>(F::kRounder + F::kBias + 60), constant<V>(F::kRounder + F::kBias));
  V series;  // Taylor's: log m = 2 atanh s = 2 s + s z series, where 2 s = f - s f.
  if constexpr (kIsSingle<V>) {
    series = polynomial(z, 2. / 9, 2. / 7, 2. / 5, 2. / 3);
  } else {
    series =
        polynomial(z, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3);
  }
  const V result = combine(twos, multiply_add(s, multiply_add(z, series, -f), f));
  const V special = select(x == 0, constant<V>(-F::kInfinity), select(x < 0, constant<V>(NAN), x));
  return select((x > 0) & (x < F::kInfinity), result, special);
}

template <class V, class... Correction>
PK_INLINE V log(V x, Correction... correction) {
  using F = FloatFormat<ElementOf<V>>;
  return logarithm(x, [&](V twos, V rest) {
    const V low = multiply_add(twos, constant<V>(F::kLn2Low), (rest + ... + correction));
    return multiply_add(twos, constant<V>(F::kLn2High), low);
  });
}

PK_MATH log2(V x) {
  return logarithm(x, [](V twos, V rest) { return multiply_add(rest, constant<V>(M_LOG2E), twos); });
}

// Only for float32, whose powers of ten then give whole numbers.
PK_MATH log10(V x) {
  return in_double([](auto wide) { return log(wide) * M_LOG10E; }, x);
}

// The correction is for the rounding of 1 + x.
PK_MATH log1p(V x) {
  const V sum = x + 1;
  return select(x == 0, x, log(sum, (x - (sum - 1)) / sum));
}

PK_MATH softplus(V x) { return relu(x) + log1p(exp_of_negative(-magnitude(x))); }

PK_MATH sigmoid(V x) {
  const V small = exp_of_negative(-magnitude(x));
  return select(x < 0, small, constant<V>(1)) / (1 + small);
}

// Only for float32, and by libm unless x is positive and both are finite.
PK_MATH power(V x, V y) {
  const V usual = in_double([](auto base, auto exponent) { return exp(exponent * log(base)); }, x, y);
  const auto is_rare = (x <= 0) | (x - x != y - y);
  return patched(is_rare, usual, +[](T a, T b) { return std::pow(a, b); }, x, y);
}

// The quotient's nearest whole number leaves an exact rest, if the multiply-add rounds only once.
PK_MATH fmod(V x, V y) {
  const V a = magnitude(x), b = magnitude(y), quotient = a / b,
          rest = multiply_add(-nearest_whole(quotient), b, a);
  const auto is_rare = (quotient > (kIsGeneric ? T{0} : F::kRounder / 4)) | (rest != rest);
  return patched(
      is_rare, with_sign_of(x, select(rest < 0, rest + b, rest)), +[](T p, T q) { return std::fmod(p, q); },
      x, y);
}

// It has the divisor's sign.
PK_MATH floored_rest(V x, V y) {
  const V rest = fmod(x, y);
  return select(rest == 0, with_sign_of(y, V{}), select((rest < 0) != (y < 0), rest + y, rest));
}

// erfc(z) e^(z^2) for z that is not negative, as t P(t - 1/2) with t = 2 / (2 + z).
PK_MATH scaled_erfc(V z) {
  const V t = 2 / (z + 2), u = t - T(0.5);
  if constexpr (kIsSingle<V>) {
    return t * polynomial(u, -5.990217001e-2, 4.903999436e-2, 9.534552106e-2, -1.031413001e-1,
                          -1.718528056e-1, 1.457490270e-1, 5.589383493e-1, 6.871608481e-1, 5.107913776e-1);
  } else {
    return t * polynomial(u, -0.04917087410199445, 0.062486123124623524, 0.05028829418904288,
                          -0.1172200346976607, 0.024334817287484347, 0.08374792476410926,
                          -0.08102878340092395, 0.00037508648580946905, 0.06658655354722096,
                          -0.059793342586349864, -0.009330933327559352, 0.06604152332118429,
                          -0.044425257104217915, -0.03496917993940665, 0.0739685660861522,
                          -0.008799056572002825, -0.08487339291095043, 0.05358694717287577,
                          0.09889958556868021, -0.10366696107169865, -0.17208529511239237,
                          0.14576892602743483, 0.5589441851120948, 0.6871606844138107, 0.5107913526210115);
  }
}

// Rounding z^2 would cost as many units in the last place, so z is cut into a part whose square is exact
// and the rest.
PK_MATH erfc(V x) {
  const V z = at_most(magnitude(x), kIsSingle<V> ? 10.25 : 27.3125);
  const V high = reinterpreted<V>(to_bits(z) & (~Unsigned<T>{} << (F::kFractionBits / 2 + 1)));
  const V tail = scaled_erfc(z) * Exponential<V>::of(-(high * high), (high - z) * (high + z)).value();
  return select(x < 0, 2 - tail, tail);
}

PK_MATH erf(V x) {
  const V size = magnitude(x), z = x * x;
  V excess;
  if constexpr (kIsSingle<V>) {
    excess = polynomial(z, -6.214585155e-4, 5.034370814e-3, -2.679294720e-2, 1.128249690e-1, -3.761255443e-1,
                        1.283791512e-1);
  } else {
    excess = polynomial(z, -8.666276629203472e-10, 1.4122777660357666e-08, -1.6289242608284092e-07,
                        1.6456607597388118e-06, -1.492538720169797e-05, 0.00012055324561705379,
                        -0.0008548326845690305, 0.005223977623059443, -0.026866170644942594,
                        0.11283791670954353, -0.3761263890318374, 0.1283791670955126);
  }
  const V far = with_sign_of(x, 1 - scaled_erfc(size) * exp_of_negative(-z));
  return select(size < T(0.875), multiply_add(excess, x, x), far);
}

// The standard normal distribution function, and e^(-x^2 / 2). Rounding x^2 costs about x^2 / 2 units in the
// last place, so float32 takes a shorter way that loses less than that: a rational function, and a power of
// two that is 0 where it would be subnormal.
template <class V>
struct Normal {
  using T = ElementOf<V>;
  using F = FloatFormat<T>;
  V bell, cdf;

  PK_INLINE explicit Normal(V x) {
    V tail;
    if constexpr (kIsSingle<V>) {
      const V z = at_most(magnitude(x), 13.26f), square = z * z, factor = constant<V>(-M_LOG2E / 2);
      const V shift = constant<V>(F::kRounder + F::kBias), twos = multiply_add(square, factor, shift);
      const V rest = multiply_add(square, factor, shift - twos);
      bell = reinterpreted<V>(to_bits(twos) << F::kFractionBits) *
             polynomial(rest, 1.326472657e-3, 9.671513288e-3, 5.550733751e-2, 2.402224207e-1, 6.931469776e-1,
                        1.0);
      tail = polynomial(z, 1.460936433e-2, 1.091489655e-1, 3.437616300e-1, 0.5) /
             polynomial(z, 3.663136109e-2, 2.732233486e-1, 9.035184553e-1, 1.485404447, 1.0) * bell;
    } else {
      bell = exp_of_negative(-0.5 * x * x);
      tail = scaled_erfc(magnitude(x) * M_SQRT1_2) * (0.5 * bell);
    }
    cdf = select(x < 0, tail, 1 - tail);
  }
};

PK_MATH gelu(V x) { return x * Normal<V>(x).cdf; }

PK_MATH gelu_slope(V x) {
  const Normal<V> normal(x);
  return multiply_add(x * normal.bell, constant<V>(M_2_SQRTPI * M_SQRT1_2 / 2), normal.cdf);
}

}  // namespace pk::cpu::PK_ISA
