#include "cuda/launches/tensor_maps.h"

#include <numeric>

#include "cuda/launches/nest.h"
#include "cuda/launches/product_arguments.h"
#include "cuda/runtime/driver.h"

namespace pk::cuda {
namespace {

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));

constexpr int64_t kElementBytes = 2;
constexpr int64_t kLongestAxis = 1 << 30, kLongestStride = int64_t{1} << 40;
// The limits of im2col mode on two sides.
constexpr int64_t kFurthestCorner = 127, kFurthestTap = 255, kLongestPixelStep = 8;

// One side of an image, and the window's travel along it. Positions are in pixels.
struct ImageSide {
  int64_t extent = 1, stride = 0, first = 0;
  int64_t pixels = 1, pixel_step = 1, taps = 1, tap_step = 0;

  int64_t tap_reach() const { return (taps - 1) * tap_step; }
  int64_t lower_corner() const { return first + std::min<int64_t>(0, tap_reach()); }
  int64_t upper_corner() const { return lower_corner() + (pixels - 1) * pixel_step - (extent - 1); }

  bool suits_tma() const {
    return std::max(std::abs(lower_corner()), std::abs(upper_corner())) <= kFurthestCorner &&
           std::abs(tap_reach()) <= kFurthestTap && pixel_step > 0 && pixel_step <= kLongestPixelStep;
  }
};

Level take_inner(Axis& axis) {
  const Level inner = level_of(axis, 0);
  if (!axis.empty()) axis.erase(axis.size() - 1);
  return inner;
}

// With padding, each level says which side it moves along. This takes those that move along `which`.
std::optional<ImageSide> padded_side(Role role, int64_t Place::* which, int64_t first, int64_t extent,
                                     Axis& pixels, Axis& taps) {
  ImageSide side{extent, 0, first};
  const auto take = [&](Axis& axis, int64_t& count, int64_t& step) {
    if (level_of(axis, 0).step[role].*which == 0) return;
    const Level level = take_inner(axis);
    count = level.size, step = level.step[role].*which, side.stride = level.step[role].offset / step;
  };
  take(pixels, side.pixels, side.pixel_step);
  take(taps, side.taps, side.tap_step);
  if (side.pixels > 1 || side.taps > 1) return side;
  return first >= 0 && first < extent ? std::optional(ImageSide{}) : std::nullopt;
}

// With no padding, any image will do that has the same elements in the same places. This takes a level of
// pixels, and one of taps too if TMA can reach that far.
ImageSide unpadded_side(Role role, Axis& pixels, Axis& taps) {
  const Level pixel = take_inner(pixels), tap = level_of(taps, 0);
  const int64_t pixel_stride = pixel.step[role].offset, tap_stride = tap.step[role].offset;
  const ImageSide plain{pixel.size, pixel_stride, 0, pixel.size};
  if (tap_stride == 0 || (pixel.size > 1 && pixel_stride <= 0)) return plain;
  ImageSide side{0, std::gcd(pixel_stride, tap_stride), 0, pixel.size, 1, tap.size};
  if (pixel.size > 1) side.pixel_step = pixel_stride / side.stride;
  side.tap_step = tap_stride / side.stride;
  side.first = -std::min<int64_t>(0, side.tap_reach());
  side.extent = (side.pixels - 1) * side.pixel_step + std::abs(side.tap_reach()) + 1;
  if (!side.suits_tma()) return plain;
  take_inner(taps);
  return side;
}

ProductAxis digits_of(int64_t inner, int64_t middle) {
  return {0, divisor_of<uint32_t>(inner), divisor_of<uint32_t>(middle), true};
}

// An axis of one level has only an inner digit, even past its end.
ProductAxis slices_of(const Axis& axis) {
  return digits_of(axis.size() > 1 ? round_up(axis.back().size, kBoxSide) : INT32_MAX,
                   level_of(axis, 1).size);
}

}  // namespace

std::optional<BoxLayout> BoxLayout::of_operand(const Contraction& problem, Role role, bool along_k,
                                               bool k_has_taps) {
  const Factor& factor = role == kA ? problem.a : problem.b;
  const Axis side = joined_for(role == kA ? problem.m : problem.n, role);
  const Axis k = k_has_taps ? problem.k : joined_for(problem.k, role);
  const Axis &along = along_k ? k : side, &across = along_k ? side : k;
  const bool has_whole_slices = k.size() == 1 || k_has_taps;
  if (!factor.window.clips && side.size() == 1 && has_whole_slices) {
    if (const auto layout = tiled(role, along, across, problem.batch)) return layout;
  }
  // A box may not cross from one tap to the next, and goes through the pixels with no gaps.
  const bool has_whole_boxes = along.size() == 1 || along.back().size % kBoxSide == 0;
  if (along_k ? !has_whole_slices : !has_whole_boxes || (k_has_taps && k.size() > 1)) return std::nullopt;
  return im2col(role, factor, along, across, problem.batch);
}

std::optional<BoxLayout> BoxLayout::of_out(const Contraction& problem) {
  const Axis m = joined_for(problem.m, kOut), n = joined_for(problem.n, kOut);
  return m.size() == 1 ? tiled(kOut, n, m, problem.batch) : im2col(kOut, {}, n, m, problem.batch);
}

std::optional<BoxLayout> BoxLayout::tiled(Role role, const Axis& along, const Axis& across,
                                          const Axis& batch) {
  const Axis& nested = along.size() > 1 ? along : across.size() > 1 ? across : batch;
  if (&nested != &batch && batch.size() > 1) return std::nullopt;
  const Level levels[kTensorMapRank] = {along.back(), across.back(), level_of(nested, 1), level_of(nested, 2),
                                        level_of(batch, 0)};
  BoxLayout layout;
  for (int axis = 0; axis < kTensorMapRank; ++axis)
    if (!layout.set_axis(axis, levels[axis].size, levels[axis].step[role].offset)) return std::nullopt;
  layout.addressing_.along = slices_of(along), layout.addressing_.across = slices_of(across);
  return layout;
}

std::optional<BoxLayout> BoxLayout::im2col(Role role, const Factor& image, const Axis& along,
                                           const Axis& across, const Axis& batch) {
  Axis taps = along, pixels = across;
  const int64_t channels = take_inner(taps).size;
  const Window& window = image.window;
  const auto side = [&](int64_t Place::* which, int64_t extent) {
    return window.clips ? padded_side(role, which, image.origin.*which, extent, pixels, taps)
                        : unpadded_side(role, pixels, taps);
  };
  const std::optional<ImageSide> x = side(&Place::x, window.width), y = side(&Place::y, window.height);
  const Level images = take_inner(pixels), groups = level_of(batch, 0);
  if (!x || !y || !x->suits_tma() || !y->suits_tma() || size_of(pixels) > 1 || size_of(taps) > 1 ||
      images.step[role].moves_window() || size_of(across) > kLongestAxis)
    return std::nullopt;
  // Groups lie side by side among the channels, so a box must end where its group does.
  const int64_t group_step = groups.step[role].offset;
  if (batch.size() > 1 || (groups.size > 1 && (channels % kBoxSide != 0 || group_step != channels)))
    return std::nullopt;

  BoxLayout layout;
  if (!layout.set_axis(0, groups.size * channels, 1) || !layout.set_axis(1, x->extent, x->stride) ||
      !layout.set_axis(2, y->extent, y->stride) || !layout.set_axis(3, images.size, images.step[role].offset))
    return std::nullopt;
  const auto sweep = [&](const ImageSide& side, int at) {
    layout.lower_corner_[at] = side.lower_corner(), layout.upper_corner_[at] = side.upper_corner();
    layout.shift_ -= side.first * side.stride * kElementBytes;
    return Sweep{int32_t(side.lower_corner()), int32_t(side.pixel_step),
                 int32_t(side.first - side.lower_corner()), int32_t(side.tap_step)};
  };
  layout.addressing_ = {digits_of(round_up(channels, kBoxSide), x->taps),
                        digits_of(x->pixels, y->pixels),
                        sweep(*x, 0),
                        sweep(*y, 1),
                        uint32_t(group_step),
                        true};
  return layout;
}

bool BoxLayout::set_axis(int axis, int64_t size, int64_t stride) {
  int64_t bytes = axis == 0 ? kElementBytes : stride * kElementBytes;
  // An axis of one element is never stepped along, but cuda.h asks that it span the one before it.
  if (size == 1 && axis > 0) {
    const double span = 1.0 * strides_[axis - 1] * sizes_[axis - 1];
    bytes = round_up(static_cast<int64_t>(std::min<double>(span, kLongestStride / 2)), kChunkBytes);
  }
  sizes_[axis] = size, strides_[axis] = bytes;
  return size <= kLongestAxis && bytes > 0 && bytes < kLongestStride &&
         (axis == 0 || bytes % kChunkBytes == 0);
}

TensorMap BoxLayout::encode(const char* origin, int lines) const {
  // TMA only moves the bits, so one type serves for both.
  constexpr auto kType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  constexpr auto kPromotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  void* const start = const_cast<char*>(origin) + shift_;
  CUtensorMap map;
  if (addressing_.is_im2col) {
    const cuuint32_t steps[] = {1, cuuint32_t(addressing_.x.pixel_step), cuuint32_t(addressing_.y.pixel_step),
                                1};
    PK_CUDA(cuTensorMapEncodeIm2col, &map, kType, kImageMapRank, start, sizes_, strides_ + 1, lower_corner_,
            upper_corner_, kBoxSide, lines, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            kPromotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  } else {
    const cuuint32_t box[] = {kBoxSide, cuuint32_t(lines), 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    PK_CUDA(cuTensorMapEncodeTiled, &map, kType, kTensorMapRank, start, sizes_, strides_ + 1, box, steps,
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, kPromotion,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
  TensorMap copy;
  std::memcpy(&copy, &map, sizeof map);
  return copy;
}

}  // namespace pk::cuda
