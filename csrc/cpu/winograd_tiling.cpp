#include "cpu/winograd_tiling.h"

#include <cmath>
#include <numeric>

#include "core/errors.h"
#include "cpu/thread_pool.h"

namespace pk::cpu {
namespace {

// Cycles for each vector, measured on a Zen 3. A transform's are for each of its points.
constexpr double kMultiplyAdd = 0.57, kImageTransform = 5, kFilterTransform = 2.5;
constexpr double kFromMemory = 8, kCopy = 12, kScatter = 16;
// Turning an image takes this many times as long if it is larger than the caches, and again if its channels
// fall in the same sets of them.
constexpr double kSlowTurning = 2.5;
constexpr int64_t kMostCachedBytes = 8 << 20, kCacheSetBytes = 4 << 10;
// Cycles to start the micro-kernel on one panel, in steps of its depth; and to find one tile's pixels.
constexpr double kKernelStart = 8, kTileStart = 250;
// Gathering filters a small block at a time is this much slower than the direct kernel's packing.
constexpr double kBlockGathering = 2;
// The estimates are rough, and the direct kernel rounds less.
constexpr double kMostShareOfDirect = 0.85;

// Larger transformed filters would come from memory, and a plan's would take much of it.
constexpr int64_t kMostTransformedBytes = 4 << 20;
// Keeping smaller ones in a plan must still repay their memory.
constexpr double kLeastGainOfKeeping = 1.03;
// A block's tiles each use a filter once. Few are enough if the filters are ready, and then the block stays
// in the second-level cache. Otherwise more tiles share a filter's transform.
constexpr int64_t kTilesForReadyFilters = 48, kMostTiles = 72, kLeastTiles = 12, kMostBlockBytes = 4 << 20;
constexpr int64_t kGradientTiles = 96, kGradientColumns = 128;
constexpr int64_t kColumns = 64, kMostChannels = 256;
// The filters that are transformed at once, as channels times columns.
constexpr int64_t kBlockFilters = 4096;
constexpr int64_t kRunsAThread = 8;

// The work of copying or scattering an image, in elements of a small one.
double turning(const Tensor& image) {
  if (image.step(1) == 1) return 1.0 * image.elements();
  return image.elements() * (image.span() > kMostCachedBytes ? kSlowTurning : 1) *
         (image.strides[1] % kCacheSetBytes == 0 ? kSlowTurning : 1);
}

// Lists the ways to run one convolution, and keeps the cheapest.
class Chooser {
 public:
  Chooser(const Conv& conv, const Tensors& inputs, const Tensor& out, const Registers& registers)
      : conv_(conv),
        for_filter_(conv.kind == ConvKind::BackwardFilter),
        tiled_(for_filter_ ? inputs[0] : out),
        lanes_(registers.lanes),
        panel_(registers.lanes * registers.vectors),
        is_packed_(packs_filters(conv, inputs[1])) {
    const Tensor& filters = for_filter_ ? out : inputs[1];
    columns_ = filters.shape[1], channels_ = filters.shape[0] / conv.groups;
    if (conv.kind == ConvKind::Forward) std::swap(columns_, channels_);
    double copied = 0;
    for (int i = 0; i <= for_filter_; ++i)
      copied += is_float_channels_last(inputs[i]) ? 0 : kCopy * turning(inputs[i]);
    copied += out.step(1) == 1 ? 0 : kScatter * (for_filter_ ? out.elements() : turning(out));
    threads_ = threads_worth(direct_cycles() / 2);
    copying_ = copied / lanes_ / threads_;
    least_cycles_ = conv.winograd_tile ? INFINITY : kMostShareOfDirect * direct_cycles() / threads_;
  }

  std::optional<WinogradTiling> best() {
    for (const int tile : {4, 2}) {
      if (conv_.winograd_tile && conv_.winograd_tile != tile) continue;
      const TileGrid grid{tile, tiled_.shape[0], {tiled_.shape[2], tiled_.shape[3]}, conv_.dilation};
      if (for_filter_) {
        try_filter_gradient(grid);
        continue;
      }
      for (const bool filters_first : {false, true})
        for (const bool splits_columns : {false, true}) try_forward(grid, filters_first, splits_columns);
    }
    return best_;
  }

 private:
  double vectors(int64_t channels) const { return static_cast<double>(ceil_div(channels, lanes_)); }
  static int64_t points(const TileGrid& grid) { return (grid.tile + 2) * (grid.tile + 2); }
  double gathering() const { return is_packed_ ? 0 : 9 * kCopy; }

  double direct_cycles() const {
    const double pixels = 1.0 * tiled_.shape[0] * tiled_.shape[2] * tiled_.shape[3];
    const double filters = 1.0 * conv_.groups * channels_ * columns_ / lanes_;
    return filters * (9 * std::max(pixels * kMultiplyAdd, kFromMemory) + gathering());
  }

  // Of all the points' products. Under four rows, the micro-kernel waits for each multiply-add.
  double product_cycles(const TileGrid& grid, int64_t rows, int64_t columns, int64_t depth) const {
    return points(grid) * std::max<int64_t>(rows, 4) * vectors(columns) * (depth + kKernelStart) *
           kMultiplyAdd;
  }

  double transform_cycles(const TileGrid& grid, int64_t tiles, int64_t channels) const {
    return tiles * (kTileStart + points(grid) * vectors(channels) * kImageTransform);
  }

  void try_forward(const TileGrid& grid, bool filters_first, bool splits_columns) {
    const double all_filters = conv_.groups * vectors(round_up(columns_, panel_)) * channels_;
    if (filters_first && all_filters * points(grid) * lanes_ * sizeof(float) > kMostTransformedBytes) return;
    const int64_t fitting = kMostBlockBytes / (points(grid) * channels_ * sizeof(float));
    const int64_t most_tiles =
        filters_first ? kTilesForReadyFilters : std::clamp(fitting, kLeastTiles, kMostTiles);
    WinogradTiling way = cut_into(grid, most_tiles, splits_columns ? 1 : ceil_div(threads_, conv_.groups));
    way.transforms_filters_first = filters_first;
    const int64_t sharing = splits_columns ? ceil_div(threads_, conv_.groups) : 1;
    way.block_columns =
        even_block(columns_, round_up(std::min(kColumns, ceil_div(columns_, sharing)), panel_), panel_);
    way.block_channels = even_block(
        channels_, filters_first ? kMostChannels : round_up(kBlockFilters / way.block_columns, lanes_),
        lanes_);
    way.column_parts = splits_columns ? way.column_blocks() : 1;
    way.tile_parts = splits_columns ? way.tile_blocks : std::min(way.tile_blocks, kRunsAThread * threads_);
    way.tile_blocks = std::min(grid.count(), round_up(way.tile_blocks, way.tile_parts));

    const int64_t tiles = way.block_tiles(), width = std::min(columns_, way.block_columns);
    const double filters = vectors(width) * channels_;
    const double filter_transform = points(grid) * kFilterTransform + kBlockGathering * gathering();
    const double arithmetic =
        ceil_div(channels_, way.block_channels) *
            product_cycles(grid, tiles, width, std::min(channels_, way.block_channels)) +
        (filters_first ? 0 : filters * filter_transform);
    const double block_of_columns =
        std::max(arithmetic, filters * (filters_first ? points(grid) : 9) * kFromMemory) +
        transform_cycles(grid, tiles, width);
    const int64_t blocks = conv_.groups * way.tile_blocks,
                  rounds = ceil_div(blocks * way.column_parts, threads_);
    const double cycles = std::min(rounds, blocks) * transform_cycles(grid, tiles, channels_) +
                          rounds * (way.column_blocks() / way.column_parts) * block_of_columns;
    if (!filters_first) return offer(way, cycles);
    // They go to the workspace and come back, which takes as long again as transforming them.
    offer(way,
          is_packed_ ? kLeastGainOfKeeping * cycles : cycles + 2 * all_filters * filter_transform / threads_);
  }

  void try_filter_gradient(const TileGrid& grid) {
    const int64_t block_columns = even_block(columns_, kGradientColumns, panel_);
    const int64_t column_blocks = conv_.groups * ceil_div(columns_, block_columns);
    for (const int64_t parts :
         {int64_t{1}, threads_ / std::gcd(column_blocks, threads_), ceil_div(threads_, column_blocks)}) {
      WinogradTiling way = cut_into(grid, kGradientTiles, parts);
      way.block_columns = block_columns, way.column_parts = way.column_blocks();
      way.block_channels = kStripRows, way.tile_parts = std::min(parts, way.tile_blocks);

      const int64_t tiles = way.block_tiles(), width = std::min(columns_, block_columns);
      const double taps = vectors(width) * channels_;
      const double block = product_cycles(grid, channels_, width, tiles) +
                           transform_cycles(grid, tiles, width) +
                           ceil_div(channels_, kStripRows) *
                               transform_cycles(grid, tiles, std::min<int64_t>(channels_, kStripRows)) +
                           taps * points(grid) * kFilterTransform;
      offer(way, ceil_div(column_blocks * way.tile_parts, threads_) *
                     (ceil_div(way.tile_blocks, way.tile_parts) * block + taps * 9 * kCopy));
    }
  }

  // Into a multiple of `multiple` blocks, if there are so many tiles.
  WinogradTiling cut_into(const TileGrid& grid, int64_t most_tiles, int64_t multiple) const {
    WinogradTiling way{};
    way.grid = grid, way.groups = conv_.groups, way.columns = columns_, way.other_channels = channels_;
    way.tile_blocks = std::min(grid.count(), round_up(ceil_div(grid.count(), most_tiles), multiple));
    return way;
  }

  void offer(WinogradTiling way, double cycles) {
    if (cycles + copying_ >= least_cycles_) return;
    way.threads = static_cast<int>(std::min(threads_, way.tasks()));
    best_ = way, least_cycles_ = cycles + copying_;
  }

  const Conv& conv_;
  bool for_filter_;
  const Tensor& tiled_;  // The image that the tiles cover.
  int64_t lanes_, panel_;
  bool is_packed_;
  int64_t columns_, channels_, threads_;
  double copying_, least_cycles_;
  std::optional<WinogradTiling> best_;
};

}  // namespace

void TileGrid::tabulate(int64_t first, int64_t count, Origin* origins) const {
  const int64_t rows = along(0), columns = along(1);
  const auto start = [&](int side, int64_t index) {
    return dilation[side] == 1 ? index * tile
                               : index % phases(side) + index / phases(side) * tile * dilation[side];
  };
  int64_t column = first % columns, row = first / columns % rows, image = first / columns / rows;
  for (int64_t i = 0; i < count; ++i) {
    origins[i] = {image, start(0, row), start(1, column)};
    if (++column == columns) column = 0, ++row;
    if (row == rows) row = 0, ++image;
  }
}

std::string WinogradTiling::describe() const {
  return text("winograd F(", grid.tile, "x", grid.tile, ", 3x3), blocks of ", block_tiles(), " tiles by ",
              block_columns, " columns, ", threads, threads == 1 ? " thread" : " threads");
}

bool is_float_channels_last(const Tensor& image) {
  return image.dtype == DType::Float32 && (image.step(1) == 1 || image.shape[1] == 1);
}

std::optional<WinogradTiling> choose_winograd(const Conv& conv, const Tensors& inputs, const Tensor& out,
                                              const Registers& registers) {
  const Tensor& filters = conv.kind == ConvKind::BackwardFilter ? out : inputs[1];
  if (filters.shape[2] != 3 || filters.shape[3] != 3 || conv.stride != Pair{1, 1}) return {};
  if (wide_type(inputs[0].dtype) != DType::Float32 || conv.epilogue.alpha.is_zero()) return {};
  if (inputs[0].elements() == 0 || inputs[1].elements() == 0) return {};
  return Chooser(conv, inputs, out, registers).best();
}

}  // namespace pk::cpu
