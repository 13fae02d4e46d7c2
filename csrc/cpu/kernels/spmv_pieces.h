// The sums of one piece of a structured matrix, for a contiguous x.
//
// A band is vector loads of x at fixed offsets, so memory bounds it. The other pieces gather x one element at
// a time, since the gather instructions are no quicker on AMD, and far slower on many Intel processors. Loads
// bound those.
#pragma once

#include "core/sparse/structured.h"
#include "cpu/kernels/arithmetic.h"

namespace pk::cpu::PK_ISA {

// Sixteen bytes of real numbers, or else one number.
template <class T, bool = std::is_floating_point_v<T>>
struct Gathered {
  static constexpr int kCount = 1;
  T lanes{};

  template <bool Shared, class Index>
  PK_INLINE void add_terms(const T* values, const T* x, const Index* indices) {
    lanes = plus(lanes, times(*values, x[*indices]));
  }
  template <class ValueOf, class Index>
  PK_INLINE void add_terms_of(const ValueOf& value_of, const T* x, const Index* indices) {
    lanes = plus(lanes, times(value_of(0), x[*indices]));
  }
  T operator[](int) const { return lanes; }
};

template <class T>
struct Gathered<T, true> {
  static constexpr int kCount = 16 / sizeof(T);
  typedef T Lanes __attribute__((vector_size(16), aligned(alignof(T))));
  Lanes lanes{};

  template <bool Shared, class Index>
  PK_INLINE void add_terms(const T* values, const T* x, const Index* indices) {
    const Lanes factors = Shared ? *values - Lanes{} : *reinterpret_cast<const Lanes*>(values);
    lanes += factors * gather([&](int lane) { return x[indices[lane]]; });
  }
  template <class ValueOf, class Index>
  PK_INLINE void add_terms_of(const ValueOf& value_of, const T* x, const Index* indices) {
    lanes += gather(value_of) * gather([&](int lane) { return x[indices[lane]]; });
  }
  T operator[](int lane) const { return lanes[lane]; }

  template <class Item>
  PK_INLINE static Lanes gather(const Item& item) {
    if constexpr (kCount == 4) {
      return Lanes{item(0), item(1), item(2), item(3)};
    } else {
      return Lanes{item(0), item(1)};
    }
  }
};

// kSliceRows running sums.
template <class T, class Index, bool Shared>
struct SliceSums {
  static constexpr int kEach = Gathered<T>::kCount;
  Gathered<T> parts[kSliceRows / kEach];

  // Takes the next kSliceRows entries, `steps` times.
  PK_INLINE void add(const T*& values, const T* x, const Index*& indices, int steps) {
    for (; steps > 0; --steps, indices += kSliceRows, values += Shared ? 0 : kSliceRows) {
      PK_UNROLL
      for (int i = 0; i < kSliceRows; i += kEach)
        parts[i / kEach].template add_terms<Shared>(values + (Shared ? 0 : i), x, indices + i);
    }
  }
  T operator[](int row) const { return parts[row / kEach][row % kEach]; }

  T total() const {
    const auto pair = [&](int row) { return plus((*this)[row], (*this)[row + 4]); };
    return plus(plus(pair(0), pair(2)), plus(pair(1), pair(3)));
  }
};

// Steps `values` and `indices` past the row.
template <class T, class Index, bool Shared>
PK_INLINE T sum_along_row(const T*& values, const T* x, const Index*& indices, int length) {
  T sum{};
  if (length >= kSliceRows) {
    SliceSums<T, Index, Shared> sums;
    sums.add(values, x, indices, length / kSliceRows);
    sum = sums.total();
  }
#pragma GCC unroll 1
  for (int left = length % kSliceRows; left > 0; --left, values += !Shared)
    sum = plus(sum, times(*values, x[*indices++]));
  return sum;
}

// put(row, sum) takes each of the piece's rows.
template <class T, class Index, bool Shared, class Put>
PK_INLINE void sum_sorted_rows(const Piece& piece, const Index* indices, const T* values, const T* x,
                               const Put& put) {
  const int rows = piece.rows, length = piece.length;
  if (piece.kind == PieceKind::Slices) {
    for (int first = 0; first < rows; first += kSliceRows) {
      SliceSums<T, Index, Shared> sums;
      sums.add(values, x, indices, length);
      PK_UNROLL
      for (int row = 0; row < kSliceRows; ++row) put(first + row, sums[row]);
    }
    return;
  }
  for (int row = 0; row < rows; ++row) put(row, sum_along_row<T, Index, Shared>(values, x, indices, length));
}

// Rows [first, first + Count * kLanes) of a band.
template <class T, bool Shared, int Count>
PK_INLINE void sum_band_vectors(const Piece& piece, const uint32_t* offsets, const T* values, const T* x,
                                int first, T* to) {
  Vec<T> sums[Count] = {};
  for (int entry = 0; entry < piece.length; ++entry) {
    const T *const line = x + offsets[entry] + first, *const own = values + entry * piece.rows + first;
    PK_UNROLL
    for (int i = 0; i < Count; ++i)
      sums[i] = multiply_add(Shared ? splat(values[entry]) : load(own + i * kLanes<T>),
                             load(line + i * kLanes<T>), sums[i]);
  }
  PK_UNROLL
  for (int i = 0; i < Count; ++i) store(to + first + i * kLanes<T>, sums[i]);
}

template <class T, bool Shared>
void sum_band(const Piece piece, const uint32_t* offsets, const T* values, const T* x, T* to) {
  if constexpr (std::is_floating_point_v<T>) {
    // The last step may go over some rows again, which gives them the same sums.
    const auto in_steps_of = [&](auto count, int first) {
      constexpr int kRows = count * kLanes<T>;
      for (; first < piece.rows; first += kRows)
        sum_band_vectors<T, Shared, count>(piece, offsets, values, x, std::min(first, piece.rows - kRows),
                                           to);
    };
    if (piece.rows >= 4 * kLanes<T>) return in_steps_of(std::integral_constant<int, 4>{}, 0);
    if (piece.rows >= kLanes<T>) return in_steps_of(std::integral_constant<int, 1>{}, 0);
  }
  std::fill_n(to, piece.rows, T{});
  for (int entry = 0; entry < piece.length; ++entry) {
    const T *const line = x + offsets[entry], *const own = values + entry * piece.rows;
    const T shared = values[entry];
#pragma GCC ivdep
    for (int row = 0; row < piece.rows; ++row)
      to[row] = plus(to[row], times(Shared ? shared : own[row], line[row]));
  }
}

}  // namespace pk::cpu::PK_ISA
