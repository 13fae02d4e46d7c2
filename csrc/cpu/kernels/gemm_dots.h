// Inner loops whose vectors run along k, for results that are too narrow to fill a vector.
#pragma once

#include "cpu/kernels/gemm_micro_kernel.h"

namespace pk::cpu::PK_ISA {

PK_INLINE Floats load_bits(const void* from) {
  Floats vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// One row of a against four columns of b, when all are contiguous along k.
template <class Stored, class T = Lane<Stored>>
void float_dots(const Stored* a, const Stored* const (&b)[4], int64_t depth, T* results) {
  constexpr int64_t block = 256 * kLanes<T>;  // Summing in blocks bounds the rounding error.
  Vec<T> totals[4] = {};
  for (int64_t first = 0; first < depth; first += block) {
    const int64_t end = std::min(depth, first + block);
    Vec<T> sums[4] = {};
    int64_t k = first;
    if constexpr (std::is_same_v<Stored, BFloat16>) {  // A shift or a mask widens the halves of a word.
      Floats upper[4] = {};
      for (; k + 2 * kLanes<T> <= end; k += 2 * kLanes<T>) {
        const Bits of_a = (Bits)load_bits(a + k);
        PK_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Bits of_b = (Bits)load_bits(b[j] + k);
          sums[j] = multiply_add((Floats)(of_a << 16), (Floats)(of_b << 16), sums[j]);
          upper[j] = multiply_add((Floats)(of_a & 0xffff0000), (Floats)(of_b & 0xffff0000), upper[j]);
        }
      }
      PK_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] += upper[j];
    }
    for (; k + kLanes<T> <= end; k += kLanes<T>) {
      PK_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] = multiply_add(load_stored(a + k), load_stored(b[j] + k), sums[j]);
    }
    const LaneMask rest = first_lanes(static_cast<int>(end - k));
    PK_UNROLL
    for (int j = 0; j < 4; ++j)
      totals[j] +=
          rest ? multiply_add(load_stored_lanes(a + k, rest), load_stored_lanes(b[j] + k, rest), sums[j])
               : sums[j];
  }
  PK_UNROLL
  for (int j = 0; j < 4; ++j) results[j] = sum_lanes<T>(totals[j]);
}

template <class Stored>
void dot_kernel(const void* row, const void* const (&columns)[4], int64_t depth, Lane<Stored>* results) {
  const auto typed = [](const void* data) { return static_cast<const Stored*>(data); };
  if constexpr (std::is_same_v<Stored, int8_t>) {
    constexpr int64_t block = 1 << 16;  // Its sum fits int32.
    for (int j = 0; j < 4; ++j) {
      uint32_t total = 0;
      for (int64_t first = 0; first < depth; first += block) {
        const int8_t *a = typed(row) + first, *b = typed(columns[j]) + first;
        int32_t sum = 0;
        for (int64_t k = 0, count = std::min(block, depth - first); k < count; ++k)
          sum += int16_t{a[k]} * int16_t{b[k]};
        total += sum;
      }
      results[j] = bits_as<float>(total);
    }
  } else {
    float_dots(typed(row), {typed(columns[0]), typed(columns[1]), typed(columns[2]), typed(columns[3])},
               depth, results);
  }
}

constexpr int kNarrowRows = narrow_tile_rows(kTileVectors);
template <class T>
constexpr int kNarrowColumns = std::min(kLanes<T>, kTileVectors == 2 ? 3 : 4);

// Each column of b is contiguous, and `b_step` after the last.
template <class T, int Columns>
void sum_narrow_columns(const Tile<T>& tile, int first, T (&results)[kNarrowRows][kLanes<T>]) {
  Vec<T> sums[kNarrowRows][Columns];
  for_each_sum(sums, [](Vec<T>& sum, int, int) { sum = Vec<T>{}; });
  const T* b = static_cast<const T*>(tile.b) + first * tile.b_step;
  for (const Run* run = tile.runs; run != tile.runs_end; b += run++->length) {
    const auto step = [&](int64_t at, const auto& fetch) __attribute__((always_inline)) {
      Vec<T> b_parts[Columns];
      PK_UNROLL
      for (int j = 0; j < Columns; ++j) b_parts[j] = fetch(b + j * tile.b_step + at);
      PK_UNROLL
      for (int i = 0; i < kNarrowRows; ++i) {
        const Vec<T> a_part = fetch(reinterpret_cast<const T*>(run->rows[i]) + at);
        PK_UNROLL
        for (int j = 0; j < Columns; ++j) sums[i][j] = multiply_add(a_part, b_parts[j], sums[i][j]);
      }
    };
    int64_t at = 0;
    for (; at + kLanes<T> <= run->length; at += kLanes<T>) step(at, [](const T* from) { return load(from); });
    if (const LaneMask rest = first_lanes(static_cast<int>(run->length - at)))
      step(at, [rest](const T* from) { return load_lanes(from, rest); });
  }
  for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { results[i][first + j] = sum_lanes<T>(sum); });
}

// As a micro-kernel one vector wide, for an `a` that is contiguous in each run. Rows past `rows` must be
// readable.
template <class T>
void narrow_kernel(const Tile<T>& tile, int rows, int columns) {
  T results[kNarrowRows][kLanes<T>] = {};
  for (int first = 0, count; first < columns; first += count) {
    count = static_cast<int>(ceil_div(columns - first, ceil_div(columns - first, kNarrowColumns<T>)));
    constexpr decltype(&sum_narrow_columns<T, 1>) by_count[] = {
        sum_narrow_columns<T, 1>, sum_narrow_columns<T, 2>,
        sum_narrow_columns<T, std::min(3, kNarrowColumns<T>)>, sum_narrow_columns<T, kNarrowColumns<T>>};
    by_count[count - 1](tile, first, results);
  }
  Vec<T> sums[kNarrowRows];
  for (int i = 0; i < rows; ++i)
    sums[i] = tile.is_first_block ? load(results[i]) : load(results[i]) + tile.partial[i];
  if (tile.finishes) return tile.to.finish(sums, rows, 1);
  std::copy_n(sums, rows, tile.partial);
}

}  // namespace pk::cpu::PK_ISA
