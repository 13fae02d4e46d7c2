// The sums of one piece of a pattern, whose values are given in the order of compressed rows.
//
// The lanes of a vector are different rows, as in spmv_pieces.h, so each value is loaded by itself. Loads
// bound the speed in the cache. Out of it memory does, and the values are nearly all that is read.
#pragma once

#include "cpu/kernels/spmv_pieces.h"

namespace pk::cpu::PK_ISA {

constexpr int kBandLeadBytes = 2048;  // About what memory delivers in the time of one miss.

// Values are read out of order, which the processor cannot foresee. So as each is read, one that lies further
// on is fetched: for sorted rows, by a window of rows. That may be past their end, which does no harm.
template <class T>
struct ValuesAhead {
  uintptr_t address;

  PK_INLINE void fetch(int64_t count) {
    const int64_t bytes = count * sizeof(T);
    for (int64_t at = 0; at < bytes; at += kPrefetchBytes)
      __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, 2);
    address += bytes;
  }
};

// As sum_sorted_rows. A row's values start at values[starts[row]].
template <class T, class Index, class Put>
PK_INLINE void sum_sorted_pattern(const Piece& piece, const Index* indices, const uint32_t* starts,
                                  const T* values, ValuesAhead<T> ahead, const T* x, const Put& put) {
  const int rows = piece.rows, length = piece.length;
  if (piece.kind == PieceKind::Rows) {
    for (int row = 0; row < rows; ++row) {
      const T* own = values + starts[row];
      ahead.fetch(length);
      put(row, sum_along_row<T, Index, false>(own, x, indices, length));
    }
    return;
  }
  constexpr int kEach = Gathered<T>::kCount;
  for (int first = 0; first < rows; first += kSliceRows) {
    const T* own[kSliceRows];
    PK_UNROLL
    for (int row = 0; row < kSliceRows; ++row) own[row] = values + starts[first + row];
    SliceSums<T, Index, false> sums;
#pragma GCC unroll 1
    for (int64_t entry = 0; entry < length; ++entry, indices += kSliceRows) {
      ahead.fetch(kSliceRows);
      PK_UNROLL
      for (int i = 0; i < kSliceRows; i += kEach)
        sums.parts[i / kEach].add_terms_of([&](int lane) { return own[i + lane][entry]; }, x, indices + i);
    }
    PK_UNROLL
    for (int row = 0; row < kSliceRows; ++row) put(first + row, sums[row]);
  }
}

template <class T, int... Lane>
PK_INLINE Vec<T> load_strided(const T* from, int64_t step, std::integer_sequence<int, Lane...>) {
  return Vec<T>{from[Lane * step]...};
}

// As sum_band. The rows' values lie one row after another.
template <class T>
void sum_band_pattern(const Piece piece, const uint32_t* offsets, const T* values, const T* x, T* to) {
  const int64_t length = piece.length;
  if constexpr (std::is_floating_point_v<T>) {
    constexpr int kCount = std::max(1, kSliceRows / kLanes<T>), kRows = kCount * kLanes<T>;
    // The last step may go over some rows again, which gives them the same sums.
    for (int next = 0; next < piece.rows && piece.rows >= kRows; next += kRows) {
      const int first = std::min(next, piece.rows - kRows);
      Vec<T> sums[kCount] = {};
      ValuesAhead<T> ahead{reinterpret_cast<uintptr_t>(values + (first + kRows) * length) + kBandLeadBytes};
      for (int64_t entry = 0; entry < length; ++entry) {
        ahead.fetch(kRows);
        const T *const line = x + offsets[entry] + first, *const own = values + first * length + entry;
        PK_UNROLL
        for (int i = 0; i < kCount; ++i)
          sums[i] = multiply_add(load_strided(own + i * kLanes<T> * length, length,
                                              std::make_integer_sequence<int, kLanes<T>>{}),
                                 load(line + i * kLanes<T>), sums[i]);
      }
      PK_UNROLL
      for (int i = 0; i < kCount; ++i) store(to + first + i * kLanes<T>, sums[i]);
    }
    if (piece.rows >= kRows) return;
  }
  for (int row = 0; row < piece.rows; ++row) {
    const uint32_t* indices = offsets;
    to[row] = sum_along_row<T, uint32_t, false>(values, x + row, indices, piece.length);
  }
}

}  // namespace pk::cpu::PK_ISA
