// Encoding tensor maps, with the hardware's limits.
#include "machine/tensor_map.h"

#include <cstring>

#include "driver/driver.h"
#include "machine/swizzle.h"

namespace emulator {
namespace {

// By CUtensorMapDataType. The types after these are rounded or flushed as they are copied.
constexpr uint32_t kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};

void demand(bool condition, const char* rule) {
  if (!condition) fail(CUDA_ERROR_INVALID_VALUE, "a tensor map's %s", rule);
}

void emulated_only_if(bool condition, const char* otherwise) {
  if (!condition) fail(CUDA_ERROR_NOT_SUPPORTED, "a tensor map with %s is not emulated", otherwise);
}

// What both modes are told.
struct Description {
  unsigned type;
  uint32_t rank;
  uint64_t address;
  const uint64_t *extents, *strides;
  const uint32_t* steps;
  unsigned interleave, swizzle, l2_promotion, fill;
};

TensorMap map_without_box(const Description& given) {
  const auto& [type, rank, address, extents, strides, steps, interleave, swizzle, l2_promotion, fill] = given;
  current_context();
  if (driver().card->arch < 90) fail(CUDA_ERROR_NOT_SUPPORTED, "tensor maps need sm_90");
  require(extents && (strides || rank == 1) && steps && swizzle <= 3 && l2_promotion <= 3);
  emulated_only_if(type < std::size(kElementBytes), "that data type");
  emulated_only_if(interleave == 0 && fill == 0, "interleaving or NaN fill");
  demand(rank >= 1 && rank <= kMostTensorAxes, "rank must be from 1 to 5");
  demand(address && address % kChunkBytes == 0, "data must be aligned to 16 bytes");

  TensorMap map{};
  map.signature = TensorMap::kSignature;
  map.address = address;
  map.rank = rank;
  map.swizzle_span = kChunkBytes << swizzle;
  std::fill_n(map.box, kMostTensorAxes, 1);
  for (uint32_t axis = 0; axis < rank; ++axis) {
    demand(extents[axis] >= 1 && extents[axis] <= uint64_t(1) << 32, "extents must be from 1 to 2^32");
    demand(axis == 0 || (strides[axis - 1] % kChunkBytes == 0 && strides[axis - 1] < uint64_t(1) << 40),
           "strides must be multiples of 16 bytes, and below 2^40");
    demand(steps[axis] >= 1 && steps[axis] <= 8, "element strides must be from 1 to 8");
    map.extents[axis] = extents[axis];
    map.strides[axis] = axis ? strides[axis - 1] : kElementBytes[type];
    map.steps[axis] = axis ? steps[axis] : 1;
  }
  return map;
}

void write_map(void* output, const TensorMap& map) {
  const bool is_swizzled = map.swizzle_span > kChunkBytes;
  demand(output && reinterpret_cast<uintptr_t>(output) % kTensorMapAlignment == 0,
         "own address must be a multiple of 64");
  demand(map.row_bytes() % kChunkBytes == 0, "box must have rows of a multiple of 16 bytes");
  demand(!is_swizzled || map.row_bytes() <= map.swizzle_span,
         "box must have rows no longer than its swizzle");
  emulated_only_if(!is_swizzled || map.row_bytes() == map.swizzle_span, "rows shorter than its swizzle");
  std::memset(output, 0, kTensorMapBytes);
  std::memcpy(output, &map, sizeof map);
}

}  // namespace

EXPORTED Status cuTensorMapEncodeTiled(void* output, unsigned type, uint32_t rank, uint64_t address,
                                       const uint64_t* extents, const uint64_t* strides, const uint32_t* box,
                                       const uint32_t* steps, unsigned interleave, unsigned swizzle,
                                       unsigned l2_promotion, unsigned fill) {
  return enter(__func__, [&] {
    TensorMap map = map_without_box(
        {type, rank, address, extents, strides, steps, interleave, swizzle, l2_promotion, fill});
    require(box);
    for (uint32_t axis = 0; axis < rank; ++axis) {
      demand(box[axis] >= 1 && box[axis] <= 256, "box must have sides from 1 to 256");
      map.box[axis] = (box[axis] + map.steps[axis] - 1) / map.steps[axis];
    }
    write_map(output, map);
  });
}

EXPORTED Status cuTensorMapEncodeIm2col(void* output, unsigned type, uint32_t rank, uint64_t address,
                                        const uint64_t* extents, const uint64_t* strides,
                                        const int* lower_corner, const int* upper_corner, uint32_t channels,
                                        uint32_t pixels, const uint32_t* steps, unsigned interleave,
                                        unsigned swizzle, unsigned l2_promotion, unsigned fill) {
  return enter(__func__, [&] {
    TensorMap map = map_without_box(
        {type, rank, address, extents, strides, steps, interleave, swizzle, l2_promotion, fill});
    require(lower_corner && upper_corner);
    emulated_only_if(rank == 4 && steps[3] == 1, "im2col on other than every image of two sides");
    demand(channels >= 1 && channels <= 256 && pixels >= 1 && pixels <= 1024,
           "box must have at most 256 channels and 1024 pixels");
    map.is_im2col = true, map.box[0] = channels, map.box[1] = pixels;
    for (int side = 0; side < 2; ++side) {
      map.lower_corner[side] = lower_corner[side], map.upper_corner[side] = upper_corner[side];
      demand(map.lower_corner[side] == lower_corner[side] && map.upper_corner[side] == upper_corner[side],
             "corners must be from -128 to 127");
      demand(lower_corner[side] < int64_t(extents[1 + side]) + upper_corner[side],
             "corners must enclose a pixel");
    }
    write_map(output, map);
  });
}

}  // namespace emulator
