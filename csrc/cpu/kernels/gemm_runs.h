// Where a tile finds its rows of a: in packed panels, or in place as runs along k.
#pragma once

#include "cpu/kernels/gemm_micro_kernel.h"
#include "cpu/scratch.h"

namespace pk::cpu::PK_ISA {

template <class T>
class RunFinder {
 public:
  RunFinder(const Contraction& problem, const Tiling& tiling, int64_t stored_bytes)
      : window_(problem.a.window), tiling_(tiling), bytes_(stored_bytes) {}

  void allocate_from(BumpAllocator& allocator) {
    zeros_ = allocator.take<char>(zero_count() * bytes_);
    edge_stretches_ = allocator.take<Stretch>(tiling_.block_depth);
    inner_stretches_ = allocator.take<Stretch>(tiling_.block_depth);
    runs_ = allocator.take<Run>(tiling_.block_depth);
  }

  void prepare_padding() {
    if (tiling_.a == Fetch::InPlace && window_.clips) std::fill_n(zeros_, zero_count() * bytes_, 0);
  }

  // A tile at the image's edge needs a run for each tap. One inside it can run on across taps.
  void start_depths(const Place* depths, int64_t depth, int64_t a_step) {
    a_step_ = a_step, edge_count_ = inner_count_ = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const Place &place = depths[k], &before = depths[k ? k - 1 : 0];
      const bool runs_on = k > 0 && place.offset == before.offset + a_step;
      if (!runs_on) inner_stretches_[inner_count_++] = {place, 0};
      const bool may_share_zeros = runs_on && !is_lanewise() && place.y == before.y && place.x == before.x;
      if (!may_share_zeros) edge_stretches_[edge_count_++] = {place, 0};
      ++inner_stretches_[inner_count_ - 1].length;
      ++edge_stretches_[edge_count_ - 1].length;
    }
    if (window_.clips) depth_bounds_ = Bounds::around(depths, static_cast<int>(depth));
  }

  void point_at_words(Tile<T>& tile, const T* first, int64_t row_step, int count, int64_t words) {
    for (int i = 0; i < kMaxTileRows; ++i)
      runs_->rows[i] = reinterpret_cast<const char*>(first + std::min(i, count - 1) * row_step);
    runs_->length = words;
    tile.runs = runs_, tile.runs_end = runs_ + 1;
  }

  void point_at_rows(Tile<T>& tile, const char* a, const Place* rows, int count) {
    tile.runs = runs_, tile.runs_end = runs_ + 1;
    if (inner_count_ == 1 && !window_.clips && tiling_.method == Method::Outer) {
      for (int i = 0; i < count; ++i)
        runs_->rows[i] = a + (rows[i].offset + inner_stretches_->start.offset) * bytes_;
      runs_->length = inner_stretches_->length;
      return;
    }
    const char* starts[kMaxTileRows];
    bool at_edge = false;
    for (int i = 0; i < kMaxTileRows; ++i) {
      const Place& row = rows[std::min(i, count - 1)];
      starts[i] = a + row.offset * bytes_;
      at_edge |= window_.clips && !depth_bounds_.inside(window_, row);
    }
    const Stretch* stretches = at_edge ? edge_stretches_ : inner_stretches_;
    const int64_t run_count = at_edge ? edge_count_ : inner_count_;
    const Bounds bounds = at_edge ? Bounds::around(rows, count) : Bounds{};
    for (int64_t r = 0; r < run_count; ++r) {
      const Place start = stretches[r].start;
      Run& run = runs_[r];
      run.length = stretches[r].length;
      for (int i = 0; i < kMaxTileRows; ++i) run.rows[i] = starts[i] + start.offset * bytes_;
      if (!at_edge || bounds.inside(window_, start)) continue;
      for (int i = 0; i < kMaxTileRows; ++i)
        run.rows[i] =
            i < count && window_.holds(rows[i].y + start.y, rows[i].x + start.x) ? run.rows[i] : zeros_;
    }
    tile.runs_end = runs_ + run_count;
  }

  // The next tile most likely lies as far on as this one is long. Only its last run is new to the cache.
  void prefetch_next_rows(Tile<T>& tile, const char* a, const Place* rows, int count, int64_t columns) const {
    const Stretch& newest = inner_stretches_[inner_count_ - 1];
    const int64_t step = rows[1].offset - rows[0].offset;
    const auto add = [&](int64_t from, int64_t length) {
      tile.ahead.add(a + (rows->offset + newest.start.offset + count * step + from) * bytes_, length * bytes_,
                     count, step * bytes_);
    };
    if (is_lanewise()) {
      add((newest.length - 1) * a_step_, columns);
    } else if (a_step_ == 1) {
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
  int64_t zero_count() const { return is_lanewise() ? tiling_.block_columns : tiling_.block_depth; }

  const Window& window_;
  const Tiling& tiling_;
  int64_t bytes_, a_step_ = 0;
  Stretch *edge_stretches_, *inner_stretches_;
  int64_t edge_count_ = 0, inner_count_ = 0;
  Bounds depth_bounds_{};
  Run* runs_;
  char* zeros_;
};

}  // namespace pk::cpu::PK_ISA
