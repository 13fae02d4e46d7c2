// A filter gradient by Winograd's algorithm. A worker takes a block of x's channels, which are the columns:
//
//   for each block of tiles:          transform those channels of x
//     for each strip of dy's channels:    transform it
//       for each point:                   strip x tiles x columns, on the micro-kernel
//       transform the sums back, and add them to the taps' totals
//
// Transforming back after each block keeps the sums in the cache, and the totals a quarter of their size.
#pragma once

#include "cpu/kernels/winograd_parts.h"

namespace pk::cpu::PK_ISA {

class WinogradFilterGradient final : public Launch {
 public:
  WinogradFilterGradient(const Conv& conv, const Tensors& inputs, const Tensor& dw,
                         const WinogradTiling& tiling)
      : tiling_(tiling),
        transforms_(Transforms::for_tile(tiling.grid.tile)),
        dy_(inputs[0], tiling.grid.tile, {0, 0}, conv.dilation, tiling.block_channels),
        x_(inputs[1], tiling.grid.tile + 2, conv.padding, conv.dilation, tiling.block_columns),
        epilogue_(conv.epilogue),
        ending_(ending_for<float>(DType::Float32, dw.dtype, DType::Float32)),
        dw_steps_{dw.step(0), dw.step(1), dw.step(2), dw.step(3)},
        x_step_(point_step_for(tiling.block_tiles() * tiling.block_columns)),
        dy_step_(point_step_for(tiling.block_tiles() * tiling.block_channels)),
        sums_step_(point_step_for(tiling.block_channels * tiling.block_columns)),
        totals_size_(tiling.tile_blocks > 1 ? tiling.other_channels * kTaps * tiling.block_columns : 0) {
    BumpAllocator sizing;
    take_memory(sizing);
    worker_bytes_ = round_up(sizing.used(), kWorkspaceAlignment);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    run_with_residual(pointers, pointers[2], workspace, stream);
  }

  void run_with_residual(char* const* pointers, const char* residual, char* workspace,
                         const Stream&) const override {
    float* const parts = reinterpret_cast<float*>(workspace + tiling_.threads * worker_bytes_);
    share_tasks(tiling_.tasks(), tiling_.threads, workspace, worker_bytes_,
                [&](char* bytes, const auto& next) {
                  BumpAllocator allocator(bytes);
                  Memory memory = take_memory(allocator);
                  PanelWriter writer(epilogue_, ending_, false, pointers[2], residual, dw_steps_[1]);
                  for (int64_t task; next(task);) {
                    if (tiling_.tile_parts > 1) memory.totals = parts + task * totals_size_;
                    multiply(pointers, block_at(task / tiling_.tile_parts), task % tiling_.tile_parts, memory,
                             writer);
                  }
                });
    if (tiling_.tile_parts == 1) return;
    const int64_t filters = tiling_.other_channels;
    parallel_ranges(tiling_.tasks() / tiling_.tile_parts * filters, tiling_.threads,
                    [&](int64_t first, int64_t end) {
                      PanelWriter writer(epilogue_, ending_, false, pointers[2], residual, dw_steps_[1]);
                      for (int64_t at = first; at < end; ++at)
                        add_parts(block_at(at / filters), at % filters,
                                  parts + at / filters * tiling_.tile_parts * totals_size_, writer);
                    });
  }

  bool takes_residual() const override { return true; }
  int64_t workspace_bytes() const override {
    return tiling_.threads * worker_bytes_ +
           (tiling_.tile_parts > 1) * tiling_.tasks() * totals_size_ * sizeof(float);
  }
  std::string kernel() const override { return tiling_.describe(); }

 private:
  // Filters that are written together: a whole number of the epilogue's rows.
  static constexpr int kFiltersAtOnce = 4;

  static_assert(kStripRows % kLanes<float> == 0, "a strip of dy is transformed in whole vectors");

  struct Memory {
    Tiles tiles, next_tiles;
    float* x;       // [point][panel][tile][panel width]
    float* dy;      // [point][tile][filter]
    float* sums;    // [point][filter][column]
    float* totals;  // [panel][filter][tap][panel width]
  };

  struct Block {
    int64_t group;
    Range columns;
  };

  Block block_at(int64_t index) const {
    const int64_t first = index % tiling_.column_blocks() * tiling_.block_columns;
    return {index / tiling_.column_blocks(), Range{0, tiling_.columns}.piece(first, tiling_.block_columns)};
  }

  Memory take_memory(BumpAllocator& allocator) const {
    const int64_t points = transforms_.points;
    return {{allocator.take<TileGrid::Origin>(tiling_.block_tiles()), 0},
            {allocator.take<TileGrid::Origin>(tiling_.block_tiles()), 0},
            allocator.take<float>(points * x_step_),
            allocator.take<float>(points * dy_step_),
            allocator.take<float>(points * sums_step_),
            allocator.take<float>(tiling_.tile_parts > 1 ? 0 : totals_size_)};
  }

  // Of one filter's totals, in the panel that starts `column` into its block.
  int64_t totals_offset(int64_t column, int64_t filter, int64_t vectors) const {
    return (column * tiling_.other_channels + filter * vectors * kLanes<float>)*kTaps;
  }

  void multiply(char* const* pointers, const Block& block, int64_t part, Memory& memory,
                PanelWriter& writer) const {
    const float* const dy =
        reinterpret_cast<const float*>(pointers[0]) + block.group * tiling_.other_channels;
    const float* const x =
        reinterpret_cast<const float*>(pointers[1]) + block.group * tiling_.columns + block.columns.first;
    const int64_t strip = tiling_.block_channels, panel_step = tiling_.block_tiles() * kPanelWidth;
    const Range blocks = even_part(tiling_.tile_blocks, tiling_.tile_parts, part),
                all{0, tiling_.other_channels};
    const int tile = tiling_.grid.tile;
    PointProduct product;
    Lookahead ahead;
    for (int64_t index = blocks.first; index < blocks.end; ++index) {
      const bool is_last = index + 1 == blocks.end, writes = is_last && tiling_.tile_parts == 1;
      memory.tiles.take(tiling_, index);
      x_.transform(transforms_.input, x, memory.tiles, block.columns.size(), {memory.x, x_step_, panel_step},
                   kPanelWidth, kPanelWidth);
      for (Range filters = all.piece(0, strip); filters.size() > 0; filters = all.piece(filters.end, strip)) {
        dy_.transform(transforms_.output_gradient, dy + filters.first, memory.tiles, filters.size(),
                      {memory.dy, dy_step_, 0}, strip, strip);
        ahead.clear();
        if (writes) ask_for_dw(pointers[2], block, filters, ahead);
        if (filters.end < all.end) {
          dy_.ask_for(dy + filters.end, memory.tiles, all.piece(filters.end, strip).size(), tile, ahead);
        } else if (!is_last) {
          memory.next_tiles.take(tiling_, index + 1);
          x_.ask_for(x, memory.next_tiles, block.columns.size(), tile, ahead);
        }
        ahead.cut_into(transforms_.points * PointProduct::calls_for(filters.size()));
        for (int64_t point = 0; point < transforms_.points; ++point)
          product.multiply({memory.dy + point * dy_step_, 1, strip, memory.x + point * x_step_, panel_step,
                            memory.sums + point * sums_step_, tiling_.block_columns},
                           filters.size(), block.columns.size(), memory.tiles.count, false, ahead);
        add_taps(block, filters, memory, index > blocks.first, writes ? &writer : nullptr);
      }
    }
  }

  int64_t dw_offset(const Block& block, int64_t filter, int tap) const {
    return (block.group * tiling_.other_channels + filter) * dw_steps_[0] + tap / 3 * dw_steps_[2] +
           tap % 3 * dw_steps_[3];
  }

  // Where its channels are innermost, or its taps are.
  void ask_for_dw(const char* dw, const Block& block, Range filters, Lookahead& ahead) const {
    const int64_t step = dw_steps_[1], bytes = size_of(ending_.out);
    if (step != 1 && step != kTaps) return;
    for (int64_t filter = filters.first; filter < filters.end; ++filter)
      for (int tap = 0; tap < kTaps / step; ++tap)
        ahead.add(dw + (dw_offset(block, filter, tap) + block.columns.first * step) * bytes,
                  block.columns.size() * step * bytes);
  }

  // With a writer, the totals are complete, and go to dw.
  void add_taps(const Block& block, Range filters, const Memory& memory, bool has_totals,
                PanelWriter* writer) const {
    for (int64_t first = filters.first; first < filters.end; first += kFiltersAtOnce) {
      const Range some = filters.piece(first, kFiltersAtOnce);
      for (int64_t column = 0; column < block.columns.size(); column += kPanelWidth) {
        const int64_t vectors = vectors_in(std::min<int64_t>(kPanelWidth, block.columns.size() - column));
        const int64_t count = some.size() * kTaps * vectors, tap_step = vectors * kLanes<float>;
        Floats taps[kFiltersAtOnce * kTaps * kTileVectors];
        transforms_.filter_gradient({memory.sums + (first - filters.first) * tiling_.block_columns + column,
                                     sums_step_, tiling_.block_columns},
                                    {reinterpret_cast<float*>(taps), tap_step, kTaps * tap_step}, some.size(),
                                    vectors);
        if (totals_size_) {
          Floats* const totals =
              reinterpret_cast<Floats*>(memory.totals + totals_offset(column, first, vectors));
          for (int64_t i = 0; i < count; ++i)
            totals[i] = taps[i] = has_totals ? totals[i] + taps[i] : taps[i];
        }
        if (writer) write(block, some, column, taps, *writer);
      }
    }
  }

  void add_parts(const Block& block, int64_t filter, const float* parts, PanelWriter& writer) const {
    for (int64_t column = 0; column < block.columns.size(); column += kPanelWidth) {
      const int64_t vectors = vectors_in(std::min<int64_t>(kPanelWidth, block.columns.size() - column));
      Floats taps[kTaps * kTileVectors] = {};
      for (int64_t part = 0; part < tiling_.tile_parts; ++part) {
        const float* const totals = parts + part * totals_size_ + totals_offset(column, filter, vectors);
        for (int64_t i = 0; i < kTaps * vectors; ++i) taps[i] += load(totals + i * kLanes<float>);
      }
      write(block, {filter, filter + 1}, column, taps, writer);
    }
  }

  void write(const Block& block, Range filters, int64_t column, const Floats* taps,
             PanelWriter& writer) const {
    Place rows[kFiltersAtOnce * kTaps], *row = rows;
    for (int64_t filter = filters.first; filter < filters.end; ++filter)
      for (int tap = 0; tap < kTaps; ++tap) row++->offset = dw_offset(block, filter, tap);
    const Range panel = block.columns.piece(block.columns.first + column, kPanelWidth);
    writer.start_panel(panel.first * dw_steps_[1], panel.size(), nullptr);
    writer.write(taps, rows, row - rows);
  }

  WinogradTiling tiling_;
  Transforms transforms_;
  TileReader dy_, x_;
  Epilogue epilogue_;
  Ending<float> ending_;
  int64_t dw_steps_[4];
  int64_t x_step_, dy_step_, sums_step_;  // From one point to the next.
  int64_t totals_size_;                   // Of one task. With a single block of tiles there are none.
  int64_t worker_bytes_;
};

}  // namespace pk::cpu::PK_ISA
