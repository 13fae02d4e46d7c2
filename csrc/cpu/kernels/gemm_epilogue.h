// The one epilogue: out = activation(alpha * sum + beta * out + bias), applied once to each finished sum.
#pragma once

#include "cpu/kernels/lane_group.h"
#include "cpu/kernels/vector_math.h"
#include "cpu/tiling.h"

namespace pk::cpu::PK_ISA {

constexpr int kFullRows = tile_rows_for(kTileVectors, kTileVectors);

template <class T>
struct Destination;

// Finishes a tile of any shape and any strides, from sums in memory.
template <class T>
using Finisher = void (*)(const Destination<T>& to, const Vec<T>* sums, int rows, int vectors,
                          int64_t first_vector);

// A value for each of a tile's columns, or for each of its rows, or neither.
template <class T>
struct PerChannel {
  const T *by_column, *by_row;

  PerChannel turned() const { return {by_row, by_column}; }
};

// Where a tile of sums goes, and what happens to it on the way.
template <class T>
struct Destination {
  char* out;
  const Place* rows;
  const LaneGroup<T>* columns;  // One for each vector across the tile.
  bool is_plain;                // Those are whole vectors, one after another.
  bool is_direct;  // Sums and out are of type T and there is no gelu, so registers can be stored.
  bool is_bare;    // The sums are stored as they are.
  PerChannel<T> bias, scale;
  T alpha, beta, out_scale;  // With an int32 out, alpha, beta and the bias are the bits of integers.
  Activation activation;
  int64_t residual_shift;  // Elements from out to the array that beta scales.
  Finisher<T> finisher;

  void finish(const Vec<T>* sums, int row_count, int vectors, int64_t first_vector = 0) const {
    finisher(*this, sums, row_count, vectors, first_vector);
  }
};

// Integer sums stay so, or else are scaled to floats.
enum class SumKind { Floats, Integers, Scaled };

template <class V, int Rows, int Vectors, class Visit>
PK_INLINE void for_each_sum(V (&sums)[Rows][Vectors], const Visit& visit) {
  PK_UNROLL
  for (int i = 0; i < Rows; ++i) {
    PK_UNROLL
    for (int j = 0; j < Vectors; ++j) visit(sums[i][j], i, j);
  }
}

// For the sums from `row` and `vector` on. `read_out(i, j)` is called only if beta is not 0. Each choice is
// made once for all of them.
template <SumKind Kind, class Out, class T, int Rows, int Vectors, class ReadOut>
PK_INLINE void apply_epilogue(const Destination<T>& to, int row, int64_t vector,
                              Vec<T> (&sums)[Rows][Vectors], const ReadOut& read_out) {
  using V = Vec<T>;
  const auto with_channels = [&](const PerChannel<T>& values,
                                 const auto& combine) __attribute__((always_inline)) {
    if (values.by_column)
      for_each_sum(
          sums, [&](V& sum, int, int j) { combine(sum, load(values.by_column + (vector + j) * kLanes<T>)); });
    if (values.by_row)
      for_each_sum(sums, [&](V& sum, int i, int) { combine(sum, splat_bits(values.by_row[row + i])); });
  };
  if (to.is_bare) return;
  if constexpr (Kind == SumKind::Integers) {
    const auto alpha = bits_as<uint32_t>(to.alpha), beta = bits_as<uint32_t>(to.beta);
    if (alpha != 1) for_each_sum(sums, [&](V& sum, int, int) { sum = (V)((Bits)sum * alpha); });
    if (beta != 0)
      for_each_sum(sums, [&](V& sum, int i, int j) { sum = (V)((Bits)sum + (Bits)read_out(i, j) * beta); });
    with_channels(to.bias, [](V& sum, V bias) { sum = (V)((Bits)sum + (Bits)bias); });
    if (to.activation == Activation::Relu)
      for_each_sum(sums, [](V& sum, int, int) { sum = (V)relu((Ints)sum); });
  } else {
    if constexpr (Kind == SumKind::Scaled)
      with_channels(to.scale, [](V& sum, V scale) { sum = __builtin_convertvector((Ints)sum, V) * scale; });
    if (to.alpha != 1) for_each_sum(sums, [&](V& sum, int, int) { sum *= to.alpha; });
    if (sizeof(Out) > 1 && to.beta != 0)
      for_each_sum(sums,
                   [&](V& sum, int i, int j) { sum = multiply_add(splat(to.beta), read_out(i, j), sum); });
    with_channels(to.bias, [](V& sum, V bias) { sum += bias; });
    if (to.activation == Activation::Relu) for_each_sum(sums, [](V& sum, int, int) { sum = relu(sum); });
  }
}

template <class Out, class T>
PK_INLINE Vec<T> requantized(const Destination<T>& to, Vec<T> result) {
  if constexpr (std::is_same_v<Out, int8_t>) return quantized(result * to.out_scale);
  return result;
}

// Out of line, so that its code is not repeated in each finisher.
template <class T>
__attribute__((noinline)) void apply_gelu(Vec<T>* values, int count) {
  for (int i = 0; i < count; ++i) values[i] = gelu(values[i]);
}

// Through a copy, so that the sums can stay in registers when there is no gelu.
template <class T, int Rows, int Vectors>
PK_INLINE void apply_gelu(Vec<T> (&sums)[Rows][Vectors]) {
  Vec<T> values[Rows * Vectors];
  for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { values[i * Vectors + j] = sum; });
  apply_gelu<T>(values, Rows * Vectors);
  for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { sum = values[i * Vectors + j]; });
}

template <SumKind Kind, class Out, bool MayHaveGelu = false, class T, int Rows, int Vectors>
PK_INLINE void finish_plain_tile(const Destination<T>& to, int64_t first_vector,
                                 Vec<T> (&sums)[Rows][Vectors]) {
  Out* const start = reinterpret_cast<Out*>(to.out) + to.columns->offset() + first_vector * kLanes<T>;
  const auto at = [&](int i, int j) { return start + to.rows[i].offset + j * kLanes<T>; };
  apply_epilogue<Kind, Out>(to, 0, first_vector, sums,
                            [&](int i, int j) { return load_stored(at(i, j) + to.residual_shift); });
  if (MayHaveGelu && to.activation == Activation::Gelu) apply_gelu<T>(sums);
  for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { store_stored(at(i, j), requantized<Out>(to, sum)); });
}

template <SumKind Kind, class Out, int Rows, int Vectors, class T>
PK_INLINE void finish_plain_from_memory(const Destination<T>& to, const Vec<T>* from, int64_t first_vector) {
  Vec<T> sums[Rows][Vectors];
  for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { sum = from[i * Vectors + j]; });
  const Destination<T> own = to;  // Or a store of bytes could change it, for all that the compiler knows.
  finish_plain_tile<Kind, Out, Kind != SumKind::Integers>(own, first_vector, sums);
}

// A Finisher. An int32 out is written as the floats that carry it.
template <SumKind Kind, class Out, class T = Lane<Out>>
void finish_from_memory(const Destination<T>& to, const Vec<T>* sums, int rows, int vectors,
                        int64_t first_vector) {
  if (to.is_plain && rows == kFullRows && vectors == kTileVectors)
    return finish_plain_from_memory<Kind, Out, kFullRows, kTileVectors>(to, sums, first_vector);
  if (to.is_plain && rows == kLanes<T> && vectors == 1)
    return finish_plain_from_memory<Kind, Out, kLanes<T>, 1>(to, sums, first_vector);
  for (int i = 0; i < rows; ++i) {
    Out* const row = reinterpret_cast<Out*>(to.out) + to.rows[i].offset;
    for (int64_t j = first_vector; j < first_vector + vectors; ++j) {
      const LaneGroup<T>& group = to.columns[j];
      Vec<T> sum[1][1] = {{*sums++}};
      apply_epilogue<Kind, Out>(to, i, j, sum,
                                [&](int, int) { return group.read(row + to.residual_shift, group.lanes()); });
      group.write(row, requantized<Out>(to, to.activation == Activation::Gelu ? gelu(sum[0][0]) : sum[0][0]));
    }
  }
}

// Finishes a tile from registers.
template <bool MayBeDirect, class T, int Rows, int Vectors>
PK_INLINE void finish_tile(const Destination<T>& to, int64_t first_vector, Vec<T> (&sums)[Rows][Vectors]) {
  if constexpr (MayBeDirect) {
    if (to.is_plain && to.is_direct) return finish_plain_tile<SumKind::Floats, T>(to, first_vector, sums);
  }
  Vec<T> spilled[Rows * Vectors];
  for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { spilled[i * Vectors + j] = sum; });
  to.finish(spilled, Rows, Vectors, first_vector);
}

}  // namespace pk::cpu::PK_ISA
