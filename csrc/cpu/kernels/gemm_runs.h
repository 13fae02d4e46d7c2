// Where a tile finds its rows of a: in packed panels, or in place as runs along k.
#pragma once

#include "cpu/kernels/gemm_micro_kernel.h"
#include "cpu/kernels/gemm_strip.h"

namespace pk::cpu::PK_ISA {

template <class T>
class RunFinder {
 public:
  RunFinder(const Contraction& problem, const Tiling& tiling, int64_t stored_bytes)
      : k_(problem.k),
        step_(problem.k.back().step[kA]),
        window_(problem.a.window),
        tiling_(tiling),
        bytes_(stored_bytes) {}

  void allocate_from(BumpAllocator& allocator) {
    zeros_ = allocator.take<char>(zero_count() * bytes_);
    edge_stretches_ = allocator.take<Stretch>(tiling_.block_depth);
    inner_stretches_ = allocator.take<Stretch>(tiling_.block_depth);
    runs_ = allocator.take<Run>(tiling_.block_depth);
  }

  void prepare_padding() { std::fill_n(zeros_, zero_count() * bytes_, 0); }

  // A tile at the image's edge needs a run for each tap. One inside it can run on across taps.
  void start_depths(Range depths) {
    edge_count_ = inner_count_ = 0;
    const int64_t inner_size = k_.back().size;
    int64_t length = inner_size - depths.first % inner_size, next_offset = 0;
    for (int64_t at = depths.first; at < depths.end; at += length, length = inner_size) {
      length = std::min(length, depths.end - at);
      const Place start = place_at(k_, kA, {}, at);
      if (at == depths.first || start.offset != next_offset) inner_stretches_[inner_count_++] = {start, 0};
      inner_stretches_[inner_count_ - 1].length += length;
      next_offset = start.offset + length * step_.offset;
      if (!window_.clips) continue;
      const Place ends[] = {start, start + step_ * (length - 1)};
      const Bounds bounds = Bounds::around(ends, 2);
      depth_bounds_ = at == depths.first ? bounds : depth_bounds_.joined(bounds);
      if (has_long_edge_runs()) {
        edge_stretches_[edge_count_++] = {start, length};
      } else {
        for (int64_t i = 0; i < length; ++i) edge_stretches_[edge_count_++] = {start + step_ * i, 1};
      }
    }
  }

  void point_at_words(Tile<T>& tile, const T* first, int64_t row_step, int count, int64_t words) {
    for (int i = 0; i < kMaxTileRows; ++i)
      runs_->rows[i] = reinterpret_cast<const char*>(first + std::min(i, count - 1) * row_step);
    runs_->length = words;
    tile.runs = runs_, tile.runs_end = runs_ + 1;
  }

  // With `may_skip`, a run that is all padding is given no rows.
  void point_at_rows(Tile<T>& tile, const char* a, const Place* strip, const TileRows& of, bool may_skip) {
    const Place* const rows = strip + of.first;
    tile.runs = runs_, tile.runs_end = runs_ + 1;
    const bool at_edge = window_.clips && !of.bounds.inside(window_, depth_bounds_);
    if (inner_count_ == 1 && !at_edge && tiling_.method == Method::Outer) {
      for (int i = 0; i < of.count; ++i)
        runs_->rows[i] = a + (rows[i].offset + inner_stretches_->start.offset) * bytes_;
      runs_->length = inner_stretches_->length;
      return;
    }
    const char* starts[kMaxTileRows];
    for (int i = 0; i < kMaxTileRows; ++i) starts[i] = a + rows[std::min(i, of.count - 1)].offset * bytes_;
    Run* run = runs_;
    const auto add_run = [&](const Place& start, int64_t length) {
      const int64_t shift = start.offset * bytes_;
      for (int i = 0; i < kMaxTileRows; ++i) run->rows[i] = starts[i] + shift;
      run++->length = length;
    };
    if (!at_edge) {
      for (int64_t i = 0; i < inner_count_; ++i)
        add_run(inner_stretches_[i].start, inner_stretches_[i].length);
    }
    for (int64_t i = 0; at_edge && i < edge_count_; ++i) {
      Place start = edge_stretches_[i].start;
      for (int64_t left = edge_stretches_[i].length, length; left > 0; left -= length) {
        length = left > 1 && step_.x ? std::min(left, steps_to_an_edge(rows, of, start)) : left;
        add_run(start, length);
        if (!of.bounds.inside(window_, start)) pad(run[-1], rows, of, start, may_skip);
        start = start + step_ * length;
      }
    }
    tile.runs_end = run;
  }

  // Only the last run of the rows from `first` on, `step` apart, is new to the cache.
  void prefetch_rows(Tile<T>& tile, const char* a, int64_t first, int64_t step, int count,
                     int64_t columns) const {
    const Stretch& newest = inner_stretches_[inner_count_ - 1];
    const auto add = [&](int64_t from, int64_t length) {
      tile.ahead.add(a + (first + newest.start.offset + from) * bytes_, length * bytes_, count,
                     step * bytes_);
    };
    if (is_lanewise()) {
      add((newest.length - 1) * step_.offset, columns);
    } else if (step_.offset == 1) {
      add(std::max<int64_t>(0, newest.length - step), std::min(newest.length, step));
    }
  }

 private:
  // Indices of k whose elements of a are evenly spaced.
  struct Stretch {
    Place start;
    int64_t length;
  };

  bool is_lanewise() const { return tiling_.method == Method::Lanewise; }
  bool has_long_edge_runs() const { return !is_lanewise() && step_.y == 0 && step_.x >= 0; }

  int64_t zero_count() const {
    if (tiling_.a != Fetch::InPlace || !window_.clips) return 0;
    if (is_lanewise()) return tiling_.block_columns;
    return (std::clamp<int64_t>(k_.back().size, 1, tiling_.block_depth) - 1) * step_.offset + 1;
  }

  // For a run that moves across the image: how far it goes before any of the rows enters or leaves that.
  int64_t steps_to_an_edge(const Place* rows, const TileRows& of, const Place& start) const {
    const auto distance = [&](int64_t x) {
      return x < 0 ? -x : x < window_.width ? window_.width - x : INT32_MAX;
    };
    int64_t least = distance(of.bounds.right + start.x);
    if (of.bounds.left != of.bounds.right && (of.bounds.left + start.x < 0 || least == INT32_MAX))
      for (int i = 0; i < of.count; ++i) least = std::min(least, distance(rows[i].x + start.x));
    return step_.x == 1 ? least : ceil_div(least, step_.x);
  }

  void pad(Run& run, const Place* rows, const TileRows& of, const Place& start, bool may_skip) const {
    if (may_skip && of.bounds.outside(window_, start)) {
      run.rows[0] = nullptr;
      return;
    }
    for (int i = 0; i < kMaxTileRows; ++i)
      run.rows[i] =
          i < of.count && window_.holds(rows[i].y + start.y, rows[i].x + start.x) ? run.rows[i] : zeros_;
  }

  const Axis& k_;
  const Place step_;  // Of a, along the innermost level of k.
  const Window& window_;
  const Tiling& tiling_;
  int64_t bytes_;
  Stretch *edge_stretches_, *inner_stretches_;
  int64_t edge_count_ = 0, inner_count_ = 0;
  Bounds depth_bounds_{};
  Run* runs_;
  char* zeros_;
};

}  // namespace pk::cpu::PK_ISA
