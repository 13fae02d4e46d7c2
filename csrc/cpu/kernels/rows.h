// For kernels that pass over one row several times. Only the first pass reads memory; the rest find the row
// in cache. They see contiguous rows of float or double: any other is copied to or from a spare row.
#pragma once

#include "cpu/kernels/walk.h"
#include "cpu/thread_pool.h"

// All that such a function calls is inlined, so that its sums stay in registers.
#define PK_ROW_KERNEL __attribute__((flatten, noinline))

namespace pk::cpu::PK_ISA {

constexpr int kLineBytes = 64;
constexpr int kChains = 4;  // Independent sums, to cover the adder's latency.

// A streaming store goes past the cache, which spares reading the line first. It needs 16-byte alignment.
constexpr int kStreamAlignment = 16;
constexpr int64_t kLeastStreamedBytes = 16 << 20;  // With its input, such a result fills a last-level cache.
constexpr int64_t kShortestRaggedStream = 4096;    // In bytes. The ragged ends of a row are stored slowly.

#if defined(PK_AVX2) || defined(PK_AVX512)
constexpr bool kCanStream = true;
template <class T>
PK_INLINE void stream(T* to, Vec<T> vector) {
  __m128 parts[kVectorBytes / 16];
#if defined(PK_AVX2)
  parts[0] = _mm256_castps256_ps128((__m256)vector), parts[1] = _mm256_extractf128_ps((__m256)vector, 1);
#else
  std::memcpy(parts, &vector, sizeof parts);
#endif
  PK_UNROLL
  for (int i = 0; i < kVectorBytes / 16; ++i) _mm_stream_ps(reinterpret_cast<float*>(to) + 4 * i, parts[i]);
}
PK_INLINE void end_streaming() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;
template <class T>
PK_INLINE void stream(T* to, Vec<T> vector) {
  store(to, vector);
}
PK_INLINE void end_streaming() {}
#endif

// One vector's place in a row. Calling it loads from there.
template <class T, bool IsWhole>
struct At {
  int64_t column;
  int chain;  // Which of the neighbouring vectors of one step it is.
  LaneMask lanes;

  Vec<T> operator()(const T* row) const {
    return IsWhole ? load(row + column) : load_lanes(row + column, lanes);
  }

  // Lanes past the end of the row become `rest`.
  Vec<T> within(Vec<T> vector, T rest = 0) const {
    if constexpr (IsWhole) return vector;
    IntVec<T> bits{};
    for (int lane = 0; lane < kLanes<T>; ++lane) bits[lane] = 1 << lane;
    return (bits & static_cast<int32_t>(lanes)) != 0 ? vector : splat(rest);
  }

  void put(T* row, Vec<T> vector) const {
    IsWhole ? store(row + column, vector) : store_lanes(row + column, lanes, vector);
  }

  void prefetch(const T* row) const {
    if (chain * kVectorBytes % kLineBytes == 0) __builtin_prefetch(row + column, 0, 2);
  }
};

template <class T, int Chains = kChains, class Visit>
PK_INLINE void for_each_vector(int64_t first, int64_t end, const Visit& visit) {
  constexpr int kStep = kLanes<T>;
#pragma GCC unroll 1
  for (; first + Chains * kStep <= end; first += Chains * kStep) {
    PK_UNROLL
    for (int chain = 0; chain < Chains; ++chain) visit(At<T, true>{first + chain * kStep, chain, 0});
  }
#pragma GCC unroll 1
  for (; first + kStep <= end; first += kStep) visit(At<T, true>{first, 0, 0});
  if (first < end) visit(At<T, false>{first, 0, first_lanes(end - first)});
}

// `add(at, sums)` adds one vector's terms to each of Count sums. Blocks of terms are added in float64.
template <class T, int Count, int Chains = (Count > 2 ? 2 : kChains), class Add>
PK_INLINE std::array<T, Count> sums_along(int64_t length, const Add& add) {
  constexpr int64_t kBlock = 2048;
  std::array<double, Count> totals;
  std::array<T, Count> results;
  int64_t first = 0;
  do {
    Vec<T> sums[Chains][Count] = {};
    for_each_vector<T, Chains>(first, std::min(length, first + kBlock),
                               [&](auto at) { add(at, sums[at.chain]); });
    PK_UNROLL
    for (int i = 0; i < Count; ++i) {
      Vec<T> sum = sums[0][i] + sums[1][i];
      if constexpr (Chains == 4) sum += sums[2][i] + sums[3][i];
      results[i] = sum_lanes<T>(sum);
      totals[i] = first ? totals[i] + results[i] : results[i];
    }
  } while ((first += kBlock) < length);
  for (int i = 0; length > kBlock && i < Count; ++i) results[i] = static_cast<T>(totals[i]);
  return results;
}

template <class T, int Chains = kChains, class Term>
PK_INLINE T sum_along(int64_t length, const Term& term) {
  return sums_along<T, 1, Chains>(length, [&](auto at, Vec<T>* sums) { sums[0] += at.within(term(at)); })[0];
}

// Where a row's results go.
template <class T>
struct Target {
  T* row;
  bool streams;

  // The column at which whole vectors must start.
  int64_t head() const {
    return kCanStream && streams ? -reinterpret_cast<uintptr_t>(row) % kStreamAlignment / sizeof(T) : 0;
  }

  template <bool IsWhole>
  void put(const At<T, IsWhole>& at, Vec<T> vector) const {
    kCanStream && IsWhole && streams ? stream(row + at.column, vector) : at.put(row, vector);
  }

  template <class Value>
  PK_INLINE void fill(int64_t length, const Value& value) const {
    int64_t first = 0, end = head() ? head() : length;
    do {
      for_each_vector<T, (kVectorBytes < kLineBytes ? 2 : 1)>(
          first, end, [&, out = *this](auto at) { out.put(at, value(at)); });
    } while ((first = std::exchange(end, length)) < length);
  }
};

// A tensor's rows, along its last axis. If it needs a spare row, it claims one by raising `spare_bytes`.
template <class T>
class Rows {
 public:
  Rows() = default;
  Rows(const Tensor& tensor, int64_t& spare_bytes, bool may_stream = false)
      : starts_(tensor, axes_from(0, tensor.rank() - 1)),
        row_(tensor, {tensor.rank() - 1}),
        spare_at_(spare_bytes),
        is_direct_(row_.size() == 0 || (!is_narrow(tensor.dtype) && row_.is_contiguous(sizeof(T)))) {
    const int64_t bytes = row_.size() * sizeof(T);
    const bool is_even = tensor.vector_aligned && tensor.is_contiguous() && bytes % kVectorBytes == 0;
    streams_ = kCanStream && may_stream && is_direct_ && count() * bytes >= kLeastStreamedBytes &&
               (is_even || bytes >= kShortestRaggedStream);
    if (!is_direct_ || streams_) spare_bytes += round_up(bytes, kWorkspaceAlignment);
  }

  int64_t count() const { return starts_.size(); }
  int64_t length() const { return row_.size(); }

  const T* read(const char* base, int64_t index, char* spares) const {
    const char* const start = base + starts_.offset(index);
    if (is_direct_) return reinterpret_cast<const T*>(start);
    row_.read_wide(start, 0, length(), spare(spares));
    return spare(spares);
  }

  Target<T> target(char* base, int64_t index, char* spares) const {
    return {is_direct_ ? reinterpret_cast<T*>(base + starts_.offset(index)) : spare(spares), streams_};
  }

  // If it streams, it also has a spare row for values on their way.
  T* spare(char* spares) const { return reinterpret_cast<T*>(spares + spare_at_); }

  // After a row's target is filled.
  void finish(char* base, int64_t index, char* spares) const {
    if (!is_direct_) row_.write_wide(base + starts_.offset(index), 0, length(), spare(spares));
  }

  // After a thread's last row.
  void flush() const {
    if (streams_) end_streaming();
  }

 private:
  Walk starts_, row_;
  int64_t spare_at_ = 0;
  bool is_direct_ = true, streams_ = false;
};

// What to prefetch while working on a row: the next one, or one further on if they are short.
template <class T>
PK_INLINE const T* ahead_of(const T* row, int64_t length) {
  constexpr int64_t kLeastDistance = 2048;
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(row) +
                                    std::max<int64_t>(length * sizeof(T), kLeastDistance));
}

// Results that overwrite an input find their lines in cache already.
inline bool is_in_place(const Tensors& inputs) {
  return std::any_of(inputs.begin(), inputs.end(),
                     [](const Tensor& input) { return input.overlap == Overlap::Identical; });
}

}  // namespace pk::cpu::PK_ISA
