// A window that slides along one side of a padded image. Host code and GPU kernels share this.
#pragma once

#include <cstdint>

namespace pk {

struct Sliding {
  struct Span {
    int64_t first, end;
  };

  int64_t taps, stride, padding, dilation;

  // Where in the image a tap of the window at `position` falls.
  constexpr int64_t pixel(int64_t position, int64_t tap) const {
    return position * stride - padding + tap * dilation;
  }

  constexpr Span taps_inside(int64_t position, int64_t image_size) const {
    const int64_t start = pixel(position, 0), end = steps_to(image_size - start, dilation);
    return {steps_to(-start, dilation), end < taps ? end : taps};
  }

  // The positions whose windows reach over a pixel. With dilation, some step past it.
  constexpr Span positions_over(int64_t at, int64_t positions) const {
    const int64_t end = steps_to(at + padding + 1, stride);
    return {steps_to(at - pixel(0, taps - 1), stride), end < positions ? end : positions};
  }

 private:
  // The fewest steps that cover a distance.
  static constexpr int64_t steps_to(int64_t distance, int64_t step) {
    return distance <= 0 ? 0
           : step == 1   ? distance
           : step == 2   ? (distance + 1) >> 1
                         : (distance + step - 1) / step;
  }
};

}  // namespace pk
