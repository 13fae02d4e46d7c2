// One thread's share of a contraction: the loops around the micro-kernel.
//
//   for each block of columns, of rows, of depth:   pack b, which then stays in the second-level cache
//     for each strip of rows:                       pack a, unless it can be read in place
//       for each tile of rows:                      micro-kernel, across the panels of b
//
// Threads share nothing, so there is no barrier. Between blocks of depth the sums wait in scratch, and out
// is touched only once.
#pragma once

#include "cpu/kernels/gemm_dots.h"
#include "cpu/kernels/gemm_pack.h"
#include "cpu/kernels/gemm_runs.h"

namespace pk::cpu::PK_ISA {

struct Range {
  int64_t first, end;

  int64_t size() const { return end - first; }
  Range piece(int64_t from, int64_t most) const { return {from, std::min(end, from + most)}; }
  bool operator==(const Range& other) const { return first == other.first && end == other.end; }
};

template <class T>
class GemmTask {
 public:
  // `inputs` are the launch's pointers; `out` is out, or the workspace for one part of k.
  GemmTask(const Contraction& problem, const Tiling& tiling, char* const* inputs, T* out,
           int64_t residual_shift)
      : problem_(problem), tiling_(tiling), inputs_(inputs), out_(out + problem.out_origin) {
    Carver sizing;
    carve(sizing);
    Carver carver(thread_scratch(sizing.used()));
    carve(carver);
    tile_.to.alpha = problem.epilogue.alpha.as<T>();
    tile_.to.beta = problem.epilogue.beta.as<T>();
    tile_.to.residual_shift = residual_shift;
    tile_.to.activation = problem.epilogue.activation;
    tile_.to.is_bare = tile_.to.alpha == 1 && tile_.to.beta == 0 && !problem.has_bias &&
                       tile_.to.activation == Activation::None;
    tile_.a_is_packed = tiling.a != Fetch::InPlace;
    for (const Level& level : problem.m) bias_on_rows_ |= problem.has_bias && level.step[kBias].offset != 0;
    runs_.prepare_padding();
  }

  void multiply(Range batches, Range m, Range n, Range k) {
    for (int64_t batch = batches.first; batch < batches.end; ++batch) {
      for_each_column_block(batch, n, [&] {
        if (tiling_.method == Method::Dot) return multiply_by_dots(m, k);
        for (int64_t row = m.first; row < m.end; row += tiling_.block_rows) {
          int64_t depth = k.first;
          do {
            tile_.is_first_block = depth == k.first;
            multiply_block(m.piece(row, tiling_.block_rows), k.piece(depth, tiling_.block_depth),
                           depth + tiling_.block_depth >= k.end);
          } while ((depth += tiling_.block_depth) < k.end);
        }
      });
    }
  }

  // Finishes from `parts` dense arrays of sums, `part_step` apart, adding them in order.
  void finish_parts(int64_t batch, Range m, const T* sums, int64_t row_step, int64_t parts,
                    int64_t part_step) {
    for_each_column_block(batch, {0, size_of(problem_.n)}, [&] {
      for (int64_t row = m.first; row < m.end; ++row) {
        const int64_t in_strip = (row - m.first) % kStripRows;
        if (in_strip == 0) start_strip(m.piece(row, kStripRows));
        for (int64_t column = 0; column < columns_.size(); column += kLanes<T>) {
          const T* from = sums + row * row_step + columns_.first + column;
          const LaneMask lanes = out_groups_[column / kLanes<T>].lanes();
          Vec<T> total = load_lanes(from, lanes);
          for (int64_t part = 1; part < parts; ++part) total += load_lanes(from + part * part_step, lanes);
          aim_at_rows(in_strip);
          aim_at_columns(column);
          finish_tile(tile_.to, &total, 1, 1);
        }
      }
    });
  }

 private:
  static constexpr int kMostPackedRows = kStripRows / kFullRows * kMaxTileRows;

  // Panels that one call of the micro-kernel takes.
  struct Sweep {
    int64_t column, panels;
    int width;
    bool is_plain;
  };

  bool is_narrow() const { return tiling_.method == Method::Narrow; }
  bool is_lanewise() const { return tiling_.method == Method::Lanewise; }

  void carve(Carver& carver) {
    const int64_t columns = tiling_.block_columns, depth = tiling_.block_depth;
    const bool in_blocks =
        ceil_div(size_of(problem_.k), tiling_.k_parts) > depth && tiling_.method != Method::Dot;
    packed_b_ = carver.take<T>(round_up(depth, kLanes<T>) *
                               (tiling_.b == Fetch::InPlace ? tiling_.tile_columns : columns));
    packed_a_ = carver.take<T>(tiling_.a == Fetch::InPlace ? 0 : depth * kMostPackedRows);
    column_bias_ = carver.take<T>(columns);
    b_columns_ = carver.take<Place>(columns);
    out_columns_ = carver.take<Place>(columns);
    a_depths_ = carver.take<Place>(depth);
    b_depths_ = carver.take<Place>(depth);
    out_groups_ = carver.take<LaneGroup<T>>(columns / kLanes<T>);
    pack_groups_ =
        carver.take<LaneGroup<T>>(std::max<int64_t>({columns, depth, kMostPackedRows}) / kLanes<T> + 1);
    sweeps_ = carver.take<Sweep>(columns / tiling_.tile_columns);
    runs_.carve(carver);
    in_blocks_ = in_blocks;
    partial_ = carver.take<Vec<T>>((in_blocks           ? tiling_.block_rows
                                    : tiling_.turns_out ? kStripRows
                                                        : 0) *
                                   columns / kLanes<T>);
  }

  const T* input(int index, Role role, int64_t batch) const {
    return reinterpret_cast<const T*>(inputs_[index]) + place_at(problem_.batch, role, {}, batch).offset;
  }

  template <class Body>
  void for_each_column_block(int64_t batch, Range n, const Body& body) {
    a_ = input(problem_.a.input, kA, batch);
    b_ = input(problem_.b.input, kB, batch);
    bias_ = problem_.has_bias ? input(2, kBias, batch) : nullptr;
    tile_.to.out = out_ + place_at(problem_.batch, kOut, {}, batch).offset;
    for (int64_t column = n.first; column < n.end; column += tiling_.block_columns) {
      start_columns(n.piece(column, tiling_.block_columns));
      body();
    }
  }

  void start_columns(Range columns) {
    const int64_t count = columns.size();
    if (bias_ && !bias_on_rows_) {
      Place places[kLanes<T>];
      for (int64_t first = 0; first < count; first += kLanes<T>) {
        const int64_t lanes = std::min<int64_t>(kLanes<T>, count - first);
        tabulate(problem_.n, kBias, {}, columns.first + first, lanes, places);
        for (int lane = 0; lane < kLanes<T>; ++lane)
          column_bias_[first + lane] = lane < lanes ? bias_[places[lane].offset] : T{};
      }
    }
    if (columns == columns_) return;  // As in the last batch.
    columns_ = columns;
    tabulate(problem_.n, kB, problem_.b.origin, columns.first, count, b_columns_);
    tabulate(problem_.n, kOut, {}, columns.first, count, out_columns_);
    LaneGroup<T>::cover(out_columns_, count, false, out_groups_);
    // Even when b is read in place, a ragged last panel is packed, so that no load runs past the array.
    first_packed_ = tiling_.b != Fetch::InPlace ? 0
                    : count % kLanes<T>         ? count - count % tiling_.tile_columns
                                                : count;
    find_sweeps();
  }

  void find_sweeps() {
    sweeps_end_ = sweeps_;
    for (int64_t column = 0; column < columns_.size(); column += tiling_.tile_columns) {
      const int width = static_cast<int>(std::min<int64_t>(tiling_.tile_columns, columns_.size() - column));
      const auto offset_of = [&](int64_t at) { return out_columns_[at].offset - at; };
      bool is_plain = tile_.to.activation != Activation::Gelu;
      for (int64_t at = column; at < column + width; at += kLanes<T>)
        is_plain &= out_groups_[at / kLanes<T>].is_plain() && offset_of(at) == offset_of(column);
      Sweep* const last = sweeps_end_ - 1;
      if (column > 0 && last->width == width && last->is_plain == is_plain &&
          (!is_plain || offset_of(column) == offset_of(last->column))) {
        ++last->panels;
      } else {
        *sweeps_end_++ = {column, 1, width, is_plain};
      }
    }
  }

  void start_strip(Range rows, bool finishes = true) {
    if (rows == strip_ && !bias_on_rows_) return;  // As in the last batch, or the last block of depth.
    strip_ = finishes ? rows : Range{0, 0};
    if (bias_on_rows_) {
      tabulate(problem_.m, kBias, {}, rows.first, rows.size(), a_rows_);
      for (int64_t i = 0; i < rows.size(); ++i) row_bias_[i] = bias_[a_rows_[i].offset];
    }
    tabulate(problem_.m, kA, problem_.a.origin, rows.first, rows.size(), a_rows_);
    if (finishes) tabulate(problem_.m, kOut, {}, rows.first, rows.size(), out_rows_);
  }

  void aim_at_rows(int64_t row_in_strip) {
    tile_.to.rows = out_rows_ + row_in_strip;
    tile_.to.row_bias = bias_on_rows_ ? row_bias_ + row_in_strip : nullptr;
  }

  void aim_at_columns(int64_t column) {
    tile_.to.columns = out_groups_ + column / kLanes<T>;
    tile_.to.column_bias = bias_ && !bias_on_rows_ ? column_bias_ + column : nullptr;
  }

  void multiply_block(Range rows, Range depths, bool is_last) {
    start_depths(depths);
    tile_.finishes = is_last && !tiling_.turns_out;
    tile_.partial_step = ceil_div(columns_.size(), kLanes<T>);
    for (int64_t first = rows.first; first < rows.end; first += kStripRows) {
      const Range strip = rows.piece(first, kStripRows);
      Vec<T>* const sums = partial_ + (in_blocks_ ? first - rows.first : 0) * tile_.partial_step;
      start_strip(strip, is_last);
      if (tiling_.a != Fetch::InPlace) pack_strip(strip);
      for (int row = 0, tile = 0, count; row < strip.size(); row += count, ++tile) {
        count = rows_of_next_tile(strip.size() - row);
        point_at_rows(tile, row, count);
        aim_at_rows(row);
        if (tiling_.prefetches && count > 2) prefetch_next_tile(row, count);
        sweep_panels(count, sums + row * tile_.partial_step);
      }
      if (is_last && tiling_.turns_out) finish_turned(strip.size(), sums);
    }
  }

  // Two rows have too few sums to keep the multipliers busy, so the last two tiles share their rows.
  int rows_of_next_tile(int64_t left) const {
    const bool shares =
        left > tiling_.tile_rows && left <= tiling_.tile_rows + 2 && tiling_.a == Fetch::InPlace;
    return static_cast<int>(shares ? (left + 1) / 2 : std::min<int64_t>(tiling_.tile_rows, left));
  }

  // Out is contiguous along m, so squares of sums are transposed, and rows and columns change places.
  void finish_turned(int64_t rows, const Vec<T>* sums) {
    constexpr int lanes = kLanes<T>;
    LaneGroup<T> groups[kStripRows / lanes];
    LaneGroup<T>::cover(out_rows_, rows, false, groups);
    Destination<T> to = tile_.to;
    for (int64_t column = 0; column < columns_.size(); column += lanes) {
      const int width = static_cast<int>(std::min<int64_t>(lanes, columns_.size() - column));
      to.rows = out_columns_ + column;
      to.row_bias = bias_ && !bias_on_rows_ ? column_bias_ + column : nullptr;
      for (int64_t ahead = column + lanes; ahead < std::min(columns_.size(), column + 2 * lanes); ++ahead)
        for (int64_t row = 0; row < rows; row += 64 / sizeof(T))
          __builtin_prefetch(to.out + out_columns_[ahead].offset + out_rows_[row].offset, 1);
      for (int64_t row = 0; row < rows; row += lanes) {
        Vec<T> square[lanes], turned[lanes][1];
        PK_UNROLL
        for (int i = 0; i < lanes; ++i)
          square[i] = sums[std::min(row + i, rows - 1) * tile_.partial_step + column / lanes];
        transpose<T>(square);
        to.columns = groups + row / lanes;
        to.column_bias = bias_on_rows_ ? row_bias_ + row : nullptr;
        to.is_plain = width == lanes && to.columns->is_plain() && to.activation != Activation::Gelu;
        for_each_sum(turned, [&](Vec<T>& sum, int i, int) { sum = square[i]; });
        to.is_plain ? finish_tile<T>(to, 0, turned) : finish_tile(to, square, width, 1);
      }
    }
  }

  void start_depths(Range depths) {
    depth_ = depths.size();
    if (depth_ == 0) return;
    if (!(depths == depths_)) {  // Or else as in the last batch.
      depths_ = depths;
      tabulate(problem_.k, kA, {}, depths.first, depth_, a_depths_);
      tabulate(problem_.k, kB, {}, depths.first, depth_, b_depths_);
      tile_.a_step = tiling_.a == Fetch::InPlace ? problem_.k.back().step[kA].offset : kPackedRows<T>;
      if (tiling_.a == Fetch::InPlace) runs_.start_depths(a_depths_, depth_, tile_.a_step);
    }
    const int64_t width = columns_.size() - first_packed_;
    if (is_narrow()) {
      pack<T>(tiling_.b, {b_, problem_.b.window, b_depths_, depth_, b_columns_, width, packed_b_,
                          static_cast<int>(round_up(depth_, kLanes<T>)), pack_groups_});
    } else if (width > 0) {
      pack<T>(tiling_.b, {b_, problem_.b.window, b_columns_ + first_packed_, width, b_depths_, depth_,
                          packed_b_, tiling_.tile_columns, pack_groups_,
                          problem_.n.size() == 1 && problem_.n[0].step[kB].offset == 1});
    }
  }

  const T* a_in_place() const { return a_ + (is_lanewise() ? columns_.first : 0); }

  void point_at_rows(int64_t tile, int64_t first, int count) {
    if (depth_ == 0) {
      tile_.runs = tile_.runs_end = nullptr;
    } else if (tiling_.a == Fetch::InPlace) {
      runs_.point_at_rows(tile_, a_in_place(), a_rows_ + first, count);
    } else {
      const int64_t start = kPackedRows<T> == kStripRows ? first : tile * kPackedRows<T> * depth_;
      runs_.point_at_panel(tile_, packed_a_ + start, count, depth_);
    }
  }

  void pack_strip(Range strip) {
    PackJob<T> job{a_,     problem_.a.window, a_rows_,        strip.size(), a_depths_,
                   depth_, packed_a_,         kPackedRows<T>, pack_groups_};
    constexpr int advance = kPackedRows<T> == kStripRows ? kStripRows : kFullRows;
    const Level& inner = problem_.m.back();
    if (tiling_.a == Fetch::Copied && tiling_.tile_rows == kFullRows && !problem_.a.window.clips &&
        depth_ >= 4 && inner.step[kA].offset == 1 &&
        strip.first % inner.size + kStripRows + kPackedRows<T> - advance <= inner.size)
      return pack_whole_panels<T, kPackedRows<T>, advance>(job, ceil_div(strip.size(), advance));
    Place padded[kMostPackedRows];
    if constexpr (kPackedRows<T> != kStripRows) {
      // A panel is padded with the rows after its tile, which keeps its loads whole.
      Place rows[kStripRows + kMaxTileRows];
      const int64_t known = std::min(strip.size() + kMaxTileRows, size_of(problem_.m) - strip.first);
      tabulate(problem_.m, kA, problem_.a.origin, strip.first, known, rows);
      job.across = padded, job.width = 0;
      for (int64_t row = 0; row < strip.size(); row += tiling_.tile_rows) {
        job.width = round_up(job.width, kMaxTileRows);
        for (int64_t i = row; i < row + kMaxTileRows; ++i) {
          padded[job.width + i - row] = rows[std::min(i, known - 1)];
        }
        job.width += std::min<int64_t>(kMaxTileRows, known - row);
      }
    }
    pack<T>(tiling_.a, job);
  }

  void prefetch_next_tile(int64_t row, int count) {
    tile_.ahead.clear();
    if (depth_ > 0 && tiling_.a == Fetch::InPlace)
      runs_.prefetch_next_rows(tile_, a_in_place(), a_rows_ + row, count, columns_.size());
    if (tile_.finishes && sweeps_->is_plain) {
      const int64_t step = out_rows_[row + 1].offset - out_rows_[row].offset;
      tile_.ahead.add(tile_.to.out + out_rows_[row].offset + out_columns_->offset + count * step,
                      sweeps_->panels * sweeps_->width, count, step);
    }
    const bool asks_inside = !is_lanewise() && count == kFullRows &&
                             sweeps_->width == kTileVectors * kLanes<T> && tiling_.b != Fetch::InPlace;
    tile_.ahead.start(sweeps_->panels, asks_inside ? depth_ / kStepsALine : 0);
  }

  void sweep_panels(int rows, Vec<T>* sums) {
    if (is_narrow()) {
      tile_.partial = sums, tile_.b = packed_b_, tile_.b_step = round_up(depth_, kLanes<T>);
      aim_at_columns(0);
      return narrow_kernel(tile_, rows, sweeps_->width);
    }
    for (const Sweep* sweep = sweeps_; sweep != sweeps_end_; ++sweep) {
      const int vectors = static_cast<int>(ceil_div(sweep->width, kLanes<T>));
      const bool is_packed = sweep->column >= first_packed_;
      int64_t column = sweep->column;
      const auto aim_at_panels = [&](int64_t panels, int width) {
        tile_.b = is_packed ? packed_b_ + (column - first_packed_) * depth_
                            : b_ + b_columns_[column].offset + b_depths_->offset;
        tile_.b_step = is_packed ? tiling_.tile_columns : problem_.k.back().step[kB].offset;
        tile_.panels = panels, tile_.panel_step = is_packed ? tiling_.tile_columns * depth_ : width;
        tile_.column = column, tile_.partial = sums + column / kLanes<T>;
        aim_at_columns(column);
        column += panels * width;
      };
      tile_.last_lanes = first_lanes(sweep->width - (vectors - 1) * kLanes<T>);
      tile_.to.is_plain = sweep->is_plain;
      int64_t left = sweep->panels;
      if (rows <= 2 && !is_packed && !is_lanewise() && vectors == kTileVectors) {
        aim_at_panels(left / panels_at_once(rows), sweep->width * panels_at_once(rows));
        wide_kernel_for<T>(rows)(tile_);
        left %= panels_at_once(rows);
      }
      if (left == 0) continue;
      aim_at_panels(left, sweep->width);
      micro_kernel_for<T>(rows, vectors, is_lanewise(), tile_)(tile_);
    }
  }

  // All of m is one strip here.
  void multiply_by_dots(Range m, Range k) {
    constexpr int group = std::max(4, kLanes<T>);
    start_strip(m);
    for (int64_t column = 0; column < columns_.size(); column += group) {
      const int count = static_cast<int>(std::min<int64_t>(group, columns_.size() - column));
      T sums[kMaxTileRows][group] = {};
      for (int j = 0; j < count; j += 4) {
        const T* b[4];
        for (int i = 0; i < 4; ++i)
          b[i] = b_ + b_columns_[column + std::min(j + i, count - 1)].offset + k.first;
        for (int64_t i = 0; i < m.size(); ++i)
          dot_kernel(a_ + a_rows_[i].offset + k.first, b, k.size(), sums[i] + j);
      }
      for (int64_t i = 0; i < m.size(); ++i) {
        for (int j = 0; j < count; j += kLanes<T>) {
          const Vec<T> vector = load(sums[i] + j);
          aim_at_rows(i);
          aim_at_columns(column + j);
          finish_tile(tile_.to, &vector, 1, 1);
        }
      }
    }
  }

  const Contraction& problem_;
  const Tiling& tiling_;
  char* const* inputs_;
  T* out_;
  bool bias_on_rows_ = false, in_blocks_;
  Tile<T> tile_{};

  // This batch.
  const T *a_, *b_, *bias_;
  // This block of columns.
  Range columns_{0, 0};
  Place *b_columns_, *out_columns_;
  LaneGroup<T>* out_groups_;
  Sweep *sweeps_, *sweeps_end_;
  T* column_bias_;
  int64_t first_packed_ = 0;
  // This block of depth.
  Range depths_{0, 0};
  int64_t depth_ = 0;
  Place *a_depths_, *b_depths_;
  T* packed_b_;
  // This strip of rows.
  Range strip_{0, 0};
  Place a_rows_[kStripRows], out_rows_[kStripRows];
  T row_bias_[kStripRows] = {};
  T* packed_a_;

  RunFinder<T> runs_{problem_, tiling_};
  LaneGroup<T>* pack_groups_;
  Vec<T>* partial_;
};

}  // namespace pk::cpu::PK_ISA
