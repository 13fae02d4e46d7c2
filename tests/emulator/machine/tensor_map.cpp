#include "machine/tensor_map.h"

#include <cstring>

#include "machine/access.h"
#include "machine/block.h"
#include "machine/global_memory.h"
#include "machine/swizzle.h"

namespace emulator {
namespace {

constexpr uint32_t kBoxAlignment = 128, kLongestRow = 256 * sizeof(double);

Coordinates tiled_row(const TensorMap& map, Coordinates at, uint32_t row) {
  for (uint32_t axis = 1; axis < map.rank; row /= map.box[axis++])
    at[axis] += row % map.box[axis] * map.steps[axis];
  return at;
}

int64_t pixels_end(const TensorMap& map, int side) {
  return int64_t(map.extents[1 + side]) + map.upper_corner[side];
}

void step_pixel(const TensorMap& map, Coordinates& at) {
  for (int side = 0; side < 2; ++side) {
    if ((at[1 + side] += map.steps[1 + side]) < pixels_end(map, side)) return;
    at[1 + side] = map.lower_corner[side];
  }
  ++at[3];
}

// Where a row of the box lies from the start of the tensor, unless it is outside.
std::optional<uint64_t> row_offset(const TensorMap& map, const Coordinates& at) {
  uint64_t offset = 0;
  for (uint32_t axis = 1; axis < map.rank; ++axis) {
    if (uint64_t(int64_t(at[axis])) >= map.extents[axis]) return std::nullopt;
    offset += at[axis] * map.strides[axis];
  }
  return offset;
}

}  // namespace

BoxCopy plan_box_copy(const Warp& warp, int lane, const TensorMap& map, const Coordinates& corner,
                      const TapOffsets& taps, uint32_t address) {
  for (int side = 0; side < 2 && map.is_im2col; ++side) {
    if (corner[1 + side] < map.lower_corner[side] || corner[1 + side] >= pixels_end(map, side) ||
        taps[side] > 255)
      warp.fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION,
                 "the first pixel is outside the corners, or its tap is over 255");
  }
  const int64_t element_bytes = map.strides[0];
  if (address % kBoxAlignment != 0) {
    warp.fault(lane, CUDA_ERROR_MISALIGNED_ADDRESS,
               format("the box at 0x%x in shared memory is not aligned to %u bytes", address, kBoxAlignment));
  }
  if (corner[0] * element_bytes % kChunkBytes != 0) {
    warp.fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION,
               format("the box starts at element %d of its rows, which is not on 16 bytes", corner[0]));
  }

  BoxCopy copy{};
  copy.row_bytes = map.row_bytes();
  for (uint64_t byte = 0; byte < map.rows() * copy.row_bytes; byte += kChunkBytes) {
    copy.chunks.push_back(chunk_offset(warp, lane, swizzled(address + byte, map.swizzle_span), "the box"));
  }

  const int64_t begin = std::max(corner[0], 0);
  const int64_t end = std::min<int64_t>(int64_t(corner[0]) + map.box[0], map.extents[0]);
  copy.rows.resize(map.rows());
  if (begin >= end) return copy;
  copy.leading_zeros = (begin - corner[0]) * element_bytes;
  copy.bytes_inside = (end - begin) * element_bytes;
  Coordinates pixel = corner;
  for (uint32_t row = 0; row < copy.rows.size(); ++row) {
    Coordinates at = map.is_im2col ? pixel : tiled_row(map, corner, row);
    at[1] += taps[0], at[2] += taps[1];
    if (map.is_im2col) step_pixel(map, pixel);
    if (const std::optional<uint64_t> offset = row_offset(map, at)) {
      copy.rows[row] =
          resolve_range(warp, lane, map.address + *offset + begin * element_bytes, copy.bytes_inside);
    }
  }
  return copy;
}

void BoxCopy::land(std::byte* shared) const {
  const uint32_t* chunk = chunks.data();
  for (const std::byte* const source : rows) {
    std::byte row[kLongestRow];
    std::memset(row, 0, row_bytes);
    if (source) std::memcpy(row + leading_zeros, source, bytes_inside);
    for (uint32_t byte = 0; byte < row_bytes; byte += kChunkBytes) {
      std::memcpy(shared + *chunk++, row + byte, kChunkBytes);
    }
  }
}

void BoxCopy::store(const std::byte* shared) const {
  const uint32_t* chunk = chunks.data();
  for (std::byte* const target : rows) {
    std::byte row[kLongestRow];
    for (uint32_t byte = 0; byte < row_bytes; byte += kChunkBytes) {
      std::memcpy(row + byte, shared + *chunk++, kChunkBytes);
    }
    if (target) std::memcpy(target, row + leading_zeros, bytes_inside);
  }
}

}  // namespace emulator
