// Constant weights, packed before the first run: panels that follow one another, each [depth][panel width].
// The last is only as many vectors wide as it needs.
#pragma once

#include "core/contraction.h"
#include "core/launch.h"
#include "cpu/kernels/vector.h"

namespace pk::cpu::PK_ISA {

// Of a row of the panel that starts at `column`.
template <class T>
constexpr int64_t prepacked_offset(int64_t depth, int64_t column, int64_t row, int64_t panel_width) {
  return column * depth + row * round_up(panel_width, kLanes<T>);
}

template <class T>
class PanelPacker final : public WeightPacker {
 public:
  PanelPacker(const Contraction& problem, int panel_width) : problem_(problem), panel_width_(panel_width) {}

  int64_t packed_bytes() const override {
    return round_up(size_of(problem_.n), kLanes<T>) * size_of(problem_.k) * sizeof(T);
  }

  void pack(const char* weights, char* packed) const override {
    const int64_t depth = size_of(problem_.k), columns = size_of(problem_.n);
    std::vector<Place> along(depth), across(panel_width_);
    tabulate(problem_.k, kB, {}, 0, depth, along.data());
    for (int64_t column = 0; column < columns; column += panel_width_) {
      const int64_t width = std::min(panel_width_, columns - column);
      tabulate(problem_.n, kB, problem_.b.origin, column, width, across.data());
      for (int64_t row = 0; row < depth; ++row) {
        const T* const from = reinterpret_cast<const T*>(weights) + along[row].offset;
        T* const to = reinterpret_cast<T*>(packed) + prepacked_offset<T>(depth, column, row, width);
        for (int64_t i = 0; i < round_up(width, kLanes<T>); ++i)
          to[i] = i < width ? from[across[i].offset] : 0;
      }
    }
  }

 private:
  Contraction problem_;
  int64_t panel_width_;
};

}  // namespace pk::cpu::PK_ISA
