// Chooses how threads share the rows of softmax or a norm.
#pragma once

#include "core/axes.h"
#include "cuda/arguments/rows.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {

class RowPlan {
 public:
  // Each operand has the first's shape, or lacks its last axis and so has one value a row. With at least
  // `rows_to_fill` rows that are neighbours in memory, a thread takes a whole one, so that reads are
  // coalesced.
  RowPlan(const Tensors& operands, int64_t rows_to_fill)
      : starts_(operands[0].shape, axes_from(0, operands[0].rank() - 1), strides_of(operands)) {
    constexpr int64_t kLongestForOneLane = 1024;  // A longer sum in float32 would lose digits.
    const Tensor& first = operands[0];
    const int64_t length = first.shape.back(), element = size_of(first.dtype);
    const int log_lanes = log_ceiling(ceil_div(length * size_of(wide_type(first.dtype)), kHeldBytes));
    constexpr int kMost = log_ceiling(kMostRowLanes);
    bool is_held = log_lanes <= kMost && length * element % kChunkBytes == 0;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Tensor& operand = operands[i];
      steps_.push_back(operand.rank() == first.rank() ? operand.strides.back() : 0);
      is_held &= operand.rank() < first.rank() ||
                 (operand.vector_aligned && steps_[i] == element && starts_.strides_divide(i, kChunkBytes));
    }
    const bool is_across = !is_innermost(first, first.rank() - 1) && starts_.size() >= rows_to_fill &&
                           length <= kLongestForOneLane;
    layout_ = {starts_.size(), length,
               static_cast<uint8_t>(is_across && !is_held ? 0 : std::min(log_lanes, kMost)), is_held,
               starts_.shape()};
  }

  const RowLayout& layout() const { return layout_; }
  Lines lines(int operand) const { return {{nullptr, starts_.strides(operand)}, steps_[operand]}; }

  int threads() const { return std::max(kRowThreads, 1 << layout_.log_lanes); }
  int64_t groups_in_block() const { return threads() >> layout_.log_lanes; }
  int64_t blocks() const { return ceil_div(layout_.rows, groups_in_block()); }

 private:
  static std::vector<Dims> strides_of(const Tensors& operands) {
    std::vector<Dims> strides;
    for (const Tensor& operand : operands) strides.push_back(operand.strides);
    return strides;
  }

  Nest starts_;
  Dims steps_;
  RowLayout layout_;
};

}  // namespace pk::cuda
