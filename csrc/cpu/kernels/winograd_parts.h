// What Winograd's forward kernel and its filter gradient share: reading tiles, the products at each point,
// and the threads' places in the workspace.
#pragma once

#include <atomic>

#include "cpu/kernels/gemm_ending.h"
#include "cpu/kernels/gemm_format.h"
#include "cpu/kernels/winograd_lookahead.h"
#include "cpu/kernels/winograd_transforms.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"
#include "cpu/winograd_tiling.h"

namespace pk::cpu::PK_ISA {

constexpr int kPanelWidth = kTileVectors * kLanes<float>;

inline int64_t vectors_in(int64_t channels) { return ceil_div(channels, kLanes<float>); }

// From one point's floats to the next's. An odd number of lines spreads the points over the cache's sets.
inline int64_t point_step_for(int64_t floats) {
  constexpr int64_t line = kCacheLine / sizeof(float);
  return (ceil_div(floats, line) | 1) * line;
}

// One block of tiles.
struct Tiles {
  TileGrid::Origin* origins;
  int64_t count;

  void take(const WinogradTiling& tiling, int64_t block) {
    const Range range = even_part(tiling.grid.count(), tiling.tile_blocks, block);
    tiling.grid.tabulate(range.first, count = range.size(), origins);
  }
};

// Finds the pixels of tiles, in images whose channels lie side by side. Only float32 can be transformed.
class TileReader {
 public:
  // A tile of `side` by `side` pixels starts `padding` before its origin.
  TileReader(const Tensor& image, int side, Pair padding, Pair dilation, int64_t most_channels)
      : window_{true, image.shape[2], image.shape[3]},
        element_bytes_(size_of(image.dtype)),
        image_step_(image.step(0)),
        steps_{image.step(2), image.step(3)},
        padding_(padding),
        dilation_(dilation),
        side_(side),
        zeros_(most_channels) {}

  void find(const float* first, const TileGrid::Origin& origin, const float** pixels) const {
    const int64_t top = origin.y - padding_[0], left = origin.x - padding_[1];
    for (int64_t i = 0, y = top; i < side_; ++i, y += dilation_[0]) {
      const int64_t row = origin.image * image_step_ + y * steps_[0];
      for (int64_t j = 0, x = left; j < side_; ++j, x += dilation_[1])
        *pixels++ = window_.holds(y, x) ? first + row + x * steps_[1] : zeros_.data();
    }
  }

  // Each tile goes `tile_step` after the one before.
  void transform(Transforms::OfPixels transform, const float* first, Tiles tiles, int64_t channels,
                 Squares<float> to, int64_t run_length, int64_t tile_step) const {
    const float* pixels[kMostPoints];
    for (int64_t i = 0; i < tiles.count; ++i, to.first += tile_step) {
      find(first, tiles.origins[i], pixels);
      transform(pixels, channels, to, run_length);
    }
  }

  // The columns that a tile shares with the one before are left out.
  void ask_for(const void* first, Tiles tiles, int64_t channels, int tile, Lookahead& ahead) const {
    for (const TileGrid::Origin* origin = tiles.origins; origin != tiles.origins + tiles.count; ++origin) {
      const int64_t left = origin->x - padding_[1],
                    shared = origin->x < tile * dilation_[1] ? 0 : side_ - tile;
      for (int64_t i = 0, y = origin->y - padding_[0]; i < side_; ++i, y += dilation_[0])
        for (int64_t j = shared, x = left + j * dilation_[1]; j < side_; ++j, x += dilation_[1])
          if (window_.holds(y, x))
            ahead.add(static_cast<const char*>(first) +
                          (origin->image * image_step_ + y * steps_[0] + x * steps_[1]) * element_bytes_,
                      channels * element_bytes_);
    }
  }

 private:
  Window window_;
  int64_t element_bytes_, image_step_;
  Pair steps_, padding_, dilation_;
  int side_;
  std::vector<float> zeros_;
};

// One point's product, on the micro-kernel. Its sums stay in memory, for the transform that follows.
class PointProduct {
 public:
  struct Operands {
    const float* a;
    int64_t a_row_step, a_depth_step;
    const float* b;  // Panels, each [depth][kPanelWidth].
    int64_t panel_step;
    float* sums;
    int64_t sums_row_step;
  };

  PointProduct() { tile_.runs = &run_, tile_.runs_end = &run_ + 1, tile_.b_step = kPanelWidth; }

  static int64_t calls_for(int64_t rows) { return ceil_div(rows, kFullRows); }

  void multiply(const Operands& at, int64_t rows, int64_t columns, int64_t depth, bool adds,
                Lookahead& ahead) {
    const int64_t vectors = vectors_in(columns), panels = vectors / kTileVectors;
    tile_.a_step = at.a_depth_step,
    tile_.a_is_packed = at.a_row_step == 1 && at.a_depth_step == kPackedRows<float>;
    tile_.panel_step = at.panel_step, tile_.partial_step = at.sums_row_step / kLanes<float>;
    tile_.is_first_block = !adds, run_.length = depth;
    for (int64_t row = 0, count; row < rows; row += count) {
      // Two rows have too few sums to keep the multipliers busy, so the last two tiles share their rows.
      const int64_t left = rows - row;
      count = left <= kFullRows ? left : left <= kFullRows + 2 ? 4 : kFullRows;
      for (int i = 0; i < kFullRows; ++i)
        run_.rows[i] =
            reinterpret_cast<const char*>(at.a + (row + std::min<int64_t>(i, count - 1)) * at.a_row_step);
      const bool fetches_inside = count >= kFullRows - 2 * (tile_.a_step == 1);
      ahead.give_share(tile_.ahead);
      tile_.ahead.start(std::max<int64_t>(1, panels), fetches_inside ? depth / kStepsALine : 0);
      const auto sweep = [&](int64_t first, int64_t panel_count, int64_t width) {
        tile_.b = at.b + first * at.panel_step, tile_.panels = panel_count;
        tile_.partial = reinterpret_cast<Floats*>(at.sums + row * at.sums_row_step + first * kPanelWidth);
        kernel_for_(static_cast<int>(count), static_cast<int>(width), tile_)(tile_);
      };
      if (panels) sweep(0, panels, kTileVectors);
      if (vectors % kTileVectors) sweep(panels, 1, vectors % kTileVectors);
    }
  }

 private:
  Format<float>::KernelChoice kernel_for_ = float32_format().over_packed_b;
  Run run_;
  Tile<float> tile_{};
};

// Writes rows of sums through the epilogue, a panel of columns at a time.
class PanelWriter {
 public:
  PanelWriter(const Epilogue& epilogue, const Ending<float>& ending, bool has_bias, char* out,
              const char* residual, int64_t column_step)
      : column_step_(column_step) {
    set_up(to_, epilogue, ending, has_bias, (residual - out) / size_of(ending.out));
    to_.out = out, to_.columns = groups_;
  }

  // `bias` is null, or has a whole number of vectors.
  void start_panel(int64_t first, int64_t width, const float* bias) {
    for (int64_t i = 0; i < width; ++i) columns_[i].offset = first + i * column_step_;
    vectors_ = static_cast<int>(LaneGroup<float>::cover(columns_, width, false, groups_));
    to_.is_plain = column_step_ == 1 && width % kLanes<float> == 0, to_.bias.by_column = bias;
  }

  // Each row of `sums` is as many vectors as the panel has.
  void write(const Floats* sums, const Place* rows, int64_t count) {
    for (int64_t row = 0; row < count; row += kFullRows) {
      to_.rows = rows + row;
      to_.finish(sums + row * vectors_, static_cast<int>(std::min<int64_t>(kFullRows, count - row)),
                 vectors_);
    }
  }

 private:
  int64_t column_step_;
  Destination<float> to_{};
  Place columns_[kPanelWidth] = {};
  LaneGroup<float> groups_[kTileVectors];
  int vectors_ = 0;
};

// Shares out tasks, in order, among workers that each have `bytes` of the workspace. `work(memory, next)`
// calls next(task) until that is false. A task's result must not depend on its worker.
template <class Work>
void share_tasks(int64_t tasks, int workers, char* workspace, int64_t bytes, const Work& work) {
  std::atomic<int64_t> taken{0};
  parallel_for(workers, workers, [&](int64_t worker) {
    work(workspace + worker * bytes,
         [&](int64_t& task) { return (task = taken.fetch_add(1, std::memory_order_relaxed)) < tasks; });
  });
}

}  // namespace pk::cpu::PK_ISA
