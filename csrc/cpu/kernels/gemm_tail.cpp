#include "cpu/kernels/gemm_tail.h"

#include "cpu/kernels/gemm_prefetch.h"
#include "cpu/kernels/stored.h"
#include "cpu/kernels/vector_math.h"

namespace pk::cpu::PK_ISA {
namespace {

using V = Vec<float>;
constexpr int kWidth = kLanes<float>;
constexpr int kVectors = 2;  // Side by side, so that their additions overlap.

LaneMask lanes_for(int64_t left) {
  return first_lanes(static_cast<int>(std::clamp<int64_t>(left, 0, kWidth)));
}

template <class Stored>
const Stored* shifted(const Stored* place, int64_t bytes) {
  return reinterpret_cast<const Stored*>(reinterpret_cast<const char*>(place) + bytes);
}

// For the moments, the later sums first move to the earlier centre.
void add_to(ChannelSums& total, const ChannelSums& later, Sums kind) {
  if (total.rows == 0) total.centre = later.centre;
  const double move = kind == Sums::Moments && later.rows > 0 ? later.centre - total.centre : 0;
  total.second += move == 0 ? later.second : later.second + move * (2 * later.first + later.rows * move);
  total.first += later.first + later.rows * move;
  total.rows += later.rows;
}

template <class Stored, class Gradient>
void apply_gradient(Stored* row, const Stored* z, int64_t count, const Gradient& gradient) {
  int64_t at = 0;
  for (; at + kWidth <= count; at += kWidth)
    store_stored(row + at, gradient(load_stored(row + at), load_stored(z + at)));
  if (at == count) return;
  const LaneMask lanes = lanes_for(count - at);
  store_stored_lanes(row + at, lanes,
                     gradient(load_stored_lanes(row + at, lanes), load_stored_lanes(z + at, lanes)));
}

// A strip's few rows are added in float32. The moments' centre is its first row, which keeps the variance of
// values far from zero.
template <Sums Kind, class Stored>
void add_columns(const Stored* start, int64_t x_shift, const float* mean, const Place* rows,
                 int64_t row_count, int64_t count, ChannelSums* totals) {
  LaneMask lanes[kVectors];
  V centre[kVectors], first[kVectors] = {}, second[kVectors] = {};
  for (int j = 0; j < kVectors; ++j) {
    lanes[j] = lanes_for(count - j * kWidth);
    centre[j] = Kind == Sums::Centred ? load_stored_lanes(mean + j * kWidth, lanes[j])
                                      : load_stored_lanes(start + rows->offset + j * kWidth, lanes[j]);
    if (Kind == Sums::Moments) centre[j] = select(centre[j] - centre[j] == 0, centre[j], V{});
  }
  for (int64_t i = 0; i < row_count; ++i) {
    PK_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Stored* const place = start + rows[i].offset + j * kWidth;
      const V offset = load_stored_lanes(shifted(place, x_shift), lanes[j]) - centre[j];
      const V a = Kind == Sums::Centred ? load_stored_lanes(place, lanes[j]) : offset;
      first[j] += a, second[j] = multiply_add(a, offset, second[j]);
    }
  }
  for (int64_t at = 0; at < std::min<int64_t>(count, kVectors * kWidth); ++at) {
    const int64_t j = at / kWidth, lane = at % kWidth;
    add_to(totals[at], {static_cast<double>(row_count), centre[j][lane], first[j][lane], second[j][lane]},
           Kind);
  }
}

}  // namespace

TailWork::TailWork(const Epilogue& epilogue, DType dtype, char* const* pointers, size_t inputs,
                   ChannelSums* sums)
    : tail_(epilogue.tail), dtype_(dtype), sums_(sums) {
  if (tail_.has_gradient()) z_shift_ = pointers[epilogue.z_input(inputs)] - pointers[inputs];
  if (tail_.sums != Sums::Centred) return;
  x_shift_ = pointers[epilogue.x_input(inputs)] - pointers[inputs];
  mean_ = reinterpret_cast<const float*>(pointers[epilogue.mean_input(inputs)]);
}

template <class Stored>
void TailWork::finish_as(Stored* start, const Place* rows, int64_t row_count, int64_t first_channel,
                         int64_t channels) const {
  start += first_channel;
  for (int64_t i = 0; i < row_count; ++i) {
    Stored* const row = start + rows[i].offset;
    // The sums go down columns, which the hardware does not fetch ahead.
    for (int64_t at = 0; x_shift_ && at < channels; at += kCacheLine / sizeof(Stored))
      __builtin_prefetch(shifted(row + at, x_shift_), 0, 2);
    if (tail_.gradient_of == Activation::Relu)
      apply_gradient(row, shifted(row, z_shift_), channels,
                     [](V dy, V y) { return select(y <= 0, V{}, dy); });
    if (tail_.gradient_of == Activation::Gelu)
      apply_gradient(row, shifted(row, z_shift_), channels, [](V dy, V x) { return dy * gelu_slope(x); });
  }
  for (int64_t at = 0; tail_.has_sums() && at < channels; at += kVectors * kWidth) {
    ChannelSums* const totals = sums_ + first_channel + at;
    mean_ ? add_columns<Sums::Centred>(start + at, x_shift_, mean_ + first_channel + at, rows, row_count,
                                       channels - at, totals)
          : add_columns<Sums::Moments>(start + at, 0, nullptr, rows, row_count, channels - at, totals);
  }
}

void TailWork::finish_strip(char* start, const Place* rows, int64_t row_count, int64_t first_channel,
                            int64_t channels) const {
  const auto finish = [&](auto* typed) {
    // Rows are summed in float32, so taking more at once would lose digits.
    for (int64_t row = 0; row < row_count; row += kStripRows)
      finish_as(typed, rows + row, std::min<int64_t>(kStripRows, row_count - row), first_channel, channels);
  };
  if (dtype_ == DType::Float16) return finish(reinterpret_cast<Float16*>(start));
  if (dtype_ == DType::BFloat16) return finish(reinterpret_cast<BFloat16*>(start));
  finish(reinterpret_cast<float*>(start));
}

void finish_sums(Sums kind, const ChannelSums* sums, int64_t shares, int64_t channels, char* const* results) {
  for (int64_t channel = 0; channel < channels; ++channel) {
    ChannelSums total{};
    for (int64_t share = 0; share < shares; ++share) add_to(total, sums[share * channels + channel], kind);
    if (kind == Sums::Moments) {
      const double shift = total.first / total.rows, variance = total.second / total.rows - shift * shift;
      total.first = total.centre + shift, total.second = variance < 0 ? 0 : variance;
    }
    reinterpret_cast<float*>(results[0])[channel] = static_cast<float>(total.first);
    reinterpret_cast<float*>(results[1])[channel] = static_cast<float>(total.second);
  }
}

}  // namespace pk::cpu::PK_ISA
