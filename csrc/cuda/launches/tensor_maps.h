// TMA's descriptions of a product's arrays. A map holds an address, so each launch makes its own.
#pragma once

#include <optional>

#include "core/contraction.h"
#include "cuda/arguments/hopper.h"

namespace pk::cuda {

// One array of 16-bit elements, whose lines are known to lie in aligned chunks.
class BoxLayout {
 public:
  // With `k_has_taps`, slices of k stop at the end of its inner level. Nothing if TMA cannot describe it.
  static std::optional<BoxLayout> of_operand(const Contraction& problem, Role role, bool along_k,
                                             bool k_has_taps);
  static std::optional<BoxLayout> of_out(const Contraction& problem);

  const BoxAddressing& addressing() const { return addressing_; }
  // `origin` is the element at index 0 of every axis, and a box has that many `lines`.
  TensorMap encode(const char* origin, int lines) const;

 private:
  static std::optional<BoxLayout> tiled(Role role, const Axis& along, const Axis& across, const Axis& batch);
  static std::optional<BoxLayout> im2col(Role role, const Factor& image, const Axis& along,
                                         const Axis& across, const Axis& batch);
  // In elements. False if TMA has no such size or stride.
  bool set_axis(int axis, int64_t size, int64_t stride);

  BoxAddressing addressing_{};
  uint64_t sizes_[kTensorMapRank], strides_[kTensorMapRank];
  int lower_corner_[2], upper_corner_[2];
  int64_t shift_ = 0;  // From the origin to the tensor's start, in bytes.
};

}  // namespace pk::cuda
