// The launch of a staged expression on a GPU.
#pragma once

#include <string_view>

#include "core/launch.h"
#include "core/staged_map.h"
#include "cuda/runtime/context.h"

namespace pk::cuda {

constexpr int kStagedThreads = 256;

// What nvcc made of kernels/opcode_library.cu.
std::string_view opcode_library();

// The kernel `map_staged` in `ptx` takes the Halt, the count of units, and the pointers. A thread runs
// `units_a_thread` at a time. With a sum it strides over the grid, and takes one more pointer, to a float64
// for each warp. The context must be current.
LaunchPtr prepare_staged(Context& context, const StagedMap& map, const std::string& ptx, int units_a_thread);

}  // namespace pk::cuda
