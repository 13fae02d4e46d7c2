// The filters of a convolution or its data gradient, as the panels that Winograd's products read.
//
// Constant filters are packed as [group][panel][channel][tap][panel width]. If all are transformed before the
// products, [group][panel][point][channel][panel width] follows. The first part is what a saved plan needs.
#pragma once

#include "cpu/kernels/winograd_parts.h"

namespace pk::cpu::PK_ISA {

class WinogradFilters final : public WeightPacker {
 public:
  // Room to gather one block's taps.
  struct Scratch {
    float* taps;
    Place* along;
    LaneGroup<float>* groups;
  };

  WinogradFilters(const Conv& conv, const Tensor& w, const WinogradTiling& tiling)
      : tiling_(tiling),
        transforms_(Transforms::for_tile(tiling.grid.tile)),
        pack_((w.dtype == DType::Float32 ? float32_format() : widening_format(w.dtype)).pack_b),
        is_turned_(conv.kind == ConvKind::BackwardData),
        is_packed_(packs_filters(conv, w)),
        element_bytes_(size_of(w.dtype)),
        group_step_(w.step(0) * (w.shape[0] / conv.groups)),
        column_step_(w.step(is_turned_)),
        channel_step_(w.step(!is_turned_)),
        panels_(ceil_div(tiling.columns, kPanelWidth)),
        point_step_(point_step_for(tiling.other_channels * kPanelWidth)) {
    for (int tap = 0; tap < kTaps; ++tap) tap_offsets_[tap] = tap / 3 * w.step(2) + tap % 3 * w.step(3);
    for (int i = 0; i < kPanelWidth; ++i) across_[i] = {i * column_step_, 0, 0};
  }

  bool is_packed() const { return is_packed_; }
  int64_t panels() const { return tiling_.groups * panels_; }
  // Of all the transformed filters.
  int64_t point_step() const { return point_step_; }
  int64_t panel_step() const { return transforms_.points * point_step_; }
  int64_t transformed_bytes() const {
    return tiling_.transforms_filters_first * panels() * panel_step() * sizeof(float);
  }

  int64_t moved_bytes() const override {
    return panels() * tiling_.other_channels * kChannelStep * sizeof(float);
  }
  int64_t packed_bytes() const override { return moved_bytes() + transformed_bytes(); }

  void pack(const char* weights, char* packed) const override {
    float* to = reinterpret_cast<float*>(packed);
    for (int64_t panel = 0; panel < panels(); ++panel) {
      for (int64_t channel = 0; channel < tiling_.other_channels; ++channel) {
        const float* const from = reinterpret_cast<const float*>(source(weights, panel, channel));
        for (const int64_t tap : tap_offsets_)
          for (int64_t i = 0, width = width_of(panel); i < kPanelWidth; ++i)
            *to++ = i < width ? from[tap + i * column_step_] : 0;
      }
    }
    if (!tiling_.transforms_filters_first) return;
    std::fill_n(to, panels() * panel_step(), 0.0f);
    for (int64_t panel = 0; panel < panels(); ++panel)
      transform(packed, panel, {0, tiling_.other_channels}, to + panel * panel_step(), point_step_, {});
  }

  Scratch take_scratch(BumpAllocator& allocator) const {
    const int64_t depth = is_packed_ ? 0 : kTaps * tiling_.block_channels;
    return {allocator.take<float>(depth * kPanelWidth), allocator.take<Place>(depth),
            allocator.take<LaneGroup<float>>(vectors_in(depth) + kTileVectors)};
  }

  // Panels count on through the groups. Unless `weights` are packed, `channels` are at most one block.
  void transform(const char* weights, int64_t panel, Range channels, float* to, int64_t point_step,
                 const Scratch& scratch) const {
    Squares<const float> taps = is_packed_ ? Squares<const float>{packed_at(weights, panel, channels.first),
                                                                  kPanelWidth, kChannelStep}
                                           : gather(weights, panel, channels, scratch);
    if (is_turned_) taps.first += (kTaps - 1) * taps.element_step, taps.element_step *= -1;
    transforms_.filter(taps, {to, point_step, kPanelWidth}, channels.size(), vectors_in(width_of(panel)));
  }

  // For what `transform` will read of some columns, which start at `panel`.
  void ask_for(const char* weights, int64_t panel, int64_t columns, Range channels, Lookahead& ahead) const {
    for (int64_t i = 0; is_packed_ && i * kPanelWidth < columns; ++i)
      ahead.add(packed_at(weights, panel + i, channels.first),
                channels.size() * kChannelStep * sizeof(float));
    const auto [inner, outer] = std::minmax(channel_step_, column_step_);
    if (is_packed_ || (inner != 1 && inner != kTaps)) return;
    const char* const first = source(weights, panel, channels.first);
    const int64_t length = inner == channel_step_ ? channels.size() : columns;
    for (int64_t line = 0; line < channels.size() + columns - length; ++line)
      for (int tap = 0; tap < kTaps / inner; ++tap)
        ahead.add(first + (line * outer + tap_offsets_[tap]) * element_bytes_,
                  length * inner * element_bytes_);
  }

 private:
  static constexpr int64_t kChannelStep = kTaps * kPanelWidth;

  int64_t width_of(int64_t panel) const {
    return std::min<int64_t>(kPanelWidth, tiling_.columns - panel % panels_ * kPanelWidth);
  }
  const char* source(const char* weights, int64_t panel, int64_t channel) const {
    return weights + (panel / panels_ * group_step_ + panel % panels_ * kPanelWidth * column_step_ +
                      channel * channel_step_) *
                         element_bytes_;
  }
  const float* packed_at(const char* packed, int64_t panel, int64_t channel) const {
    return reinterpret_cast<const float*>(packed) + (panel * tiling_.other_channels + channel) * kChannelStep;
  }

  // Copies a block into a panel, in the order in which memory has its channels and taps.
  Squares<const float> gather(const char* weights, int64_t panel, Range channels,
                              const Scratch& scratch) const {
    const int64_t count = channels.size(), depth = kTaps * count;
    const int64_t tap_rows = channel_step_ == 1 ? count : 1, channel_rows = channel_step_ == 1 ? 1 : kTaps;
    for (int tap = 0; tap < kTaps; ++tap)
      for (int64_t channel = 0; channel < count; ++channel)
        scratch.along[tap * tap_rows + channel * channel_rows] = {tap_offsets_[tap] + channel * channel_step_,
                                                                  0, 0};
    const bool runs_along = column_step_ != 1 && scratch.along[1].offset == 1;
    pack_(runs_along ? Fetch::Transposed : Fetch::Copied, {source(weights, panel, channels.first),
                                                           {},
                                                           across_,
                                                           width_of(panel),
                                                           scratch.along,
                                                           depth,
                                                           depth,
                                                           scratch.taps,
                                                           kPanelWidth,
                                                           scratch.groups,
                                                           column_step_ == 1});
    return {scratch.taps, tap_rows * kPanelWidth, channel_rows * kPanelWidth};
  }

  WinogradTiling tiling_;
  Transforms transforms_;
  void (*pack_)(Fetch, const PackJob<float>&);
  bool is_turned_;  // A data gradient swaps the two kinds of channel, and reverses the taps.
  bool is_packed_;
  int64_t element_bytes_, group_step_, column_step_, channel_step_;
  int64_t panels_, point_step_;
  int64_t tap_offsets_[kTaps];
  Place across_[kPanelWidth];
};

}  // namespace pk::cpu::PK_ISA
