// A convolution or its data gradient by Winograd's algorithm. A worker takes a block of tiles:
//
//   transform the tiles' inputs
//   for each block of columns:
//     for each block of channels:     transform its filters, unless that was done first
//       for each point:               tiles x channels x columns, on the micro-kernel
//     transform the sums back, and write them through the epilogue
//
// All but the filters stays in the worker's own part of the workspace, which is about the size of its cache.
// With few tiles, reading the filters bounds the speed, and their transform is four times as large as they
// are. So then it is made a block at a time, and never reaches memory.
#pragma once

#include "cpu/kernels/gemm_tail.h"
#include "cpu/kernels/winograd_filters.h"

namespace pk::cpu::PK_ISA {

class WinogradLaunch final : public Launch {
 public:
  // A bias is contiguous float32.
  WinogradLaunch(const Conv& conv, const Tensors& inputs, const Tensor& out, const WinogradTiling& tiling)
      : tiling_(tiling),
        transforms_(Transforms::for_tile(tiling.grid.tile)),
        reader_(inputs[0], tiling.grid.tile + 2, padding_of(conv), conv.dilation, tiling.other_channels),
        out_tiles_(out, tiling.grid.tile, {0, 0}, conv.dilation, 0),
        filters_(conv, inputs[1], tiling),
        epilogue_(conv.epilogue),
        ending_(ending_for<float>(DType::Float32, out.dtype, DType::Float32)),
        out_steps_{out.step(0), out.step(1), out.step(2), out.step(3)},
        out_index_(inputs.size()),
        input_step_(point_step_for(tiling.block_tiles() * tiling.block_channels)),
        filter_step_(point_step_for(tiling.block_channels * kPanelWidth)),
        sums_step_(point_step_for(tiling.block_tiles() * tiling.block_columns)) {
    BumpAllocator sizing;
    take_memory(sizing);
    worker_bytes_ = round_up(sizing.used(), kWorkspaceAlignment);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    run_with_residual(pointers, pointers[out_index_], workspace, stream);
  }

  void run_with_residual(char* const* pointers, const char* residual, char* workspace,
                         const Stream&) const override {
    ChannelSums* const sums = reinterpret_cast<ChannelSums*>(workspace);
    std::fill_n(sums, tiling_.tile_parts * summed_channels(), ChannelSums{});
    workspace += sums_bytes();
    const float* const transformed = transformed_filters(pointers[1], workspace);
    share_tasks(tiling_.tasks(), tiling_.threads, workspace, worker_bytes_,
                [&](char* memory, const auto& next) {
                  Worker worker(*this, pointers, residual, transformed, sums, memory);
                  for (int64_t task; next(task);) worker.run(task);
                });
    if (epilogue_.tail.has_sums())
      finish_sums(epilogue_.tail.sums, sums, tiling_.tile_parts, summed_channels(),
                  pointers + out_index_ + 1);
  }

  const WeightPacker* packer() const override { return filters_.is_packed() ? &filters_ : nullptr; }
  bool takes_residual() const override { return true; }
  int64_t workspace_bytes() const override {
    return sums_bytes() + tiling_.threads * worker_bytes_ +
           (filters_.is_packed() ? 0 : filters_.transformed_bytes());
  }
  std::string kernel() const override { return tiling_.describe(); }

 private:
  // The tiles of out that are written together: a whole number of the epilogue's rows.
  static constexpr int kTilesAStrip = 3, kStripPixels = kTilesAStrip * FourByFour::kTile * FourByFour::kTile;

  struct Memory {
    Tiles tiles, next_tiles;
    float* inputs;   // [block of channels][point][tile][channel]
    float* filters;  // [panel][point][channel][panel width]
    float* sums;     // [point][tile][column]
    WinogradFilters::Scratch gathered;
  };

  // A data gradient is a convolution that pads by what the forward one did not.
  static Pair padding_of(const Conv& conv) {
    if (conv.kind == ConvKind::Forward) return conv.padding;
    return {2 * conv.dilation[0] - conv.padding[0], 2 * conv.dilation[1] - conv.padding[1]};
  }

  // A tail's sums are kept for each part of the tiles.
  int64_t summed_channels() const { return epilogue_.tail.has_sums() ? tiling_.groups * tiling_.columns : 0; }
  int64_t sums_bytes() const {
    return round_up(tiling_.tile_parts * summed_channels() * sizeof(ChannelSums), kWorkspaceAlignment);
  }

  Memory take_memory(BumpAllocator& allocator) const {
    const int64_t points = transforms_.points;
    const int64_t panels = tiling_.transforms_filters_first ? 0 : tiling_.block_columns / kPanelWidth;
    return {{allocator.take<TileGrid::Origin>(tiling_.block_tiles()), 0},
            {allocator.take<TileGrid::Origin>(tiling_.block_tiles()), 0},
            allocator.take<float>(ceil_div(tiling_.other_channels, tiling_.block_channels) * points *
                                  input_step_),
            allocator.take<float>(panels * points * filter_step_),
            allocator.take<float>(points * sums_step_),
            filters_.take_scratch(allocator)};
  }

  // Null unless all are transformed first.
  const float* transformed_filters(const char* weights, char* workspace) const {
    if (!tiling_.transforms_filters_first) return nullptr;
    if (filters_.is_packed()) return reinterpret_cast<const float*>(weights + filters_.moved_bytes());
    float* const all = reinterpret_cast<float*>(workspace + tiling_.threads * worker_bytes_);
    share_tasks(filters_.panels(), tiling_.threads, workspace, worker_bytes_,
                [&](char* memory, const auto& next) {
                  BumpAllocator allocator(memory);
                  const WinogradFilters::Scratch scratch = take_memory(allocator).gathered;
                  for (int64_t panel; next(panel);)
                    for (Range block = channels_from(0); block.size() > 0; block = channels_from(block.end))
                      filters_.transform(weights, panel, block,
                                         all + panel * filters_.panel_step() + block.first * kPanelWidth,
                                         filters_.point_step(), scratch);
                });
    return all;
  }

  Range channels_from(int64_t first) const {
    return Range{0, tiling_.other_channels}.piece(first, tiling_.block_channels);
  }

  class Worker {
   public:
    Worker(const WinogradLaunch& launch, char* const* pointers, const char* residual,
           const float* transformed, ChannelSums* sums, char* memory)
        : launch_(launch),
          tiling_(launch.tiling_),
          pointers_(pointers),
          bias_(launch.epilogue_.has_bias(launch.out_index_) ? reinterpret_cast<const float*>(pointers[2])
                                                             : nullptr),
          transformed_(transformed),
          out_(pointers[launch.out_index_]),
          residual_(residual),
          sums_(sums),
          writer_(launch.epilogue_, launch.ending_, bias_, out_, residual, launch.out_steps_[1]) {
      BumpAllocator allocator(memory);
      memory_ = launch.take_memory(allocator);
    }

    void run(int64_t task) {
      const int64_t part = task / tiling_.column_parts % tiling_.tile_parts;
      if (launch_.epilogue_.tail.exists())
        tail_.emplace(launch_.epilogue_, launch_.ending_.out, pointers_, launch_.out_index_,
                      sums_ + part * launch_.summed_channels());
      const Range blocks = even_part(tiling_.tile_blocks, tiling_.tile_parts, part);
      const Range column_blocks =
          even_part(tiling_.column_blocks(), tiling_.column_parts, task % tiling_.column_parts);
      for (int64_t block = blocks.first; block < blocks.end; ++block) {
        transform_inputs(task / tiling_.column_parts / tiling_.tile_parts, block);
        for (int64_t index = column_blocks.first; index < column_blocks.end; ++index) {
          const Range columns =
              Range{0, tiling_.columns}.piece(index * tiling_.block_columns, tiling_.block_columns);
          const bool ends_block = index + 1 == column_blocks.end && block + 1 < blocks.end;
          for (Range channels = launch_.channels_from(0); channels.size() > 0;
               channels = launch_.channels_from(channels.end)) {
            look_ahead(columns, channels, ends_block);
            multiply(columns, channels);
          }
          for (int64_t tile = 0; tile < memory_.tiles.count; tile += kTilesAStrip)
            finish(Range{0, memory_.tiles.count}.piece(tile, kTilesAStrip), columns);
        }
      }
    }

   private:
    const float* group_image() const {
      return reinterpret_cast<const float*>(pointers_[0]) + group_ * tiling_.other_channels;
    }
    int64_t panel_at(int64_t column) const {
      return group_ * ceil_div(tiling_.columns, kPanelWidth) + column / kPanelWidth;
    }

    // A worker often takes other columns of the same tiles next.
    void transform_inputs(int64_t group, int64_t block) {
      if (group == group_ && block == block_) return;
      group_ = group, block_ = block;
      memory_.tiles.take(tiling_, block);
      launch_.reader_.transform(
          launch_.transforms_.input, group_image(), memory_.tiles, tiling_.other_channels,
          {memory_.inputs, launch_.input_step_, launch_.transforms_.points * launch_.input_step_},
          tiling_.block_channels, tiling_.block_channels);
    }

    // Asks for what follows these products: the next filters, these columns of out, and the next block's
    // inputs.
    void look_ahead(Range columns, Range channels, bool ends_block) {
      const bool is_last = channels.end == tiling_.other_channels;
      const int tile = tiling_.grid.tile;
      ahead_.clear();
      // Where threads take blocks of columns in turn, this one will probably get that many later.
      const int64_t skipped = !is_last ? 0 : tiling_.column_parts > 1 ? tiling_.threads : 1;
      const Range next = Range{0, tiling_.columns}.piece(columns.first + skipped * tiling_.block_columns,
                                                         tiling_.block_columns);
      if (!transformed_ && next.size() > 0)
        launch_.filters_.ask_for(pointers_[1], panel_at(next.first), next.size(),
                                 launch_.channels_from(is_last ? 0 : channels.end), ahead_);
      if (is_last && launch_.out_steps_[1] == 1) {
        const int64_t offset = (group_ * tiling_.columns + columns.first) * size_of(launch_.ending_.out);
        const auto ask_for = [&](const char* like_out) {
          launch_.out_tiles_.ask_for(like_out + offset, memory_.tiles, columns.size(), tile, ahead_);
        };
        const Epilogue& epilogue = launch_.epilogue_;
        ask_for(out_);
        if (residual_ != out_) ask_for(residual_);
        if (epilogue.tail.has_gradient()) ask_for(pointers_[epilogue.z_input(launch_.out_index_)]);
        if (epilogue.tail.sums == Sums::Centred) ask_for(pointers_[epilogue.x_input(launch_.out_index_)]);
      }
      if (is_last && ends_block) {
        memory_.next_tiles.take(tiling_, block_ + 1);
        launch_.reader_.ask_for(group_image(), memory_.next_tiles, tiling_.other_channels, tile, ahead_);
      }
      ahead_.cut_into(launch_.transforms_.points * PointProduct::calls_for(memory_.tiles.count));
    }

    void multiply(Range columns, Range channels) {
      const WinogradFilters& filters = launch_.filters_;
      const int64_t points = launch_.transforms_.points, first_panel = panel_at(columns.first);
      const int64_t filter_step = transformed_ ? filters.point_step() : launch_.filter_step_;
      PointProduct::Operands at{
          memory_.inputs + channels.first / tiling_.block_channels * points * launch_.input_step_,
          tiling_.block_channels,
          1,
          transformed_ ? transformed_ + first_panel * filters.panel_step() + channels.first * kPanelWidth
                       : memory_.filters,
          points * filter_step,
          memory_.sums,
          tiling_.block_columns};
      for (int64_t panel = 0; !transformed_ && panel * kPanelWidth < columns.size(); ++panel)
        filters.transform(pointers_[1], first_panel + panel, channels,
                          memory_.filters + panel * at.panel_step, filter_step, memory_.gathered);
      for (int64_t point = 0; point < points; ++point) {
        product_.multiply(at, memory_.tiles.count, columns.size(), channels.size(), channels.first > 0,
                          ahead_);
        at.a += launch_.input_step_, at.b += filter_step, at.sums += launch_.sums_step_;
      }
    }

    void finish(Range tiles, Range columns) {
      const TileGrid& grid = tiling_.grid;
      const int64_t* const steps = launch_.out_steps_;
      const int64_t area = grid.tile * grid.tile;
      Place rows[kStripPixels];
      int64_t sources[kStripPixels], count = 0;  // Of the pixels that are inside the image.
      for (int64_t tile = 0; tile < tiles.size(); ++tile) {
        const auto [image, top, left] = memory_.tiles.origins[tiles.first + tile];
        for (int64_t i = 0, y = top; i < grid.tile && y < grid.size[0]; ++i, y += grid.dilation[0]) {
          for (int64_t j = 0, x = left; j < grid.tile && x < grid.size[1]; ++j, x += grid.dilation[1]) {
            rows[count].offset = image * steps[0] + y * steps[2] + x * steps[3];
            sources[count++] = tile * area + i * grid.tile + j;
          }
        }
      }
      for (int64_t column = columns.first; column < columns.end; column += kPanelWidth) {
        const int64_t width = columns.piece(column, kPanelWidth).size(), vectors = vectors_in(width);
        const int64_t channel = group_ * tiling_.columns + column, pixel_step = vectors * kLanes<float>;
        Floats pixels[kStripPixels * kTileVectors];
        launch_.transforms_.output(
            {memory_.sums + tiles.first * tiling_.block_columns + column - columns.first, launch_.sums_step_,
             tiling_.block_columns},
            {reinterpret_cast<float*>(pixels), pixel_step, area * pixel_step}, tiles.size(), vectors);
        for (int64_t row = 0; count < tiles.size() * area && row < count; ++row)
          for (int64_t i = 0; i < vectors; ++i)
            pixels[row * vectors + i] = pixels[sources[row] * vectors + i];
        float bias[kPanelWidth] = {};
        if (bias_) std::copy_n(bias_ + channel, width, bias);
        writer_.start_panel(channel * steps[1], width, bias_ ? bias : nullptr);
        writer_.write(pixels, rows, count);
      }
      if (tail_ && count > 0)
        tail_->finish_strip(out_, rows, count, group_ * tiling_.columns + columns.first, columns.size());
    }

    const WinogradLaunch& launch_;
    const WinogradTiling& tiling_;
    char* const* pointers_;
    const float *bias_, *transformed_;
    char* out_;
    const char* residual_;
    ChannelSums* sums_;
    std::optional<TailWork> tail_;
    Memory memory_;
    Lookahead ahead_;
    PointProduct product_;
    PanelWriter writer_;
    int64_t group_ = -1, block_ = -1;  // Whose inputs are transformed.
  };

  WinogradTiling tiling_;
  Transforms transforms_;
  TileReader reader_, out_tiles_;
  WinogradFilters filters_;
  Epilogue epilogue_;
  Ending<float> ending_;
  int64_t out_steps_[4];
  size_t out_index_;
  int64_t input_step_, filter_step_, sums_step_;  // From one point to the next.
  int64_t worker_bytes_;
};

}  // namespace pk::cpu::PK_ISA
