// Constant weights, packed before the first run.
#pragma once

#include <cstdlib>

#include "core/contraction.h"
#include "core/launch.h"
#include "cpu/kernels/vector.h"

namespace pk::cpu::PK_ISA {

// Of a row of the panel that starts at `column`.
template <class T>
constexpr int64_t prepacked_offset(int64_t depth, int64_t column, int64_t row, int64_t panel_width) {
  return column * depth + row * round_up(panel_width, kLanes<T>);
}

// Panels that follow one another, each [depth][panel width]. The last is only as many vectors wide as it
// needs.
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

// Columns that follow one another, in their own type. Memory bounds a product of one or two rows, and dot
// products can read such columns in a few long streams.
class ColumnPacker final : public WeightPacker {
 public:
  static bool pays(const Contraction& problem) {
    constexpr int64_t most_rows = 2, least_depth = 128, least_columns = 64;
    return problem.may_pack_weights && problem.b.input == 1 && !problem.lanewise &&
           size_of(problem.batch) == 1 && size_of(problem.m) <= most_rows && problem.n.size() == 1 &&
           problem.k.size() == 1 && !problem.a.window.clips && !problem.b.window.clips &&
           problem.k[0].step[kA].offset == 1 && problem.k[0].step[kB].offset != 1 &&
           problem.k[0].size >= least_depth && problem.n[0].size >= least_columns && !has_gaps(problem);
  }

  // Weights with gaps get panels, however few the rows. That is how a plan asks to read another's panels.
  static bool has_gaps(const Contraction& problem) {
    return std::abs(problem.k[0].step[kB].offset) > 1 && std::abs(problem.n[0].step[kB].offset) > 1;
  }

  // `problem` is changed to read the packed form.
  ColumnPacker(Contraction& problem, int64_t element_bytes)
      : n_(problem.n[0]), k_(problem.k[0]), origin_(problem.b.origin.offset), bytes_(element_bytes) {
    problem.b.origin = {}, problem.k[0].step[kB] = {1, 0, 0}, problem.n[0].step[kB] = {k_.size, 0, 0};
    problem.may_pack_weights = false;
  }

  int64_t packed_bytes() const override { return n_.size * k_.size * bytes_; }

  void pack(const char* weights, char* packed) const override {
    constexpr int64_t columns_at_once = 32;  // So that each line is used while it is in the cache.
    for (int64_t first = 0; first < n_.size; first += columns_at_once)
      for (int64_t k = 0; k < k_.size; ++k)
        for (int64_t n = first; n < std::min(n_.size, first + columns_at_once); ++n)
          std::memcpy(packed + (n * k_.size + k) * bytes_,
                      weights + (origin_ + n * n_.step[kB].offset + k * k_.step[kB].offset) * bytes_, bytes_);
  }

 private:
  Level n_, k_;
  int64_t origin_, bytes_;
};

}  // namespace pk::cpu::PK_ISA
