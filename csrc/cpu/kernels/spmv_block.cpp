// One sparse row times a block of vectors that lie side by side, in strips that stay in registers.
#include "cpu/kernels/sparse_rows.h"

namespace pk::cpu::PK_ISA {
namespace {

template <class T>
PK_INLINE int64_t column_of(const RowEntries<T>& row, int64_t entry) {
  const int64_t at = entry * row.index_step;
  if (row.index_bytes == 4) return static_cast<const uint32_t*>(row.indices)[at];
  if (row.index_bytes == 2) return static_cast<const uint16_t*>(row.indices)[at];
  return static_cast<const int64_t*>(row.indices)[at];
}

template <class T, int Count>
struct LanesOf {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <class T>
struct LanesOf<T, 1> {
  using Type = T;
};

template <class T>
__attribute__((noinline)) void finish_strip(const RowEpilogue<T>& epilogue, const T* sums, int count, T* out,
                                            int64_t step, bool is_empty) {
  for (int i = 0; i < count; ++i) epilogue.finish(out[i * step], sums[i], is_empty);
}

// Takes vectors from `first` on, `Width` at a time, and the rest in narrower strips.
template <class T, int Width>
PK_INLINE void multiply_strips(const RowEntries<T>& row, const T* x, const Vectors& vectors,
                               const RowEpilogue<T>& epilogue, T* out, int64_t out_next, int64_t first) {
  constexpr int kEach = std::is_floating_point_v<T> ? std::min(Width, kLanes<T>) : 1;
  using Lanes = typename LanesOf<T, kEach>::Type;
  const bool is_plain = out_next == 1 && epilogue.is_plain();
  for (; first + Width <= vectors.count; first += Width) {
    Lanes sums[Width / kEach] = {};
    for (int64_t entry = 0; entry < row.length; ++entry) {
      const T value = row.values[entry * row.value_step];
      const T* const line = x + column_of(row, entry) * vectors.x_step + first;
      PK_UNROLL
      for (int i = 0; i < Width / kEach; ++i) {
        Lanes terms;
        std::memcpy(&terms, line + i * kEach, sizeof terms);
        if constexpr (kEach > 1) {
          sums[i] += value * terms;
        } else {
          sums[i] = plus(sums[i], times(value, terms));
        }
      }
    }
    T spare[Width], *const to = is_plain ? out + first : spare;
    PK_UNROLL
    for (int i = 0; i < Width / kEach; ++i) std::memcpy(to + i * kEach, sums + i, sizeof(Lanes));
    if (!is_plain) finish_strip(epilogue, spare, Width, out + first * out_next, out_next, row.length == 0);
  }
  if constexpr (Width > 1) {
    if (first < vectors.count) multiply_strips<T, Width / 2>(row, x, vectors, epilogue, out, out_next, first);
  }
}

}  // namespace

template <class T>
void multiply_block_row(const RowEntries<T>& row, const T* x, const Vectors& vectors,
                        const RowEpilogue<T>& epilogue, T* out, int64_t out_next) {
  multiply_strips<T, std::is_floating_point_v<T> ? 4 * kLanes<T> : 2>(row, x, vectors, epilogue, out,
                                                                      out_next, 0);
}

#define PK_INSTANTIATE(T)                                                                                 \
  template void multiply_block_row(const RowEntries<T>&, const T*, const Vectors&, const RowEpilogue<T>&, \
                                   T*, int64_t);
PK_EACH_INEXACT_TYPE(PK_INSTANTIATE)
PK_INSTANTIATE(uint32_t)
PK_INSTANTIATE(uint64_t)

}  // namespace pk::cpu::PK_ISA
