// The one epilogue: out = activation(alpha * sum + beta * out + bias), applied once to each finished sum.
#pragma once

#include "cpu/kernels/lane_group.h"
#include "cpu/kernels/vector_math.h"

namespace pk::cpu::PK_ISA {

// Where a tile of sums goes, and what happens to it on the way.
template <class T>
struct Destination {
  T* out;
  const Place* rows;
  const LaneGroup<T>* columns;  // One for each vector across the tile.
  bool is_plain;                // Those are whole vectors, one after another, and there is no gelu.
  bool is_bare;                 // The sums are stored as they are.
  const T* column_bias;         // Null, or a value for each column.
  const T* row_bias;            // Null, or a value for each row.
  T alpha, beta;
  Activation activation;
  int64_t residual_shift;  // Elements from out to the array that beta scales.
};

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
template <class T, int Rows, int Vectors, class ReadOut>
PK_INLINE void apply_epilogue(const Destination<T>& to, int row, int64_t vector,
                              Vec<T> (&sums)[Rows][Vectors], const ReadOut& read_out) {
  if (to.is_bare) return;
  if (to.alpha != 1) for_each_sum(sums, [&](Vec<T>& sum, int, int) { sum *= to.alpha; });
  if (to.beta != 0)
    for_each_sum(sums,
                 [&](Vec<T>& sum, int i, int j) { sum = multiply_add(splat(to.beta), read_out(i, j), sum); });
  if (to.column_bias)
    for_each_sum(sums,
                 [&](Vec<T>& sum, int, int j) { sum += load(to.column_bias + (vector + j) * kLanes<T>); });
  if (to.row_bias) for_each_sum(sums, [&](Vec<T>& sum, int i, int) { sum += to.row_bias[row + i]; });
  if (to.activation == Activation::Relu) for_each_sum(sums, [](Vec<T>& sum, int, int) { sum = relu(sum); });
}

// Finishes a tile of any shape and any strides, from sums in memory.
template <class T>
__attribute__((noinline)) void finish_tile(const Destination<T>& to, const Vec<T>* sums, int rows,
                                           int vectors, int64_t first_vector = 0) {
  for (int i = 0; i < rows; ++i) {
    T* const row = to.out + to.rows[i].offset;
    for (int64_t j = first_vector; j < first_vector + vectors; ++j) {
      const LaneGroup<T>& group = to.columns[j];
      Vec<T> sum[1][1] = {{*sums++}};
      apply_epilogue(to, i, j, sum,
                     [&](int, int) { return group.read(row + to.residual_shift, group.lanes()); });
      group.write(row, to.activation == Activation::Gelu ? gelu(sum[0][0]) : sum[0][0]);
    }
  }
}

// Finishes a tile from registers.
template <class T, int Rows, int Vectors>
PK_INLINE void finish_tile(const Destination<T>& to, int64_t first_vector, Vec<T> (&sums)[Rows][Vectors]) {
  if (!to.is_plain) {
    Vec<T> spilled[Rows * Vectors];
    for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { spilled[i * Vectors + j] = sum; });
    return finish_tile(to, spilled, Rows, Vectors, first_vector);
  }
  T* const start = to.out + to.columns->offset() + first_vector * kLanes<T>;
  const auto at = [&](int i, int j) { return start + to.rows[i].offset + j * kLanes<T>; };
  apply_epilogue(to, 0, first_vector, sums, [&](int i, int j) { return load(at(i, j) + to.residual_shift); });
  for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { store(at(i, j), sum); });
}

}  // namespace pk::cpu::PK_ISA
