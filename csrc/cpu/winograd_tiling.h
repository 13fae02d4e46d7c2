// Chooses how Winograd's algorithm runs a convolution, or declines. The choice is a pure function of the
// problem and the machine.
#pragma once

#include <optional>
#include <string>

#include "cpu/tiling.h"

namespace pk::cpu {

// Covers a batch of images with square tiles. With dilation d, a tile's pixels are d apart, so d by d tiles
// interleave.
struct TileGrid {
  struct Origin {
    int64_t image, y, x;
  };

  int tile;
  int64_t images;
  Pair size, dilation;

  int64_t phases(int side) const { return std::min(dilation[side], size[side]); }
  int64_t along(int side) const { return phases(side) * ceil_div(size[side], tile * dilation[side]); }
  int64_t count() const { return images * along(0) * along(1); }
  void tabulate(int64_t first, int64_t count, Origin* origins) const;
};

// At each point of the transform there is a matrix product, for each group:
//
//                     rows               columns           depth
//   forward           tiles              output channels   input channels
//   data gradient     tiles              input channels    output channels
//   filter gradient   output channels    input channels    tiles
struct WinogradTiling {
  TileGrid grid;
  int64_t groups;
  int64_t columns, other_channels;  // Of one group.
  int64_t tile_blocks;              // The tiles are cut evenly into this many.
  int64_t block_columns, block_channels;
  // Else each block of filters is transformed just before it is used, and stays in the cache.
  bool transforms_filters_first;
  // Tasks are a grid over the groups, the blocks of tiles and the blocks of columns. In a filter gradient,
  // the sums of the tiles' parts are added in a fixed order.
  int64_t tile_parts, column_parts;
  int threads;

  int64_t block_tiles() const { return ceil_div(grid.count(), tile_blocks); }
  int64_t column_blocks() const { return ceil_div(columns, block_columns); }
  int64_t tasks() const { return groups * tile_parts * column_parts; }
  std::string describe() const;
};

// Whether the kernels read such an image where it lies. Any other is copied first.
bool is_float_channels_last(const Tensor& image);

inline bool packs_filters(const Conv& conv, const Tensor& w) {
  return conv.may_pack_weights && conv.kind == ConvKind::Forward && w.dtype == DType::Float32;
}

// None if the algorithm does not apply, or the direct kernel would be as fast.
std::optional<WinogradTiling> choose_winograd(const Conv& conv, const Tensors& inputs, const Tensor& out,
                                              const Registers& registers);

}  // namespace pk::cpu
