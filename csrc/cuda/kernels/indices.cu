// Checking indices before a kernel follows them.
#include "cuda/arguments/rows.h"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"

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

}  // namespace pk::cuda
