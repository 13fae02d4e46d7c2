// Puts some pieces of one window back into compressed rows, in the thread's scratch memory.
#pragma once

#include "core/sparse/structured.h"
#include "cpu/kernels/vector.h"
#include "cpu/scratch.h"

namespace pk::cpu::PK_ISA {

template <class T>
struct Unsorted {
  int64_t first_row, rows;  // In the window.
  const uint16_t* numbers;  // From first_row. Null if the rows follow one another.
  const uint32_t *starts, *indices;
  const T* values;
};

template <class Item, int Count>
struct WordsOf {
  typedef Item Type __attribute__((vector_size(Count * sizeof(Item))));
};
template <class Item, int Count = 4>
using Words = typename WordsOf<Item, Count>::Type;

// As `shuffle`, for a vector of any size.
template <int... Index, class V>
PK_INLINE V picked(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, V{Index...});
#endif
}

// One entry of four of a slice's rows: the first four, or else the others.
template <class To, bool IsFirst, class From>
PK_INLINE Words<To> four_of_slice(const From* from) {
  if constexpr (sizeof(From) == 2) {
    Words<From, 8> all, zeros{};
    std::memcpy(&all, from, sizeof all);
    constexpr int kAt = IsFirst ? 0 : 4;
    return (Words<To>)picked<kAt, kAt + 8, kAt + 1, kAt + 9, kAt + 2, kAt + 10, kAt + 3, kAt + 11>(all,
                                                                                                   zeros);
  } else {
    Words<To> four;
    std::memcpy(&four, from + (IsFirst ? 0 : 4), sizeof four);
    return four;
  }
}

// Copies four entries of each of those rows to to[starts[row]], and adds `offset` to them.
template <bool IsFirst, class To, class From>
PK_INLINE void transpose_four(const From* from, To offset, const uint32_t* starts, To* to) {
  const auto entry = [&](int i) { return four_of_slice<To, IsFirst>(from + i * kSliceRows) + offset; };
  const Words<To> a = entry(0), b = entry(1), c = entry(2), d = entry(3);
  const Words<To> ab = picked<0, 4, 1, 5>(a, b), later_ab = picked<2, 6, 3, 7>(a, b);
  const Words<To> cd = picked<0, 4, 1, 5>(c, d), later_cd = picked<2, 6, 3, 7>(c, d);
  const auto put = [&](int row, Words<To> four) {
    std::memcpy(to + starts[row + (IsFirst ? 0 : 4)], &four, sizeof four);
  };
  put(0, picked<0, 1, 4, 5>(ab, cd)), put(1, picked<2, 3, 6, 7>(ab, cd));
  put(2, picked<0, 1, 4, 5>(later_ab, later_cd)), put(3, picked<2, 3, 6, 7>(later_ab, later_cd));
}

// The same for all of a slice, whose length is at least four. The last step may go over some entries again.
template <class To, class From>
PK_INLINE void unslice(const From* from, int64_t length, To offset, const uint32_t* starts, To* to) {
  for (int64_t next = 0; next < length; next += 4) {
    const int64_t entry = std::min(next, length - 4);
    transpose_four<true>(from + entry * kSliceRows, offset, starts, to + entry);
    transpose_four<false>(from + entry * kSliceRows, offset, starts, to + entry);
  }
}

// start_of(row) is where the piece's row goes.
template <class T, class Index, class StartOf>
PK_INLINE void copy_rows(const Piece piece, const Index* indices, const T* values, const StartOf& start_of,
                         uint32_t* to_indices, T* to_values) {
  const int64_t length = piece.length;
  const auto column = static_cast<uint32_t>(piece.first_column);
  if constexpr (sizeof(T) <= 8) {
    using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    if (piece.kind == PieceKind::Slices && length >= 4) {
      for (int first = 0; first < piece.rows; first += kSliceRows) {
        uint32_t own[kSliceRows];
        PK_UNROLL
        for (int row = 0; row < kSliceRows; ++row) own[row] = start_of(first + row);
        unslice(indices + first * length, length, column, own, to_indices);
        if (!piece.shares_values)
          unslice(reinterpret_cast<const Word*>(values + first * length), length, Word{}, own,
                  reinterpret_cast<Word*>(to_values));
        for (int row = 0; row < kSliceRows && piece.shares_values; ++row)
          std::fill_n(to_values + own[row], length, T{*values});
      }
      return;
    }
  }
  const int64_t step = piece.place(0, 1), value_step = piece.shares_values ? 0 : step;
  for (int row = 0; row < piece.rows && length > 0; ++row) {
    const Index* index = indices + piece.place(row, 0);
    const T* value = values + (piece.shares_values ? 0 : piece.place(row, 0));
    for (int64_t at = start_of(row), end = at + length; at < end; ++at, index += step, value += value_step)
      to_indices[at] = column + *index, to_values[at] = *value;
  }
}

// The pieces are not bands, and have `entries` in all. Without their slices few rows are left, which then
// keep the order that they have. The result lasts until the thread next uses its scratch memory.
template <class T>
Unsorted<T> unsorted(const Structured& matrix, const Piece* first, const Piece* end, int64_t entries,
                     bool with_slices) {
  const auto numbers_of = [&](const Piece* piece) { return matrix.row_numbers.data() + piece->numbers_at; };
  uint16_t* numbers;
  uint32_t *by_number, *starts, *indices;
  T* values;
  const auto lay_out = [&](BumpAllocator memory) {
    numbers = memory.take<uint16_t>(kWindowRows), by_number = memory.take<uint32_t>(kWindowRows + 1);
    starts = memory.take<uint32_t>(kWindowRows + 1);
    indices = memory.take<uint32_t>(entries), values = memory.take<T>(entries);
    return memory.used();
  };
  lay_out(BumpAllocator(thread_scratch(lay_out(BumpAllocator()))));

  int64_t rows = 0, first_row = 0;
  uint32_t start = 0;
  if (with_slices) {
    int64_t least = kWindowRows, most = 0, count = 0;
    for (const Piece* piece = first; piece != end; ++piece) {
      count += piece->rows;
      least = std::min<int64_t>(least, numbers_of(piece)[0]);
      most = std::max<int64_t>(most, numbers_of(piece)[piece->rows - 1]);
    }
    // by_number first has one more than each row's length, or 0 for a row of another piece, and then its
    // start.
    std::fill(by_number + least, by_number + most + 1, 0);
    for (const Piece* piece = first; piece != end; ++piece) {
      const uint32_t mark = piece->length + 1;
      std::for_each(numbers_of(piece), numbers_of(piece) + piece->rows,
                    [=](uint16_t number) { by_number[number] = mark; });
    }
    if (count == most - least + 1) {
      first_row = least, rows = count, numbers = nullptr, starts = by_number + least;
      PK_UNROLL
      for (int64_t row = 0; row < count; ++row) start += std::exchange(starts[row], start) - 1;
    } else {
      for (int64_t number = least; number <= most; ++number) {
        const uint32_t mark = by_number[number];
        numbers[rows] = number, starts[rows] = by_number[number] = start;
        rows += mark > 0, start += mark - (mark > 0);
      }
    }
  }
  for (const Piece* piece = first; piece != end; ++piece) {
    if (!with_slices && piece->kind == PieceKind::Slices) continue;
    const uint16_t* const own_numbers = numbers_of(piece);
    for (int row = 0; !with_slices && row < piece->rows; ++row, ++rows, start += piece->length)
      numbers[rows] = own_numbers[row], starts[rows] = by_number[own_numbers[row]] = start;
    const char* const stored = matrix.indices.data() + piece->indices_at;
    const auto copy = [&](const auto* own) {
      copy_rows(
          *piece, own, reinterpret_cast<const T*>(matrix.values.data()) + piece->values_at,
          [=](int row) { return by_number[own_numbers[row]]; }, indices, values);
    };
    piece->has_short_indices ? copy(reinterpret_cast<const uint16_t*>(stored))
                             : copy(reinterpret_cast<const uint32_t*>(stored));
  }
  starts[rows] = start;
  return {first_row, rows, numbers, starts, indices, values};
}

}  // namespace pk::cpu::PK_ISA
