// One thread's part of a row that a kernel passes over several times. The kernel is written once, on
// functions from a slot to a value. A HeldRow reads memory once, in chunks, and its functions look in
// registers. A StreamedRow takes any length and strides, and its functions read again at each pass, mostly
// from cache. Either way a thread writes only what it alone reads, so a row may be overwritten in place.
#pragma once

#include "cuda/arguments/rows.h"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/warp.cuh"

namespace pk::cuda {

// The threads that share a row. One past the last row has no elements, but still takes part in folds.
class RowGroup {
 public:
  PK_DEVICE static int64_t number(const RowLayout& layout) { return thread_in_grid() >> layout.log_lanes; }

  PK_DEVICE RowGroup(const RowLayout& layout, int64_t row)
      : layout_(layout), row_(row), lanes_(1 << layout.log_lanes), lane_(threadIdx.x & (lanes_ - 1)) {}

  PK_DEVICE bool exists() const { return row_ < layout_.rows; }
  PK_DEVICE bool is_leader() const { return lane_ == 0 && exists(); }
  PK_DEVICE char* start_of(const Lines& lines) const { return address_of(row_, layout_.shape, lines.starts); }

  // Every thread of the group gets the result. The whole block must call it.
  template <class T, class Fold>
  PK_DEVICE T fold(T value, const Fold& fold) const {
    __shared__ T of_warp[kMostRowLanes / kWarp];
    value = fold_up_to<kWarp>(value, lanes_, fold);
    if (lanes_ <= kWarp) return value;
    const int warps = lanes_ / kWarp;
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    value = of_warp[(warp_id() & -warps) + (lane_id() & (warps - 1))];
    __syncthreads();  // The next fold may use the same array.
    return fold_up_to<kMostRowLanes / kWarp>(value, warps, fold);
  }

  template <class T>
  PK_DEVICE T sum(T value) const {
    return fold(value, [](T a, T b) { return plus(a, b); });
  }

 protected:
  const RowLayout& layout_;
  int64_t row_;
  int lanes_, lane_;

 private:
  template <int Most, class T, class Fold>
  PK_DEVICE static T fold_up_to(T value, int lanes, const Fold& fold) {
#pragma unroll
    for (int distance = 1; distance < Most; distance *= 2) {
      if (distance >= lanes) break;
      value = fold(value, from_lane(value, lane_id() ^ distance));
    }
    return value;
  }
};

template <class Stored>
class HeldRow : public RowGroup {
 public:
  using Element = Stored;
  using T = Wide<Stored>;
  using RowGroup::RowGroup;

  PK_DEVICE int column(int slot) const { return (slot / kSize * lanes_ + lane_) * kSize + slot % kSize; }

  template <class Visit>
  PK_DEVICE void for_each(const Visit& visit) const {
    for_each_chunk([&](int first) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) visit(first + i);
    });
  }

  PK_DEVICE auto read(const Lines& lines) const {
    const Stored* const start = reinterpret_cast<const Stored*>(start_of(lines));
    Vector<uint4, kSlots / kSize> chunks = {};
    for_each_chunk([&](int first) { chunks[first / kSize] = load<uint4>(start + column(first)); });
    return [chunks](int slot) { return element(chunks[slot / kSize], slot); };
  }

  // The same function, computed once.
  template <class Value>
  PK_DEVICE auto keep(const Value& value) const {
    Vector<T, kSlots> values = {};
    for_each([&](int slot) { values[slot] = value(slot); });
    return [values](int slot) { return values[slot]; };
  }

  // Writes value(slot, an element of each vector...). All rows share the vectors, and they are loaded only a
  // chunk at a time, which spares registers.
  template <class Value, class... Vectors>
  PK_DEVICE void write(const Lines& lines, const Value& value, const Vectors&... vectors) const {
    Stored* const start = reinterpret_cast<Stored*>(start_of(lines));
    for_each_chunk([&](int first) {
      store(start + column(first),
            chunk_of(first, value, load<uint4>(vectors.starts.data + column(first) * sizeof(Stored))...));
    });
  }

  // A sum for each slot, over many rows. `save` leaves them in `row`.
  class ColumnSums {
   public:
    PK_DEVICE ColumnSums(const HeldRow&, T* row) : row_(row) {}
    PK_DEVICE void add(int slot, T term) { sums_[slot] += term; }
    PK_DEVICE void save(const HeldRow& any) const {
      any.for_each([&](int slot) {
        if (slot % kChunkSize<T>) return;
        Chunk<T> chunk;
        memcpy(&chunk, &sums_[slot], sizeof chunk);
        store(row_ + any.column(slot), chunk);
      });
    }

   private:
    T* row_;
    Vector<T, kHeldBytes / sizeof(T)> sums_ = {};
  };

 private:
  static constexpr int kSize = kChunkSize<Stored>, kSlots = kHeldBytes / sizeof(T);

  PK_DEVICE static T element(uint4 words, int slot) {
    Chunk<std::conditional_t<std::is_same_v<Stored, BFloat>, uint32_t, Stored>> chunk;
    memcpy(&chunk, &words, sizeof chunk);
    if constexpr (std::is_same_v<Stored, BFloat>) {  // One instruction, where unpacking first takes two.
      const uint32_t pair = chunk[slot % kSize / 2];
      return __uint_as_float(slot % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      return convert<T>(chunk[slot % kSize]);
    }
  }

  template <class Value, class... Words>
  PK_DEVICE static auto chunk_of(int first, const Value& value, Words... words) {
    const auto at = [&](int i) { return value(first + i, element(words, i)...); };
    Chunk<std::conditional_t<kIsNarrow<Stored>, uint32_t, T>> chunk;
#pragma unroll
    for (int i = 0; i < kSize; i += 1 + kIsNarrow<Stored>) {
      if constexpr (kIsNarrow<Stored>) {
        chunk[i / 2] = pack<Stored>(at(i), at(i + 1));
      } else {
        chunk[i] = at(i);
      }
    }
    return chunk;
  }

  template <class Visit>
  PK_DEVICE void for_each_chunk(const Visit& visit) const {
#pragma unroll
    for (int first = 0; first < kSlots; first += kSize)
      if (column(first) < length_) visit(first);
  }

  int length_ = exists() ? layout_.length : 0;
};

template <class Stored>
class StreamedRow : public RowGroup {
 public:
  using Element = Stored;
  using T = Wide<Stored>;
  using RowGroup::RowGroup;

  PK_DEVICE int64_t column(int64_t slot) const { return slot; }

  template <class Visit>
  PK_DEVICE void for_each(const Visit& visit) const {
#pragma unroll kBatch
    for (int64_t slot = lane_; slot < length_; slot += lanes_) visit(slot);
  }

  PK_DEVICE auto read(const Lines& lines) const {
    return [start = start_of(lines), step = lines.step](int64_t slot) {
      return convert<T>(load<Stored>(start + slot * step));
    };
  }

  template <class Value>
  PK_DEVICE auto keep(const Value& value) const {
    return value;
  }

  template <class Value, class... Vectors>
  PK_DEVICE void write(const Lines& lines, const Value& value, const Vectors&... vectors) const {
    char* const start = start_of(lines);
#pragma unroll 1
    for (int64_t first = lane_; first < length_; first += kBatch * lanes_) {
      T values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t slot = first + i * lanes_ < length_ ? first + i * lanes_ : first;
        values[i] = value(slot, convert<T>(load<Stored>(vectors.starts.data + slot * vectors.step))...);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (first + i * lanes_ < length_)
          store(start + (first + i * lanes_) * lines.step, convert<Stored>(values[i]));
    }
  }

  class ColumnSums {
   public:
    PK_DEVICE ColumnSums(const StreamedRow& any, T* row) : row_(row) {
      any.for_each([&](int64_t slot) { row[slot] = 0; });
    }
    PK_DEVICE void add(int64_t slot, T term) { row_[slot] += term; }
    PK_DEVICE void save(const StreamedRow&) const {}

   private:
    T* row_;
  };

 private:
  static constexpr int kBatch = sizeof(T) == 8 ? 2 : 4;  // Loads that each thread has in flight.

  int64_t length_ = exists() ? layout_.length : 0;
};

template <class Row, class Term>
PK_DEVICE auto sum_along(const Row& row, const Term& term) {
  decltype(term(0)) total{};
  row.for_each([&](auto slot) { total = plus(total, term(slot)); });
  return row.sum(total);
}

// A kernel that calls function<Row>(arguments) with the kind of row that its layout has. It is given
// registers for so many of the largest blocks at once.
#define PK_ROW_KERNEL(name, function, Stored, Arguments, blocks)         \
  PK_BOUNDED_KERNEL(name, (kMostRowLanes, blocks), Arguments) {          \
    if (is_halted(arguments.halt)) return;                               \
    arguments.layout.is_held ? function<HeldRow<Stored>>(arguments)      \
                             : function<StreamedRow<Stored>>(arguments); \
  }

}  // namespace pk::cuda
