// The inner loop. A tile of sums, up to 6 rows by 4 vectors, stays in registers while k advances: each step
// loads one row of b and broadcasts one element from each row of a. That is 24 multiply-adds for 10 loads,
// so the multipliers bound its speed. One call takes the same rows across many panels of b.
//
// The rows of a are reached through pointers, one set for each run of k. A matmul has one run. A
// convolution has one for each tap, and a row that falls in the padding points at zeros.
#pragma once

#include <array>

#include "cpu/kernels/gemm_epilogue.h"
#include "cpu/kernels/gemm_prefetch.h"
#include "cpu/tiling.h"

namespace pk::cpu::PK_ISA {

constexpr int kFullRows = tile_rows_for(kTileVectors, kTileVectors);

template <class T>
struct Run {
  const T* rows[kMaxTileRows];
  int64_t length;
};

// Some rows of a, against `panels` panels of b that follow one another, as their columns do in out.
template <class T>
struct Tile {
  const Run<T>* runs;
  const Run<T>* runs_end;
  int64_t a_step;  // From one k to the next.
  bool a_is_packed;
  const T* b;
  int64_t b_step;
  int64_t panels, panel_step;
  int64_t column;       // Lanewise only: where the first panel starts in each row of a.
  LaneMask last_lanes;  // The lanes of the last vector that exist.
  Vec<T>* partial;      // The sums of earlier blocks of k.
  int64_t partial_step;
  bool is_first_block, finishes;  // Unless it finishes, its own sums go there too.
  Prefetcher ahead;
  Destination<T> to;
};

// The width of a packed panel of a. One for each tile keeps it in the first-level cache, but where vectors
// are longer than a tile is high that would be mostly padding.
template <class T>
constexpr int kPackedRows = kLanes<T> <= kMaxTileRows ? kMaxTileRows : kStripRows;

// How the inner loop finds a. The first two are for full tiles and packed panels, where constant steps save
// instructions. That shows whenever another thread shares the core.
enum class Walking { AlongRows, AlongPanel, AnySteps, Lanewise, LanewiseRagged };

template <class T, int Rows, int Vectors, Walking How>
PK_INLINE void multiply_run(Tile<T>& tile, const Run<T>& run, int64_t column, const T*& b,
                            Vec<T> (&sums)[Rows][Vectors]) {
  constexpr int lanes = kLanes<T>;
  const T* a[Rows];
  PK_UNROLL
  for (int i = 0; i < Rows; ++i) a[i] = How == Walking::AlongPanel ? run.rows[0] + i : run.rows[i];
  const auto step = [&](int64_t at, const T* b_line) __attribute__((always_inline)) {
    Vec<T> b_row[Vectors];
    PK_UNROLL
    for (int j = 0; j < Vectors; ++j) b_row[j] = load(b_line + j * lanes);
    for_each_sum(sums, [&](Vec<T>& sum, int i, int j) __attribute__((always_inline)) {
      if constexpr (How == Walking::Lanewise || How == Walking::LanewiseRagged) {
        const T* from = a[i] + at + j * lanes;
        const bool is_ragged = How == Walking::LanewiseRagged && j == Vectors - 1;
        sum = multiply_add(is_ragged ? load_lanes(from, tile.last_lanes) : load(from), b_row[j], sum);
      } else {
        add_product(splat(a[i][at]), b_row[j], sum);
      }
    });
  };
  if constexpr (How == Walking::AlongRows || How == Walking::AlongPanel) {
    constexpr int64_t a_step = How == Walking::AlongRows ? 1 : kPackedRows<T>, b_step = Vectors * lanes;
    int64_t at = 0;
    for (; at != run.length % kStepsALine * a_step; at += a_step, b += b_step) step(at, b);
    Prefetcher::Cursor ahead = tile.ahead.cursor;
    for (const int64_t end = run.length * a_step; at != end; at += kStepsALine * a_step) {
      if constexpr (How == Walking::AlongRows) asm("" : "+r"(at));  // Or GCC wants a pointer for each load.
      PK_UNROLL
      for (int i = 0; i < kStepsALine; ++i) step(at + i * a_step, b + i * b_step);
      b += kStepsALine * b_step;
      ahead.advance();
    }
    tile.ahead.cursor = ahead;
  } else {
    const int64_t a_step = tile.a_step, b_step = tile.b_step;
    int64_t at = How == Walking::AnySteps ? 0 : column, left = run.length;
    do {
      step(at, b);
      at += a_step, b += b_step;
    } while (--left);
  }
}

template <class T, int Rows, int Vectors, Walking How>
void micro_kernel(Tile<T>& tile) {
  for (int64_t panel = 0; panel < tile.panels; ++panel) {
    if constexpr (Rows > 2) tile.ahead.advance_between_panels();
    Vec<T> sums[Rows][Vectors];
    for_each_sum(sums, [](Vec<T>& sum, int, int) { sum = Vec<T>{}; });
    const T* b = tile.b + panel * tile.panel_step;
    for (const Run<T>* run = tile.runs; run != tile.runs_end; ++run)
      multiply_run<T, Rows, Vectors, How>(tile, *run, tile.column + panel * Vectors * kLanes<T>, b, sums);

    Vec<T>* const partial = tile.partial + panel * Vectors;
    const int64_t row_step = tile.partial_step;
    if (!tile.is_first_block)
      for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { sum += partial[i * row_step + j]; });
    if (tile.finishes) {
      finish_tile<T>(tile.to, panel * Vectors, sums);
    } else {
      for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { partial[i * row_step + j] = sum; });
    }
  }
}

template <class T>
using MicroKernel = void (*)(Tile<T>&);

template <class T, Walking How, int... Index>
constexpr std::array<MicroKernel<T>, sizeof...(Index)> micro_kernel_table(
    std::integer_sequence<int, Index...>) {
  return {
      micro_kernel<T,
                   std::min(Index / kTileVectors + 1, tile_rows_for(Index % kTileVectors + 1, kTileVectors)),
                   Index % kTileVectors + 1, How>...};
}

// One or two rows against a b that is read in place take this many panels as one. Memory bounds them, but
// only if few instructions come between the loads.
constexpr int panels_at_once(int rows) { return rows == 1 ? 8 / kTileVectors : rows == 2 ? 2 : 1; }

template <class T>
MicroKernel<T> wide_kernel_for(int rows) {
  return rows == 1 ? micro_kernel<T, 1, kTileVectors * panels_at_once(1), Walking::AnySteps>
                   : micro_kernel<T, 2, kTileVectors * panels_at_once(2), Walking::AnySteps>;
}

template <class T>
MicroKernel<T> micro_kernel_for(int rows, int vectors, bool lanewise, const Tile<T>& tile) {
  constexpr auto shapes = std::make_integer_sequence<int, kMaxTileRows * kTileVectors>{};
  static constexpr auto outer_kernels = micro_kernel_table<T, Walking::AnySteps>(shapes);
  static constexpr auto lanewise_kernels = micro_kernel_table<T, Walking::LanewiseRagged>(shapes);
  if (rows == kFullRows && vectors == kTileVectors) {
    if (lanewise) {
      if (tile.last_lanes == kAllLanes<T>) return micro_kernel<T, kFullRows, kTileVectors, Walking::Lanewise>;
    } else if (tile.b_step == kTileVectors * kLanes<T>) {
      if (tile.a_step == 1) return micro_kernel<T, kFullRows, kTileVectors, Walking::AlongRows>;
      if (tile.a_is_packed) return micro_kernel<T, kFullRows, kTileVectors, Walking::AlongPanel>;
    }
  }
  return (lanewise ? lanewise_kernels : outer_kernels)[(rows - 1) * kTileVectors + vectors - 1];
}

}  // namespace pk::cpu::PK_ISA
