// What bounds a block's product depends on the matrix and the width:
//
// - Scattered columns: the misses that one core can have in flight. The processor looks only a few entries
//   ahead, so x is prefetched from the indices that follow.
// - A narrow block: instructions. A slice's rows go together, so that no row's end is mispredicted.
//   Sorted rows hide from the processor that out and x are streams, so the next window's parts of them
//   are prefetched.
// - A wide block: memory. Sorted rows are first put back in their own order, a window at a time, so that
//   x and out pass through the cache once.
#include "cpu/kernels/spmv_block.h"

#include "cpu/kernels/spmv_strip.h"
#include "cpu/kernels/spmv_unsort.h"
#include "cpu/machine.h"

namespace pk::cpu::PK_ISA {
namespace {

constexpr int kLinesAhead = 80;  // A few times what a core can have in flight.
// In entries. With so many other streams, the processor loses the matrix's.
constexpr int64_t kMatrixLead = 512;
// These are sizes of a row of x. Up to the first, a window's part of x and out stays in the cache. Past the
// others, prefetching each entry repays its instructions even where columns are near.
constexpr int64_t kNarrowBytes = 64, kUnfetchedInSlices = 32, kUnfetchedInOrder = 96;
constexpr int64_t kMostAtOnce = 64 << 10;  // Entries of a window. It bounds the scratch memory.

template <class T>
struct Block {
  const T* x;
  T* out;
  Vectors vectors;
  RowEpilogue<T> epilogue;
  bool is_large, takes_slices;
  bool prefetches_in_order, prefetches_in_slices;  // Each entry's row of x.

  Block(const Sparse& matrix, bool is_scattered, const SparseOperands<T>& operands, const Vectors& vectors,
        const RowEpilogue<T>& epilogue)
      : x(operands.x), out(operands.out), vectors(vectors), epilogue(epilogue) {
    const int64_t bytes = vectors.count * sizeof(T), cached_rows = 2 * l2_cache_bytes() / bytes;
    is_large = std::max(matrix.rows(), matrix.columns()) > cached_rows;
    const bool x_is_large = matrix.columns() > cached_rows;
    prefetches_in_order = x_is_large && (is_scattered || bytes > kUnfetchedInOrder);
    prefetches_in_slices = x_is_large && (is_scattered || bytes > kUnfetchedInSlices);
    takes_slices =
        std::is_floating_point_v<T> && vectors.count <= 2 * kLanes<T> && (!is_large || bytes <= kNarrowBytes);
  }

  bool is_plain() const { return vectors.out_next == 1 && epilogue.is_plain(); }
};

template <class Strip>
constexpr int64_t kEntriesAhead = kLinesAhead / (Strip::kBytes / kPrefetchBytes + 1);

// The place may be outside the array.
template <class T>
PK_INLINE void prefetch_at(const T* array, int64_t place) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array) + place * sizeof(T)));
}

// Compressed rows, or else a band.
template <class T, class Index>
struct Rows {
  int64_t count;
  const Index *starts, *indices, *end_of_indices;
  const T* values;
  const uint16_t* numbers = nullptr;  // Unless the rows follow one another.
  const Piece* band = nullptr;
};

// Takes `strips` strips of each row. Like the next kernel, it copies what a store to out might alias.
template <class Strip, class T, class Index>
__attribute__((noinline)) void multiply_strips(const Strip strip, int64_t strips, const Block<T>& block,
                                               const Rows<T, Index>& rows) {
  constexpr int64_t kAhead = kEntriesAhead<Strip>;
  if (Strip::kMost < kWidestStrip<T>) strips = 1;
  const auto [count, starts, indices, end_of_indices, all_values, numbers, band] = rows;
  const int64_t x_step = block.vectors.x_step, out_step = block.vectors.out_step;
  const int64_t value_step = band && !band->shares_values ? band->rows : 1;
  const bool is_plain = block.is_plain(), prefetches = block.prefetches_in_order && !band;
  for (int64_t row = 0; row < count; ++row) {
    const Index *first = indices, *end = end_of_indices;
    const T *values = all_values, *x = block.x;
    if (band) {
      x += row * x_step, values += band->shares_values ? 0 : row;
    } else {
      first += starts[row], end = indices + starts[row + 1], values += starts[row];
    }
    T* out = block.out + (numbers ? numbers[row] : row) * out_step;
    for (int64_t left = strips; left > 0;
         --left, x += Strip::kMost, out += Strip::kMost * block.vectors.out_next) {
      typename Strip::Sums sums;
      strip.clear(sums);
      const auto halves = strip.halves_of(x);
      const T* value = values;
      const Index* index = first;
      if (prefetches) {
        for (int64_t todo = std::min(end - first, end_of_indices - first - kAhead); todo > 0;
             --todo, ++index, ++value) {
          strip.prefetch(x + index[kAhead] * x_step);
          strip.add(sums, *value, halves, *index * x_step);
        }
      }
      for (; index != end; ++index, value += value_step) strip.add(sums, *value, halves, *index * x_step);
      T spare[Strip::kMost];
      strip.store(sums, is_plain ? out : spare);
      if (!is_plain)
        strip.finish(block.epilogue, spare, strip.width, out, block.vectors.out_next, first == end);
    }
  }
}

template <class T, class Index>
__attribute__((noinline)) void multiply_rows(Block<T> block, const Rows<T, Index>& rows) {
  for (int64_t left = block.vectors.count; left > 0;) {
    int64_t width = std::min<int64_t>(left, kWidestStrip<T>), strips = left / width;
    // No strip of floats is one wide, so the last two share what is left.
    if (std::is_floating_point_v<T> && left % width == 1) strips > 1 ? --strips : width /= 2;
    with_strip<T>(width, [&](auto strip) { multiply_strips(strip, strips, block, rows); });
    left -= width * strips, block.x += width * strips, block.out += width * strips * block.vectors.out_next;
  }
}

// Where the window after this one will be in out, and at the front of a band of near columns in x. The places
// are in items, and may be past the arrays' ends.
struct NextWindow {
  bool has_x;
  int64_t x = 0, out = 0;

  NextWindow(const Structured& matrix, const Piece* first, const Piece* end, const Vectors& vectors)
      : has_x(!matrix.is_scattered) {
    for (const Piece* piece = first; piece != end; ++piece) {
      out += piece->rows * vectors.out_step;
      if (piece->length > 0)
        x = std::max(x, piece->column(matrix.indices.data(), piece->rows - 1, piece->length - 1));
      has_x &= piece->has_short_indices;
    }
    x *= vectors.x_step;
  }
};

// Takes as many of a slice's rows at once as have their sums in eight registers.
template <class Strip, class T, class Index>
__attribute__((noinline)) void multiply_slices(const Strip strip, const Block<T>& block, const Piece piece,
                                               const uint16_t* numbers, const Index* indices, const T* values,
                                               NextWindow& next_window) {
  constexpr int kRows = kSliceRows / Strip::kRegisters;
  const int64_t x_step = block.vectors.x_step, out_step = block.vectors.out_step;
  const int64_t size = kSliceRows * piece.length, entries = piece.rows * piece.length;
  const int64_t value_step = piece.shares_values ? 0 : kSliceRows;
  const int64_t ahead = round_up(kEntriesAhead<Strip>, kSliceRows);
  const bool is_plain = block.is_plain();
  const T* const x = block.x + piece.first_column * x_step;
  T* const out = block.out;
  const auto halves = strip.halves_of(x);
  T copies[kSliceRows];
  if (piece.shares_values && size) std::fill_n(copies, kSliceRows, *values);
  const Index* const stop =
      indices + (block.prefetches_in_slices ? std::max<int64_t>(0, entries - ahead) : 0);
  for (int64_t at = 0; block.prefetches_in_slices && at < std::min(ahead, entries); ++at)
    strip.prefetch(x + indices[at] * x_step);
  const NextWindow next = next_window;
  next_window.x += piece.rows * x_step, next_window.out += piece.rows * out_step;
  const T* const all_of_x = block.x;
  const bool is_large = block.is_large;
  for (int first = 0; first < piece.rows; first += kRows) {
    if (is_large) {
      constexpr int kEach = std::clamp(kRows * Strip::kBytes / kPrefetchBytes, 1, kRows);  // Cache lines.
      PK_UNROLL
      for (int i = 0; i < kEach; ++i) prefetch_at(out, next.out + (first + i * kRows / kEach) * out_step);
      if (next.has_x) {
        PK_UNROLL
        for (int i = 0; i < kEach; ++i) prefetch_at(all_of_x, next.x + (first + i * kRows / kEach) * x_step);
      }
      for (int64_t at = first * piece.length, end = at + kRows * piece.length; at < end;
           at += kPrefetchBytes / sizeof(T))
        prefetch_at(indices, at + kMatrixLead), prefetch_at(values, value_step ? at + kMatrixLead : 0);
    }
    typename Strip::Sums sums[kRows];
    PK_UNROLL
    for (int i = 0; i < kRows; ++i) strip.clear(sums[i]);
    const int64_t start = first / kSliceRows * size + first % kSliceRows;
    const T* value = piece.shares_values ? copies : values + start;
    for (int64_t at = start; at != start + size; at += kSliceRows, value += value_step) {
      const Index* const index = indices + at;
      if (index < stop) {
        PK_UNROLL
        for (int i = 0; i < kRows; ++i) strip.prefetch(x + index[ahead + i] * x_step);
      }
      PK_UNROLL
      for (int i = 0; i < kRows; ++i) strip.add(sums[i], value[i], halves, index[i] * x_step);
    }
    T spare[kRows][Strip::kMost];
    if (is_plain) {
      PK_UNROLL
      for (int i = 0; i < kRows; ++i) strip.store(sums[i], out + numbers[first + i] * out_step);
      continue;
    }
    PK_UNROLL
    for (int i = 0; i < kRows; ++i) strip.store(sums[i], spare[i]);
#pragma GCC unroll 1
    for (int i = 0; i < kRows; ++i)
      strip.finish(block.epilogue, spare[i], strip.width, out + numbers[first + i] * out_step,
                   block.vectors.out_next, size == 0);
  }
}

template <class T>
void multiply_slices(const Block<T>& block, const Structured& matrix, const Piece& piece, const T* values,
                     NextWindow& next) {
  if constexpr (std::is_floating_point_v<T>) {
    with_strip<T, 2 * kLanes<T>>(block.vectors.count, [&](auto strip) {
      const uint16_t* const numbers = matrix.row_numbers.data() + piece.numbers_at;
      const char* const indices = matrix.indices.data() + piece.indices_at;
      piece.has_short_indices ? multiply_slices(strip, block, piece, numbers,
                                                reinterpret_cast<const uint16_t*>(indices), values, next)
                              : multiply_slices(strip, block, piece, numbers,
                                                reinterpret_cast<const uint32_t*>(indices), values, next);
    });
  }
}

}  // namespace

template <class T>
void multiply_block(const HostCsr& matrix, int64_t first, int64_t end, const SparseOperands<T>& operands,
                    const Vectors& vectors, const RowEpilogue<T>& epilogue) {
  Block<T> block(matrix, matrix.is_scattered(), operands, vectors, epilogue);
  block.out += first * vectors.out_step;
  matrix.with_indices([&](const auto* starts, const auto* signed_indices) {
    using Index =
        std::conditional_t<sizeof(*starts) == 4, uint32_t, int64_t>;  // To share the pieces' kernels.
    const auto* const indices = reinterpret_cast<const Index*>(signed_indices);
    multiply_rows(block, Rows<T, Index>{end - first, reinterpret_cast<const Index*>(starts) + first, indices,
                                        indices + matrix.entries(), operands.values});
  });
}

template <class T>
void multiply_block(const Structured& matrix, const Piece* piece, const Piece* end,
                    const SparseOperands<T>& operands, const Vectors& vectors, const RowEpilogue<T>& epilogue,
                    T* parts) {
  const Block<T> whole(matrix, matrix.is_scattered, operands, vectors, epilogue);
  const auto is_sorted = [](const Piece& each) {
    return each.kind != PieceKind::Band && each.part == Piece::kWholeRows;
  };
  for (const Piece* next; piece != end; piece = next) {
    Block<T> block = whole;
    block.out += piece->first_row * vectors.out_step;
    next = piece + 1;
    if (piece->kind == PieceKind::Band) {
      const auto* const offsets =
          reinterpret_cast<const uint32_t*>(matrix.indices.data() + piece->indices_at);
      block.x += piece->first_column * vectors.x_step;
      multiply_rows(block, Rows<T, uint32_t>{piece->rows, nullptr, offsets, offsets + piece->length,
                                             operands.values + piece->values_at, nullptr, piece});
      continue;
    }
    int64_t entries = piece->rows * piece->length;
    if (is_sorted(*piece)) {
      for (; next != end && is_sorted(*next) && next->first_row == piece->first_row && entries < kMostAtOnce;
           ++next)
        entries += next->rows * next->length;
    } else {
      block.out = parts + piece->part * vectors.count, block.vectors.out_next = 1,
      block.epilogue = RowEpilogue<T>();
    }
    if (block.takes_slices) {
      NextWindow next_window(matrix, piece, next, vectors);
      for (const Piece* each = piece; each != next; ++each)
        if (each->kind == PieceKind::Slices)
          multiply_slices(block, matrix, *each, operands.values + each->values_at, next_window);
    }
    const Unsorted<T> rows = unsorted<T>(matrix, piece, next, entries, !block.takes_slices);
    block.out += rows.first_row * vectors.out_step;
    multiply_rows(block, Rows<T, uint32_t>{rows.rows, rows.starts, rows.indices,
                                           rows.indices + rows.starts[rows.rows], rows.values, rows.numbers});
  }
}

#define PK_INSTANTIATE(T)                                                                                  \
  template void multiply_block(const HostCsr&, int64_t, int64_t, const SparseOperands<T>&, const Vectors&, \
                               const RowEpilogue<T>&);                                                     \
  template void multiply_block(const Structured&, const Piece*, const Piece*, const SparseOperands<T>&,    \
                               const Vectors&, const RowEpilogue<T>&, T*);
PK_EACH_INEXACT_TYPE(PK_INSTANTIATE)
PK_INSTANTIATE(uint32_t)
PK_INSTANTIATE(uint64_t)

}  // namespace pk::cpu::PK_ISA
