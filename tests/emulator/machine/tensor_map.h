// A tensor map, and the boxes that TMA copies to and from the tensor that it describes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace emulator {

constexpr uint32_t kMostTensorAxes = 5, kTensorMapBytes = 128, kTensorMapAlignment = 64;

// What this driver keeps in a CUtensorMap. Axis 0 is contiguous, and axes beyond the rank have one element.
struct TensorMap {
  static constexpr uint64_t kSignature = 0x70616d726f736e74;

  uint64_t signature, address;
  uint64_t extents[kMostTensorAxes], strides[kMostTensorAxes];  // In elements, and in bytes.
  uint16_t box[kMostTensorAxes];                                // The number of elements that are copied.
  uint8_t steps[kMostTensorAxes];
  uint8_t rank, swizzle_span;
  // An im2col box is box[1] pixels, which go along, then down, then on to the next image, within the corners.
  bool is_im2col;
  int8_t lower_corner[2], upper_corner[2];

  uint32_t row_bytes() const { return box[0] * strides[0]; }
  uint64_t rows() const { return uint64_t(box[1]) * box[2] * box[3] * box[4]; }
};
static_assert(sizeof(TensorMap) <= kTensorMapBytes);

using Coordinates = std::array<int32_t, kMostTensorAxes>;

using TapOffsets = std::array<uint16_t, 2>;

// One TMA load or store, from its issue to the wait that needs it.
struct BoxCopy {
  std::vector<std::byte*> rows;  // Where each row's part inside the tensor starts, or null.
  std::vector<uint32_t> chunks;  // The offset in shared memory of each 16 bytes of the box.
  uint32_t row_bytes, leading_zeros, bytes_inside;

  void land(std::byte* shared) const;
  void store(const std::byte* shared) const;
};

struct Warp;

// Faults unless the box fits in shared memory at `address`, and all that it touches is allocated.
BoxCopy plan_box_copy(const Warp& warp, int lane, const TensorMap& map, const Coordinates& corner,
                      const TapOffsets& taps, uint32_t address);

}  // namespace emulator
