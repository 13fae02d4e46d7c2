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

// Takes vectors from `first` on, `Width` at a time, and the rest in narrower strips.
template <class T, int Width>
PK_INLINE void multiply_strips(const RowEntries<T>& row, const T* x, const Vectors& vectors,
                               const RowEpilogue<T>& epilogue, T* out, int64_t out_next, int64_t first) {
  for (; first + Width <= vectors.count; first += Width) {
    T sums[Width] = {};
    for (int64_t entry = 0; entry < row.length; ++entry) {
      const T value = row.values[entry * row.value_step], *const line =
                                                              x + column_of(row, entry) * vectors.x_step +
                                                              first;
#pragma omp simd
      for (int lane = 0; lane < Width; ++lane) sums[lane] = plus(sums[lane], times(value, line[lane]));
    }
    if (out_next == 1 && epilogue.is_plain()) {
      std::memcpy(out + first, sums, sizeof sums);
      continue;
    }
#pragma GCC unroll 1
    for (int lane = 0; lane < Width; ++lane)
      epilogue.finish(out[(first + lane) * out_next], sums[lane], row.length == 0);
  }
  if constexpr (Width > 1) {
    if (first < vectors.count) multiply_strips<T, Width / 2>(row, x, vectors, epilogue, out, out_next, first);
  }
}

}  // namespace

template <class T>
void multiply_block_row(const RowEntries<T>& row, const T* x, const Vectors& vectors,
                        const RowEpilogue<T>& epilogue, T* out, int64_t out_next) {
  multiply_strips<T, std::is_floating_point_v<T> ? 128 / sizeof(T) : 4>(row, x, vectors, epilogue, out,
                                                                        out_next, 0);
}

#define PK_INSTANTIATE(T)                                                                                 \
  template void multiply_block_row(const RowEntries<T>&, const T*, const Vectors&, const RowEpilogue<T>&, \
                                   T*, int64_t);
PK_EACH_WIDE_TYPE(PK_INSTANTIATE)

}  // namespace pk::cpu::PK_ISA
