// Filling in kernel arguments: a walk over the same axes of several arrays, divisors, and numbers.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "core/tensor.h"
#include "cuda/arguments/common.h"

namespace pk::cuda {

// The least power of two that is at least `count`, as its logarithm.
constexpr int log_ceiling(int64_t count) { return count <= 1 ? 0 : 64 - __builtin_clzll(count - 1); }

template <class Word>
Divisor<Word> divisor_of(int64_t value) {
  value = std::max<int64_t>(value, 1);
  const uint32_t shift = log_ceiling(value);
  const unsigned __int128 excess = (static_cast<unsigned __int128>(1) << shift) - value;
  return {static_cast<Word>(value), static_cast<Word>((excess << 8 * sizeof(Word)) / value + 1), shift};
}

// `scalar` in the type that arithmetic on `dtype` is done in.
inline Number number_of(const Scalar& scalar, DType dtype) {
  Number number{};
  with_number_type(dtype, [&](auto zero) {
    const auto value = scalar.as<decltype(zero)>();
    std::memcpy(number.bytes, &value, sizeof value);
  });
  return number;
}

class Nest {
 public:
  static constexpr int kMaxArrays = 8;
  struct Level {
    int64_t size;
    std::array<int64_t, kMaxArrays> strides;
  };

  // `axes` are outermost first. Those of size 1 are dropped, and those that continue one another are joined.
  Nest(const Dims& shape, const Axes& axes, const std::vector<Dims>& strides) {
    for (int i = axes.size() - 1; i >= 0; --i) {
      Level level{shape[axes[i]], {}};
      for (size_t array = 0; array < strides.size(); ++array) level.strides[array] = strides[array][axes[i]];
      add_outer(level);
    }
  }

  int rank() const { return levels_.size(); }
  // Innermost first. Past the last come levels of size 1.
  Level operator[](int level) const { return level < rank() ? levels_[level] : Level{1, {}}; }

  Level take(int level) {
    const Level taken = (*this)[level];
    if (level < rank()) levels_.erase(level);
    return taken;
  }

  void add_inner(const Level& level) {
    const auto outer = std::exchange(levels_, {});
    add_outer(level);
    for (const Level& each : outer) add_outer(each);
  }

  int64_t size() const {
    int64_t size = 1;
    for (const Level& level : levels_) size *= level.size;
    return size;
  }

  bool strides_divide(int array, int64_t unit) const {
    return std::all_of(levels_.begin(), levels_.end(),
                       [&](const Level& level) { return level.strides[array] % unit == 0; });
  }

  Shape shape() const {
    Shape shape{std::max(rank(), 1), {}};
    for (int level = 0; level + 1 < rank(); ++level)
      shape.sizes[level] = divisor_of<uint64_t>(levels_[level].size);
    return shape;
  }

  Strides strides(int array) const {
    Strides strides{};
    for (int level = 0; level < rank(); ++level) strides.of_level[level] = levels_[level].strides[array];
    return strides;
  }

 private:
  void add_outer(const Level& level) {
    if (level.size == 1) return;
    bool continues = !levels_.empty();
    for (int array = 0; continues && array < kMaxArrays; ++array)
      continues = level.strides[array] == levels_.back().strides[array] * levels_.back().size;
    if (continues) {
      levels_.back().size *= level.size;
    } else {
      levels_.push_back(level);
    }
  }

  SmallVector<Level, kMaxRank> levels_;
};

}  // namespace pk::cuda
