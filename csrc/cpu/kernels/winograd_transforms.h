// The transforms of Winograd's minimal filtering, F(4x4, 3x3) and F(2x2, 3x3) (Lavin and Gray, 2015):
//
//   tile of y = A' [(G w G') * (B' x B)] A        dw = G' [(A dy A') * (B' x B)] G
//
// Each is a small matrix, applied down a square of vectors and then across it. The lanes are channels. The
// elements of a transformed square are its *points*, and the product * is taken point by point.
#pragma once

#include "cpu/kernels/vector.h"

namespace pk::cpu::PK_ISA {

using Floats = Vec<float>;

PK_INLINE Floats scale_add(float factor, Floats a, Floats b) { return multiply_add(splat(factor), a, b); }

// Interpolates at 0, +a, -a, +b, -b and infinity. These a and b give under half the error of the usual 1 and
// 2. The divisions of the interpolation are in A, so that G, which large layers repeat most, is short.
struct FourByFour {
  static constexpr int kTile = 4, kSide = 6;
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
  static constexpr float at_0 = 1 / (aa * bb), at_a = 1 / (2 * aa * (aa - bb)),
                         at_b = 1 / (2 * bb * (bb - aa));

  static PK_INLINE void input(const Floats* x, Floats* to) {
    const Floats even_a = scale_add(-bb, x[2], x[4]), odd_a = scale_add(-bb, x[1], x[3]);
    const Floats even_b = scale_add(-aa, x[2], x[4]), odd_b = scale_add(-aa, x[1], x[3]);
    to[0] = scale_add(aa * bb, x[0], scale_add(-aa - bb, x[2], x[4]));
    to[1] = scale_add(a, odd_a, even_a), to[2] = scale_add(-a, odd_a, even_a);
    to[3] = scale_add(b, odd_b, even_b), to[4] = scale_add(-b, odd_b, even_b);
    to[5] = scale_add(aa * bb, x[1], scale_add(-aa - bb, x[3], x[5]));
  }

  static PK_INLINE void filter(const Floats* w, Floats* to) {
    const Floats even_a = scale_add(aa, w[2], w[0]), even_b = scale_add(bb, w[2], w[0]);
    to[0] = w[0], to[5] = w[2];
    to[1] = scale_add(a, w[1], even_a), to[2] = scale_add(-a, w[1], even_a);
    to[3] = scale_add(b, w[1], even_b), to[4] = scale_add(-b, w[1], even_b);
  }

  static PK_INLINE void output(const Floats* sums, Floats* y) {
    const Floats even_a = (sums[1] + sums[2]) * at_a, odd_a = (sums[1] - sums[2]) * (a * at_a);
    const Floats even_b = sums[3] + sums[4], odd_b = sums[3] - sums[4];
    y[0] = scale_add(at_0, sums[0], scale_add(at_b, even_b, even_a));
    y[1] = scale_add(b * at_b, odd_b, odd_a);
    y[2] = scale_add(bb * at_b, even_b, even_a * aa);
    y[3] = scale_add(b * bb * at_b, odd_b, scale_add(aa, odd_a, sums[5]));
  }

  // The transpose of `output`.
  static PK_INLINE void output_gradient(const Floats* dy, Floats* to) {
    const Floats even_a = scale_add(aa, dy[2], dy[0]) * at_a, odd_a = scale_add(aa, dy[3], dy[1]);
    const Floats even_b = scale_add(bb, dy[2], dy[0]) * at_b, odd_b = scale_add(bb, dy[3], dy[1]);
    to[0] = dy[0] * at_0, to[5] = dy[3];
    to[1] = scale_add(a * at_a, odd_a, even_a), to[2] = scale_add(-a * at_a, odd_a, even_a);
    to[3] = scale_add(b * at_b, odd_b, even_b), to[4] = scale_add(-b * at_b, odd_b, even_b);
  }

  // The transpose of `filter`.
  static PK_INLINE void filter_gradient(const Floats* sums, Floats* dw) {
    const Floats even_a = sums[1] + sums[2], even_b = sums[3] + sums[4];
    dw[0] = sums[0] + even_a + even_b;
    dw[1] = scale_add(a, sums[1] - sums[2], (sums[3] - sums[4]) * b);
    dw[2] = scale_add(aa, even_a, scale_add(bb, even_b, sums[5]));
  }
};

// Interpolates at 0, +1, -1 and infinity.
struct TwoByTwo {
  static constexpr int kTile = 2, kSide = 4;

  static PK_INLINE void input(const Floats* x, Floats* to) {
    to[0] = x[0] - x[2], to[1] = x[2] + x[1], to[2] = x[2] - x[1], to[3] = x[3] - x[1];
  }

  static PK_INLINE void filter(const Floats* w, Floats* to) {
    to[0] = w[0], to[1] = w[0] + w[2] + w[1], to[2] = w[0] + w[2] - w[1], to[3] = w[2];
  }

  static PK_INLINE void output(const Floats* sums, Floats* y) {
    y[0] = scale_add(0.5f, sums[1] + sums[2], sums[0]), y[1] = scale_add(0.5f, sums[1] - sums[2], sums[3]);
  }

  static PK_INLINE void output_gradient(const Floats* dy, Floats* to) {
    to[0] = dy[0], to[1] = (dy[0] + dy[1]) * 0.5f, to[2] = (dy[0] - dy[1]) * 0.5f, to[3] = dy[1];
  }

  static PK_INLINE void filter_gradient(const Floats* sums, Floats* dw) {
    dw[0] = sums[1] + sums[2] + sums[0], dw[1] = sums[1] - sums[2], dw[2] = sums[1] + sums[2] + sums[3];
  }
};

using LineTransform = void (*)(const Floats*, Floats*);

// `read` and `write` take an element's number in its square, in row order.
template <LineTransform Line, int From, int To, class Read, class Write>
PK_INLINE void transform_square(const Read& read, const Write& write) {
  Floats half[To][From];
  PK_UNROLL
  for (int j = 0; j < From; ++j) {
    Floats column[From], result[To];
    PK_UNROLL
    for (int i = 0; i < From; ++i) column[i] = read(i * From + j);
    Line(column, result);
    PK_UNROLL
    for (int i = 0; i < To; ++i) half[i][j] = result[i];
  }
  PK_UNROLL
  for (int i = 0; i < To; ++i) {
    Floats result[To];
    Line(half[i], result);
    PK_UNROLL
    for (int j = 0; j < To; ++j) write(i * To + j, result[j]);
  }
}

// Squares in memory. Each step is in floats.
template <class T>
struct Squares {
  T* first;
  int64_t element_step;  // From one element of a square to the next.
  int64_t run_step;      // The squares come in runs, whose vectors follow one another.
};

// Keeps the compiler from holding an address for each element, for which there are too few registers.
template <class T>
PK_INLINE T* advanced(T*& place, int64_t step) {
  T* const was = place;
  place += step;
  asm("" : "+r"(place));
  return was;
}

template <LineTransform Line, int From, int To>
void transform_runs(Squares<const float> from, Squares<float> to, int64_t runs, int64_t vectors) {
  for (int64_t run = 0; run < runs; ++run, from.first += from.run_step, to.first += to.run_step) {
    for (int64_t at = 0; at < vectors * kLanes<float>; at += kLanes<float>) {
      const float *column = from.first + at, *source = nullptr;
      float* target = to.first + at;
      transform_square<Line, From, To>(
          [&](int element) __attribute__((always_inline)) {
            if (element < From) source = advanced(column, from.element_step);
            return load(advanced(source, From * from.element_step));
          },
          [&](int, Floats value)
              __attribute__((always_inline)) { store(advanced(target, to.element_step), value); });
    }
  }
}

// One tile's channels, from a pointer to each of its pixels. A run of `to` takes `run_length` channels.
template <LineTransform Line, int From, int To>
void transform_pixels(const float* const* pixels, int64_t channels, Squares<float> to, int64_t run_length) {
  constexpr int lanes = kLanes<float>;
  Floats ragged[From * From];
  const float* ragged_pixels[From * From];
  for (int64_t channel = 0, in_run = 0; channel < channels; channel += lanes, in_run += lanes) {
    if (in_run == run_length) in_run = 0, to.first += to.run_step;
    int64_t at = channel;
    if (channels - channel < lanes) {
      for (int i = 0; i < From * From; ++i) {
        ragged[i] = load_lanes(pixels[i] + channel, first_lanes(static_cast<int>(channels - channel)));
        ragged_pixels[i] = reinterpret_cast<const float*>(ragged + i);
      }
      pixels = ragged_pixels, at = 0;
    }
    float* target = to.first + in_run;
    transform_square<Line, From, To>(
        [&](int element) __attribute__((always_inline)) { return load(pixels[element] + at); },
        [&](int, Floats value)
            __attribute__((always_inline)) { store(advanced(target, to.element_step), value); });
  }
}

constexpr int kTaps = 9, kMostPoints = FourByFour::kSide * FourByFour::kSide;

// One tile size's transforms, so that the loops around them are compiled once.
struct Transforms {
  using OfPixels = void (*)(const float* const*, int64_t, Squares<float>, int64_t);
  using OfRuns = void (*)(Squares<const float>, Squares<float>, int64_t, int64_t);

  int points;
  OfPixels input, output_gradient;
  OfRuns filter, output, filter_gradient;

  template <class F>
  static constexpr Transforms of() {
    return {F::kSide * F::kSide,
            transform_pixels<F::input, F::kSide, F::kSide>,
            transform_pixels<F::output_gradient, F::kTile, F::kSide>,
            transform_runs<F::filter, 3, F::kSide>,
            transform_runs<F::output, F::kSide, F::kTile>,
            transform_runs<F::filter_gradient, F::kSide, 3>};
  }
  static Transforms for_tile(int tile) { return tile == 4 ? of<FourByFour>() : of<TwoByTwo>(); }
};

}  // namespace pk::cpu::PK_ISA
