// The gradient of a sparse product in its values: for each entry (i, j), the dot product of dy[i] and x[j].
// The gathers of x bound it.
//
// A block takes one of spmv_merge's tiles, so uneven rows are shared evenly, and keeps its row ends in shared
// memory. An entry has 1 to 32 lanes, which lie along the vectors.
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/integers.cuh"
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/warp.cuh"

namespace pk::cuda {

template <class T>
PK_DEVICE void find_values_gradient(const SpmvGradientArguments& job) {
  using Sum = Wide<T>;
  __shared__ int row_ends[kMergeTileItems];
  if (is_halted(job.halt)) return;
  const int64_t first_item = int64_t{blockIdx.x} * kMergeTileItems, first_row = job.tile_rows[blockIdx.x];
  const int64_t first_entry = first_item - first_row;
  const int items = static_cast<int>(min(int64_t{kMergeTileItems}, job.rows + job.entries - first_item));
  const int rows = static_cast<int>(job.tile_rows[blockIdx.x + 1] - first_row), entries = items - rows;
  for (int row = threadIdx.x; row < rows; row += kSparseThreads)
    row_ends[row] = static_cast<int>(item(job.row_starts, first_row + row + 1) - first_entry);
  __syncthreads();

  const int lanes = 1 << job.log_row_lanes, lane = threadIdx.x & (lanes - 1);
  const Sum alpha = value_of<Sum>(job.alpha), beta = value_of<Sum>(job.beta);
  const int64_t vectors = is_zero(alpha) ? 0 : job.vectors;
  int row = 0;
#pragma unroll 1
  for (int first = 0; first < entries; first += kSparseThreads >> job.log_row_lanes) {
    const int entry = first + (threadIdx.x >> job.log_row_lanes);
    Sum sum{};
    if (entry < entries) {
      for (int last = rows; row < last;) {
        const int middle = (row + last) / 2;
        row_ends[middle] <= entry ? row = middle + 1 : last = middle;
      }
      const char* const dy = job.dy + (first_row + row) * job.dy_step;
      const char* const x = job.x + item(job.indices, first_entry + entry) * job.x_step;
#pragma unroll 4
      for (int64_t vector = lane; vector < vectors; vector += lanes)
        sum = fma(convert<Sum>(load<T>(dy + vector * job.dy_vector_step)),
                  convert<Sum>(load<T>(x + vector * job.x_vector_step)), sum);
    }
    sum = sum_lanes(sum, lanes);
    if (entry >= entries || lane > 0) continue;
    char* const target = job.out + (first_entry + entry) * job.out_step;
    if (vectors > 0) sum = scaled(alpha, sum);
    if (!is_zero(beta)) sum = plus(sum, scaled(beta, load_either<T>(target, job.out_is_wide)));
    store_either<T>(target, sum, job.out_is_wide);
  }
}

#define PK_SPMV_GRADIENT(name, T)                                          \
  PK_KERNEL(spmv_gradient_##name, kSparseThreads, SpmvGradientArguments) { \
    find_values_gradient<T>(arguments);                                    \
  }
PK_EACH_FLOAT(PK_SPMV_GRADIENT)

}  // namespace pk::cuda
