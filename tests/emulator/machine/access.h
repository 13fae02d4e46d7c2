// Turns the addresses of a warp's memory instruction into host pointers: checked, tracked and counted.
#pragma once

#include "machine/block.h"
#include "machine/swizzle.h"

namespace emulator {

struct Request {
  Access access;
  uint32_t bytes;                        // Also the alignment that is required.
  const uint32_t* lane_bytes = nullptr;  // For the source of a cp.async, which may be shorter.
  bool is_matrix_row = false;
};

using LanePointers = std::array<std::byte*, kWarpSize>;

// Sets the pointers of `lanes`, or faults.
void resolve(Warp& warp, const Address& address, const Request& request, Mask lanes, LanePointers& pointers);

// For TMA and wgmma, whose addresses come from descriptors. Both fault when out of bounds, and count nothing.
std::byte* resolve_range(const Warp& warp, int lane, uint64_t global_address, uint32_t bytes);

inline uint32_t chunk_offset(const Warp& warp, int lane, uint32_t shared_address, const char* what) {
  const uint32_t offset = shared_address - kSharedBase, size = warp.block->shared.size();
  if (uint64_t(offset) + kChunkBytes <= size) return offset;
  warp.fault(lane, CUDA_ERROR_ILLEGAL_ADDRESS,
             format("%s is out of bounds: offset %d in %u bytes of shared memory", what, int(offset), size));
}

}  // namespace emulator
