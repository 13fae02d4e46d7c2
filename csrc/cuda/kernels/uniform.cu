// Random numbers, for dropout.
#include "core/random.h"
#include "cuda/arguments/elementwise.h"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"

namespace pk::cuda {

PK_KERNEL(uniform, kUniformThreads, UniformArguments) {
  const int64_t index = thread_in_grid();
  if (is_halted(arguments.halt) || index >= arguments.count) return;
  store(arguments.out + index * arguments.step, uniform_at(*arguments.key, index));
}

}  // namespace pk::cuda
