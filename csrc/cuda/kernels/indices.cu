// Checking indices before a kernel follows them, and the gradient of take_rows.
#include "cuda/arguments/rows.h"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/warp.cuh"

namespace pk::cuda {

PK_DEVICE bool read_index(const IndexList& list, int64_t position, int64_t& index) {
  if (position >= list.count) return false;
  index = load_integer(address_of(position, list.shape, list.items), list.is_wide);
  return !(list.has_padding && index == list.padding_index);
}

PK_KERNEL(check_indices, kRowThreads, CheckIndicesArguments) {
  const int64_t position = thread_in_grid();
  int64_t index;
  if (is_halted(arguments.halt) || !read_index(arguments.indices, position, index)) return;
  if (index >= (arguments.wraps ? -arguments.limit : 0) && index < arguments.limit) return;
  Halt& halt = *arguments.halt;
  if (atomicCAS(&halt.reason, Halt::kRunning, arguments.reason) != Halt::kRunning) return;
  halt.step = arguments.step, halt.index = index, halt.position = position, halt.limit = arguments.limit;
  halt.wraps = arguments.wraps;
}

// Every warp reads all the indices, and adds the rows that it owns. So each element of the table has one
// writer, who adds in the indices' order, and no atomics are needed. An index that repeats very often bounds
// its speed.
template <class T>
PK_DEVICE void scatter_add(const ScatterArguments& job) {
  if (is_halted(job.halt)) return;
  uint32_t strip = thread_in_grid() / kWarp;
  const uint32_t owner = take_digit(strip, job.owners);
  const int64_t first_column = int64_t{strip} * kWarp * kScatterColumnsPerLane;
  if (first_column >= job.columns) return;
  char* targets[kScatterColumnsPerLane];
  const char* sources[kScatterColumnsPerLane];
  const auto column = [&](int i) { return first_column + i * kWarp + lane_id(); };
#pragma unroll
  for (int i = 0; i < kScatterColumnsPerLane; ++i) {
    targets[i] = address_of(column(i), job.row, job.table);
    sources[i] = address_of(column(i), job.row, job.terms);
  }

  for (int64_t first = 0; first < job.indices.count; first += kWarp) {
    int64_t index = 0;
    const bool is_own =
        read_index(job.indices, first + lane_id(), index) && (index & (job.owners - 1)) == owner;
    for (uint32_t found = __ballot_sync(kWholeWarp, is_own); found; found &= found - 1) {
      const int lane = __ffs(found) - 1;
      const int64_t to = from_lane(index, lane) * job.table_stride;
      const int64_t from = offset_of(first + lane, job.indices.shape, job.term_rows);
      T sums[kScatterColumnsPerLane];
#pragma unroll
      for (int i = 0; i < kScatterColumnsPerLane; ++i)
        if (column(i) < job.columns) sums[i] = load<T>(targets[i] + to) + load<T>(sources[i] + from);
#pragma unroll
      for (int i = 0; i < kScatterColumnsPerLane; ++i)
        if (column(i) < job.columns) store(targets[i] + to, sums[i]);
    }
  }
}

PK_KERNEL(scatter_add_float32, kRowThreads, ScatterArguments) { scatter_add<float>(arguments); }
PK_KERNEL(scatter_add_float64, kRowThreads, ScatterArguments) { scatter_add<double>(arguments); }

}  // namespace pk::cuda
