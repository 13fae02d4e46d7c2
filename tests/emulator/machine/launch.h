// What the driver hands to the interpreter.
#pragma once

#include <cstddef>

#include "machine/kernel.h"

namespace emulator {

class Counters;
class GlobalMemory;

using Dim3 = std::array<uint32_t, 3>;

inline uint64_t volume(const Dim3& extents) { return uint64_t(extents[0]) * extents[1] * extents[2]; }

inline Dim3 unflatten(uint64_t index, const Dim3& extents) {
  if (index < extents[0]) return {uint32_t(index), 0, 0};
  const uint64_t row = index / extents[0];
  return {uint32_t(index % extents[0]), uint32_t(row % extents[1]), uint32_t(row / extents[1])};
}

struct Launch {
  const Kernel* kernel;
  Dim3 grid, block;
  uint32_t dynamic_shared_bytes;
  std::vector<std::byte> parameters;
  uint64_t context;
  int device;
  bool starts_early = false;  // While the kernel before it may still be running.
};

// Runs every block, or a sample if `counters` asks for one, and throws the first fault. `reversed` turns
// round the order of blocks and of warps.
void run_grid(const Launch& launch, bool reversed, GlobalMemory& memory, Counters& counters);

}  // namespace emulator
