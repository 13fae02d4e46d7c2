// A walk over the same axes of up to three arrays, which divides only where it starts.
#pragma once

#include <array>

#include "core/tensor.h"

namespace pk::cpu::PK_ISA {

class Nest {
 public:
  static constexpr int kArrays = 3;
  using Offsets = std::array<int64_t, kArrays>;  // In bytes.

  // `axes` are outermost first. Those of size 1 are dropped, and those that continue one another are joined.
  __attribute__((noinline)) Nest(const Dims& shape, const Axes& axes, const Dims& a, const Dims& b,
                                 const Dims& c) {
    for (int i = axes.size() - 1; i >= 0; --i) {
      const Level level{shape[axes[i]], {a[axes[i]], b[axes[i]], c[axes[i]]}};
      size_ *= level.size;
      if (level.size == 1) continue;
      if (!levels_.empty() && moved({}, levels_.back().strides, levels_.back().size) == level.strides) {
        levels_.back().size *= level.size;
      } else {
        levels_.push_back(level);
      }
    }
    if (levels_.empty()) levels_.push_back({1, {}});
  }

  int64_t size() const { return size_; }
  int64_t inner_size() const { return levels_[0].size; }
  const Offsets& inner_strides() const { return levels_[0].strides; }

  // Covers the elements [first, end) in order, with calls of visit(offsets, count) along the innermost level.
  template <class Visit>
  void for_each_run(int64_t first, int64_t end, const Visit& visit) const {
    if (first >= end) return;
    int64_t index[kMaxRank];
    for (Offsets at = locate(first, index);; at = next_run(at, index)) {
      const int64_t count = std::min(end - first, levels_[0].size - index[0]);
      visit(at, count);
      if ((first += count) == end) return;
    }
  }

  template <class Visit>
  void for_each(int64_t first, int64_t end, const Visit& visit) const {
    for_each_run(first, end, [&](const Offsets& at, int64_t count) {
      for (int64_t i = 0; i < count; ++i) visit(moved(at, inner_strides(), i));
    });
  }

 private:
  struct Level {
    int64_t size;
    Offsets strides;
  };

  static Offsets moved(const Offsets& at, const Offsets& strides, int64_t steps) {
    return {at[0] + steps * strides[0], at[1] + steps * strides[1], at[2] + steps * strides[2]};
  }

  __attribute__((noinline)) Offsets locate(int64_t element, int64_t* index) const {
    Offsets at{};
    index[0] = 0;
#pragma GCC unroll 1
    for (int i = 0; i < levels_.size(); element /= levels_[i++].size)
      at = moved(at, levels_[i].strides, index[i] = element % levels_[i].size);
    return at;
  }

  Offsets next_run(Offsets at, int64_t* index) const {
    int i = 0;
#pragma GCC unroll 1
    do {
      at = moved(at, levels_[i].strides, -index[i]);
      index[i++] = 0;
    } while (index[i] + 1 == levels_[i].size);
    ++index[i];
    return moved(at, levels_[i].strides, 1);
  }

  SmallVector<Level, kMaxRank> levels_;  // Innermost first.
  int64_t size_ = 1;
};

}  // namespace pk::cpu::PK_ISA
