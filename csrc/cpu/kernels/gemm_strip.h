// A strip of rows: where each lies in a and in out, and how they are cut into tiles.
//
// A tile need not multiply a tap that falls in the padding for all its rows. So the pixels of a small image
// are put in groups: those inside it, and those along each of its sides. Of a 3x3 filter's work on a 7x7
// image, that saves a sixth.
#pragma once

#include "cpu/kernels/gemm_ending.h"
#include "cpu/scratch.h"
#include "cpu/tiling.h"

namespace pk::cpu::PK_ISA {

struct TileRows {
  int first, count;  // In the strip.
  Bounds bounds;     // Only if a has a window.
  // So many more tiles follow that are like this one, and away from the padding, each so much further on in
  // a.
  int64_t repeats = 0, repeat_step = 0;

  int end() const { return first + count * static_cast<int>(repeats + 1); }
};

class Strip {
 public:
  Strip(const Contraction& problem, const Tiling& tiling) : problem_(problem), tiling_(tiling) {
    if (!problem.a.window.clips) return;
    for (const Level& level : problem.k) {
      const Place reach = level.step[kA] * (level.size - 1);
      (reach.y < 0 ? taps_.top : taps_.bottom) += reach.y,
          (reach.x < 0 ? taps_.left : taps_.right) += reach.x;
    }
  }

  void allocate_from(BumpAllocator& allocator) {
    const int64_t rows = tiling_.strip_rows;
    in_a = allocator.take<Place>(rows), in_out = allocator.take<Place>(rows);
    ungrouped_ = allocator.take<Place>(tiling_.groups_rows ? 2 * rows : 0);
    tiles_ = allocator.take<TileRows>(rows / tiling_.tile_rows + kGroups);
  }

  void start(Range rows) {
    if (rows == rows_) return;  // As in the last batch, or the last block.
    rows_ = rows, tiles_end_ = tiles_;
    if (tiling_.groups_rows) return group_by_side();
    find_places(in_a, in_out);
    cut_into_tiles(0, static_cast<int>(rows.size()));
  }

  const TileRows* begin() const { return tiles_; }
  const TileRows* end() const { return tiles_end_; }

  Place *in_a, *in_out;

 private:
  enum Group { kInside, kTop, kRight, kBottom, kLeft, kGroups };

  void find_places(Place* a, Place* out) const {
    tabulate(problem_.m, kA, problem_.a.origin, rows_.first, rows_.size(), a);
    tabulate(problem_.m, kOut, {}, rows_.first, rows_.size(), out);
  }

  void group_by_side() {
    Place *const a = ungrouped_, *const out = ungrouped_ + tiling_.strip_rows;
    find_places(a, out);
    const Window& window = problem_.a.window;
    // Each side takes one corner, so the four are equally long.
    const auto group_of = [&](const Place& pixel) {
      const bool top = pixel.y + taps_.top < 0, bottom = pixel.y + taps_.bottom >= window.height;
      const bool left = pixel.x + taps_.left < 0, right = pixel.x + taps_.right >= window.width;
      return top && !right      ? kTop
             : right && !bottom ? kRight
             : bottom && !left  ? kBottom
             : left             ? kLeft
                                : kInside;
    };
    int next[kGroups + 1] = {};
    for (int64_t row = 0; row < rows_.size(); ++row) ++next[group_of(a[row]) + 1];
    for (int group = 0; group < kGroups; ++group) next[group + 1] += next[group];
    for (int64_t row = 0; row < rows_.size(); ++row) {
      const int to = next[group_of(a[row])]++;
      in_a[to] = a[row], in_out[to] = out[row];
    }
    for (int group = 0; group < kGroups; ++group) cut_into_tiles(group ? next[group - 1] : 0, next[group]);
  }

  // A tile of very few rows has too few sums to keep the multipliers busy, so the last tiles share theirs.
  void cut_into_tiles(int first, int end) {
    const int height = tiling_.tile_rows;
    const int too_few = tiling_.a != Fetch::InPlace ? 0 : tiling_.method == Method::Outer ? 3 : 2;
    for (; first < end; first = tiles_end_++->end()) {
      const int left = end - first;
      const int count = left < 3 * height && left % height <= too_few ? ceil_div(left, ceil_div(left, height))
                                                                      : std::min(height, left);
      *tiles_end_ = {first, count, problem_.a.window.clips ? Bounds::around(in_a + first, count) : Bounds{}};
      if (tiling_.repeats_tiles && count == height) repeat(*tiles_end_, end);
    }
  }

  // As far as the innermost level of m goes, and stays clear of the padding.
  void repeat(TileRows& tile, int end) const {
    const Level& inner = problem_.m.back();
    const Window& window = problem_.a.window;
    if (window.clips && !tile.bounds.inside(window, taps_)) return;
    const int64_t level_end = tile.first + inner.size - (rows_.first + tile.first) % inner.size;
    tile.repeat_step = tile.count * inner.step[kA].offset;
    while (tile.end() + tile.count <= std::min<int64_t>(end, level_end) &&
           (!window.clips || taps_.inside(window, in_a[tile.end() + tile.count - 1])))
      ++tile.repeats;
  }

  const Contraction& problem_;
  const Tiling& tiling_;
  Bounds taps_{};  // How far they reach from a row.
  Range rows_{0, 0};
  Place* ungrouped_;
  TileRows *tiles_, *tiles_end_;
};

}  // namespace pk::cpu::PK_ISA
