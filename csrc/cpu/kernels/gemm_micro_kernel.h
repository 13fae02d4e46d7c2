// The inner loop. A tile of sums, up to 6 rows by 4 vectors, stays in registers while k advances: each step
// loads one row of b and broadcasts one element from each row of a. That is 24 multiply-adds for 10 loads,
// so the multipliers bound its speed. One call takes the same rows across many panels of b.
//
// The rows of a are reached through pointers, one set for each run of k. A matmul has one run. A
// convolution has one for each tap, and a row that falls in the padding points at zeros.
#pragma once

#include <array>

#include "cpu/kernels/gemm_epilogue.h"
#include "cpu/kernels/gemm_math.h"
#include "cpu/kernels/gemm_prefetch.h"
#include "cpu/tiling.h"

namespace pk::cpu::PK_ISA {

struct Run {
  const char* rows[kMaxTileRows];  // If the first is null, all are padding and the run is skipped.
  int64_t length;
};

// Some rows of a, against `panels` panels of b that follow one another, as their columns do in out.
template <class T>
struct Tile {
  const Run* runs;
  const Run* runs_end;
  int64_t a_step;  // From one k to the next.
  bool a_is_packed;
  const void* b;
  int64_t b_step;
  const T* starts;  // What each column's sums start from, for the arithmetic that needs it.
  int64_t panels, panel_step;
  // So many more tiles follow, each with its rows this much further on in a. They must finish in one block
  // of k, and have no bias by rows.
  int64_t repeats, repeat_step;
  int64_t second_panel;  // From the first, for a kernel that takes two as one.
  int64_t column;        // Lanewise only: where the first panel starts in each row of a.
  LaneMask last_lanes;   // The lanes of the last vector that exist.
  Vec<T>* partial;       // The sums of earlier blocks of k.
  int64_t partial_step;
  bool is_first_block, finishes;  // Unless it finishes, its own sums go there too.
  bool probes;                    // Then `probe` gains a NaN if b holds anything that is not finite.
  Vec<T> probe;
  Prefetcher ahead;
  Destination<T> to;
};

// The width of a packed panel of a. One for each tile keeps it in the first-level cache, but where vectors
// are longer than a tile is high that would be mostly padding.
template <class T>
constexpr int kPackedRows = kLanes<T> <= kMaxTileRows ? kMaxTileRows : kStripRows;

template <class T>
constexpr int kRowsAPanel = kPackedRows<T> == kStripRows ? kStripRows : kFullRows;

// How the inner loop finds a. The first three are for tiles that are full or nearly so, and packed panels of
// b, where constant steps save instructions. That shows whenever another thread shares the core.
enum class Walking { AlongRows, AlongPanel, DownColumns, AnySteps, Lanewise, LanewiseRagged };

template <class Math, int Rows, int Vectors, Walking How, class T = typename Math::Word>
PK_INLINE void multiply_run(Tile<T>& tile, const Run& run, int64_t first, const typename Math::B*& b,
                            Vec<T> (&sums)[Rows][Vectors]) {
  constexpr int lanes = kLanes<T>;
  using A = typename Math::A;
  const int64_t second_panel = Vectors > kTileVectors ? tile.second_panel : 0;
  constexpr int64_t a_bytes = sizeof(A);  // Places in a count bytes, so that one index serves every load.
  const char* a[Rows];
  PK_UNROLL
  for (int i = 0; i < Rows; ++i) a[i] = How == Walking::AlongPanel ? run.rows[0] + i * a_bytes : run.rows[i];
  const auto step = [&](int64_t at, const auto* b_line) __attribute__((always_inline)) {
    Vec<T> b_row[Vectors];
    PK_UNROLL
    for (int j = 0; j < Vectors; ++j)
      b_row[j] = load_stored(b_line + j / kTileVectors * second_panel + j % kTileVectors * lanes);
    for_each_sum(sums, [&](Vec<T>& sum, int i, int j) __attribute__((always_inline)) {
      if constexpr (How == Walking::Lanewise || How == Walking::LanewiseRagged) {
        const A* from = reinterpret_cast<const A*>(a[i] + at) + j * lanes;
        const bool is_ragged = How == Walking::LanewiseRagged && j == Vectors - 1;
        const Vec<T> a_part = is_ragged ? load_stored_lanes(from, tile.last_lanes) : load_stored(from);
        sum = Math::kIsInteger ? (Vec<T>)((Bits)sum + (Bits)a_part * (Bits)b_row[j])
                               : multiply_add(a_part, b_row[j], sum);
      } else {
        Math::add_product(Math::spread(reinterpret_cast<const A*>(a[i] + at)), b_row[j], sum);
      }
    });
  };
  if constexpr (How <= Walking::DownColumns) {
    const int64_t a_step = a_bytes * (How == Walking::AlongRows    ? 1
                                      : How == Walking::AlongPanel ? kPackedRows<T>
                                                                   : tile.a_step);
    constexpr int64_t b_step = Vectors * lanes, unrolled = kStepsALine * kLinesAtOnce;
    int64_t at = first * a_bytes;
    const int64_t end = at + run.length * a_step;
    for (const int64_t whole = at + (run.length & (unrolled - 1)) * a_step; at != whole;
         at += a_step, b += b_step)
      step(at, b);
    Prefetcher::Cursor ahead = tile.ahead.cursor;
    while (at != end) {
      PK_UNROLL
      for (int i = 0; i < unrolled; ++i, at += a_step) {
        // Or GCC wants a pointer for each load.
        if (How == Walking::DownColumns || (How == Walking::AlongRows && i == 0)) asm("" : "+r"(at));
        step(at, b + i * b_step);
      }
      b += unrolled * b_step;
      ahead.advance();
    }
    tile.ahead.cursor = ahead;
  } else {
    const int64_t a_step = tile.a_step * a_bytes, b_step = tile.b_step;
    int64_t at = first * a_bytes, left = run.length;
    do {
      step(at, b);
      at += a_step, b += b_step;
    } while (--left);
  }
}

template <class Math, int Rows, int Vectors, Walking How, class T = typename Math::Word>
PK_INLINE void sweep_tile(Tile<T>& tile, int64_t shift) {
  for (int64_t panel = 0; panel < tile.panels; ++panel) {
    if constexpr (Rows > 2) tile.ahead.advance_between_panels();
    Vec<T> sums[Rows][Vectors];
    for_each_sum(sums, [&](Vec<T>& sum, int, int j) {
      sum = Math::kIsOffset ? load(tile.starts + (panel * Vectors + j) * kLanes<T>) : Vec<T>{};
    });
    const auto* b = static_cast<const typename Math::B*>(tile.b) + panel * tile.panel_step;
    for (const Run* run = tile.runs; run != tile.runs_end; ++run) {
      if (run->rows[0]) {
        multiply_run<Math, Rows, Vectors, How>(
            tile, *run, How >= Walking::Lanewise ? shift + tile.column + panel * Vectors * kLanes<T> : shift,
            b, sums);
      } else {
        b += run->length * tile.b_step;
      }
    }
    if (!Math::kIsInteger && tile.probes) {
      PK_UNROLL
      for (int j = 0; j < Vectors; ++j) tile.probe += sums[0][j] * T{0};
    }

    Vec<T>* const partial = tile.partial + panel * Vectors;
    const int64_t row_step = tile.partial_step;
    if (!tile.is_first_block)
      for_each_sum(sums, [&](Vec<T>& sum, int i, int j) {
        sum = add_sums<T>(sum, partial[i * row_step + j], Math::kIsInteger);
      });
    if (tile.finishes) {
      finish_tile<!Math::kIsInteger>(tile.to, panel * Vectors, sums);
    } else {
      for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { partial[i * row_step + j] = sum; });
    }
  }
}

template <class Math, int Rows, int Vectors, Walking How, class T = typename Math::Word>
void micro_kernel(Tile<T>& tile) {
  for (int64_t repeat = 0;; ++repeat, tile.to.rows += Rows) {
    sweep_tile<Math, Rows, Vectors, How>(tile, repeat * tile.repeat_step);
    if (repeat == tile.repeats) return;
  }
}

template <class T>
using MicroKernel = void (*)(Tile<T>&);

template <class Math, Walking How, int... Index>
constexpr auto micro_kernel_table(std::integer_sequence<int, Index...>) {
  return std::array<MicroKernel<typename Math::Word>, sizeof...(Index)>{
      micro_kernel<Math,
                   std::min(Index / kTileVectors + 1, tile_rows_for(Index % kTileVectors + 1, kTileVectors)),
                   Index % kTileVectors + 1, How>...};
}

template <class Math, Walking How, int MostRows = kMaxTileRows>
MicroKernel<typename Math::Word> kernel_of_shape(int rows, int vectors) {
  static constexpr auto kernels =
      micro_kernel_table<Math, How>(std::make_integer_sequence<int, MostRows * kTileVectors>{});
  return kernels[(rows - 1) * kTileVectors + vectors - 1];
}

// One or two rows against a b that is prepacked or read in place take this many panels as one. Memory bounds
// them, but only if few instructions come between the loads.
constexpr int kPanelsAtOnce = 2;

// All but the last block of a b that is read in place are of one depth, and have a loop with nothing else in
// it.
template <class Math, int Rows, class T = typename Math::Word>
void wide_kernel(Tile<T>& tile) {
  constexpr int vectors = kTileVectors * kPanelsAtOnce;
  if (tile.finishes || tile.probes || tile.runs_end != tile.runs + 1 || tile.runs->length != kStreamedDepth ||
      !tile.runs->rows[0] || tile.second_panel != kTileVectors * kLanes<T>)
    return micro_kernel<Math, Rows, vectors, Walking::AnySteps>(tile);
  Vec<T> a[kStreamedDepth][Rows];
  for_each_sum(a, [&](Vec<T>& value, int k, int i) {
    value = Math::spread(reinterpret_cast<const T*>(tile.runs->rows[i]) + k * tile.a_step);
  });
  const auto* b = static_cast<const typename Math::B*>(tile.b);
  const int64_t b_step = tile.b_step, row_step = tile.partial_step;
  const bool is_first = tile.is_first_block;
  for (Vec<T>*partial = tile.partial, *end = partial + tile.panels * vectors; partial != end;
       partial += vectors, b += vectors * kLanes<T>) {
    Vec<T> sums[Rows][vectors] = {};
    PK_UNROLL
    for (int k = 0; k < kStreamedDepth; ++k)
      for_each_sum(sums, [&](Vec<T>& sum, int i, int j) {
        sum = multiply_add(a[k][i], load_stored(b + k * b_step + j * kLanes<T>), sum);
      });
    if (!is_first) for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { sum += partial[i * row_step + j]; });
    for_each_sum(sums, [&](Vec<T>& sum, int i, int j) { partial[i * row_step + j] = sum; });
  }
}

template <class Math>
MicroKernel<typename Math::Word> wide_kernel_for(int rows) {
  return rows == 1 ? wide_kernel<Math, 1> : wide_kernel<Math, 2>;
}

template <class Math, class T = typename Math::Word>
MicroKernel<T> outer_kernel_for(int rows, int vectors, const Tile<T>& tile) {
  if (vectors == kTileVectors && tile.b_step == kTileVectors * kLanes<T>) {
    if (tile.a_step == 1) {
      if (rows == kFullRows) return micro_kernel<Math, kFullRows, kTileVectors, Walking::AlongRows>;
      if (rows == kFullRows - 1) return micro_kernel<Math, kFullRows - 1, kTileVectors, Walking::AlongRows>;
      if (rows == kFullRows - 2) return micro_kernel<Math, kFullRows - 2, kTileVectors, Walking::AlongRows>;
    } else if (rows == kFullRows && tile.a_is_packed) {
      return micro_kernel<Math, kFullRows, kTileVectors, Walking::AlongPanel>;
    } else if (rows == kFullRows && tile.a_step > 0) {
      return micro_kernel<Math, kFullRows, kTileVectors, Walking::DownColumns>;
    }
  }
  if (rows == kMaxTileRows && vectors == 1 && tile.b_step == kLanes<T> && tile.a_step == 1)
    return micro_kernel<Math, kMaxTileRows, 1, Walking::AlongRows>;
  return kernel_of_shape<Math, Walking::AnySteps>(rows, vectors);
}

template <class Math, class T = typename Math::Word>
MicroKernel<T> lanewise_kernel_for(int rows, int vectors, const Tile<T>& tile) {
  if (rows == kFullRows && vectors == kTileVectors && tile.last_lanes == kAllLanes<T>)
    return micro_kernel<Math, kFullRows, kTileVectors, Walking::Lanewise>;
  return kernel_of_shape<Math, Walking::LanewiseRagged>(rows, vectors);
}

}  // namespace pk::cpu::PK_ISA
