// The argument of the sm_90a kernels.
#pragma once

#include "cuda/arguments/product.h"

namespace pk::cuda {

constexpr int kWarpgroup = 128;
// TMA moves squares of this many 16-bit elements a side: lines of 128 bytes, which is its widest swizzle.
constexpr int kBoxSide = 64;
constexpr int kBoxBytes = kBoxSide * kBoxSide * 2;
// The most boxes that fit a multiprocessor's shared memory beside the barriers, in whole stages of any tile.
constexpr int kRingBoxes = 24;
constexpr int kHopperSharedBytes = kRingBoxes * kBoxBytes + 256;
constexpr int kTensorMapRank = 5;
constexpr int64_t kLongestTmaStride = int64_t{1} << 40;

// One warpgroup fetches, and one for every 64 rows multiplies.
constexpr int hopper_threads(int tile_rows) { return kWarpgroup * (1 + tile_rows / kBoxSide); }

// The widest tile's consumers take some of the producer's registers, and would wait for ever if a thread had
// started with fewer than this.
constexpr bool trades_registers(int tile_columns) { return tile_columns == 256; }
constexpr int kRegistersBeforeTrade = 168;

// The driver's CUtensorMap. Its first two axes are k's innermost level and the side, the contiguous one
// first. Then come the batch's three levels or, beside a gathered a, k's other two levels and the batch.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct HopperArguments {
  TensorMap maps[2];  // A gathered a has none.
  ProductArguments product;
  uint32_t assignments;  // The tiles of every batch and part.
};

}  // namespace pk::cuda
