// One thread's share of a contraction: the loops around the micro-kernel.
//
//   for each block of columns, of rows, of depth:   pack b, which then stays in the second-level cache
//     for each strip of rows:                       pack a, unless it can be read in place
//       for each tile of rows:                      micro-kernel, across the panels of b
//
// Threads share nothing, so there is no barrier. Between blocks of depth the sums wait in scratch, and out
// is touched only once.
#pragma once

#include "cpu/kernels/gemm_channels.h"
#include "cpu/kernels/gemm_ending.h"
#include "cpu/kernels/gemm_format.h"
#include "cpu/kernels/gemm_prepack.h"
#include "cpu/kernels/gemm_runs.h"
#include "cpu/kernels/gemm_tail.h"

namespace pk::cpu::PK_ISA {

template <class T>
class GemmTask {
 public:
  // `inputs` are the launch's pointers; `out` is out, or the workspace for one part of k.
  GemmTask(const Contraction& problem, const Tiling& tiling, const Format<T>& format, const Ending<T>& ending,
           char* const* inputs, char* out, int64_t residual_shift, const TailWork* tail = nullptr)
      : tail_(tail),
        problem_(problem),
        tiling_(tiling),
        format_(format),
        inputs_(inputs),
        stored_bytes_(format.registers.stored_bytes),
        out_bytes_(size_of(ending.out)),
        out_(out + problem.out_origin * out_bytes_),
        bias_(problem, problem.has_bias ? inputs[problem.epilogue.bias_input()] : nullptr, ending.bias),
        scale_(problem, problem.epilogue.has_scale ? inputs[2] : nullptr, DType::Float32) {
    BumpAllocator sizing;
    allocate_from(sizing);
    BumpAllocator allocator(thread_scratch(sizing.used()));
    allocate_from(allocator);
    set_up(tile_.to, problem.epilogue, ending, problem.has_bias, residual_shift);
    tile_.a_is_packed = tiling.a != Fetch::InPlace;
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
        const int64_t in_strip = (row - m.first) % tiling_.strip_rows;
        if (in_strip == 0) start_strip(m.piece(row, tiling_.strip_rows));
        for (int64_t column = 0; column < columns_.size(); column += kLanes<T>) {
          const T* from = sums + row * row_step + columns_.first + column;
          const LaneMask lanes = out_groups_[column / kLanes<T>].lanes();
          Vec<T> total = load_lanes(from, lanes);
          for (int64_t part = 1; part < parts; ++part)
            total = add_sums<T>(total, load_lanes(from + part * part_step, lanes), format_.sums_are_integers);
          aim_at(in_strip, column);
          tile_.to.finish(&total, 1, 1);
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
  bool is_prepacked() const { return tiling_.b == Fetch::Prepacked; }

  bool gathers_rows() const {
    return tiling_.a == Fetch::InPlace && stored_bytes_ != sizeof(T) && !is_lanewise();
  }
  int64_t words_in(int64_t depth) const {
    return format_.registers.group == 1 ? depth : ceil_div(depth, format_.registers.group);
  }
  // With room for gather_rows to overrun, which also keeps the rows out of one another's cache sets.
  int64_t gathered_step() const { return round_up(words_in(tiling_.block_depth), kLanes<T>) + kLanes<T>; }

  void allocate_from(BumpAllocator& allocator) {
    const int64_t columns = tiling_.block_columns, depth = tiling_.block_depth, words = words_in(depth);
    const bool in_blocks = ceil_div(whole_depth_, tiling_.k_parts) > depth && tiling_.method != Method::Dot;
    packed_b_ =
        allocator.take<T>(round_up(words, kLanes<T>) * (tiling_.b == Fetch::InPlace ? tiling_.tile_columns
                                                        : is_prepacked()            ? 0
                                                                                    : columns));
    packed_a_ = allocator.take<T>(tiling_.a != Fetch::InPlace ? words * kMostPackedRows
                                  : gathers_rows()            ? kMaxTileRows * gathered_step()
                                                              : 0);
    starts_ = allocator.take<T>(format_.find_starts ? columns : 0);
    bias_.allocate_from(allocator, columns), scale_.allocate_from(allocator, columns);
    b_columns_ = allocator.take<Place>(columns);
    out_columns_ = allocator.take<Place>(columns);
    a_depths_ = allocator.take<Place>(tiling_.a == Fetch::InPlace ? 0 : depth);
    b_depths_ = allocator.take<Place>(depth);
    out_groups_ = allocator.take<LaneGroup<T>>(columns / kLanes<T>);
    pack_groups_ =
        allocator.take<LaneGroup<T>>(std::max<int64_t>({columns, depth, kMostPackedRows}) / kLanes<T> + 1);
    sweeps_ = allocator.take<Sweep>(columns / tiling_.tile_columns);
    strip_.allocate_from(allocator), runs_.allocate_from(allocator);
    in_blocks_ = in_blocks;
    partial_ = allocator.take<Vec<T>>((in_blocks                       ? tiling_.block_rows
                                       : tiling_.turns_out             ? kStripRows
                                       : tiling_.method == Method::Dot ? kMaxTileRows
                                                                       : 0) *
                                      columns / kLanes<T>);
  }

  template <class Body>
  void for_each_column_block(int64_t batch, Range n, const Body& body) {
    const auto offset = [&](Role role) { return place_at(problem_.batch, role, {}, batch).offset; };
    a_ = inputs_[problem_.a.input] + offset(kA) * stored_bytes_;
    b_ = inputs_[problem_.b.input] + offset(kB) * stored_bytes_;
    tile_.to.out = out_ + offset(kOut) * out_bytes_;
    bias_.start_batch(batch), scale_.start_batch(batch);
    for (int64_t column = n.first; column < n.end; column += tiling_.block_columns) {
      start_columns(n.piece(column, tiling_.block_columns));
      body();
    }
  }

  void start_columns(Range columns) {
    const int64_t count = columns.size();
    bias_.start_columns(columns.first, count), scale_.start_columns(columns.first, count);
    if (columns == columns_) return;  // As in the last batch.
    columns_ = columns;
    if (!is_prepacked()) tabulate(problem_.n, kB, problem_.b.origin, columns.first, count, b_columns_);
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
      bool is_plain = true;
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
    if (finishes) bias_.start_rows(rows.first, rows.size()), scale_.start_rows(rows.first, rows.size());
    strip_.start(rows);
  }

  void aim_at(int64_t row_in_strip, int64_t column) {
    tile_.to.rows = strip_.in_out + row_in_strip, tile_.to.columns = out_groups_ + column / kLanes<T>;
    tile_.to.bias = bias_.at(row_in_strip, column), tile_.to.scale = scale_.at(row_in_strip, column);
  }

  void multiply_block(Range rows, Range depths, bool is_last) {
    start_depths(depths);
    tile_.finishes = is_last && !tiling_.turns_out;
    tile_.partial_step = ceil_div(columns_.size(), kLanes<T>);
    start_stream(is_last);
    // An infinite weight times the padding is NaN. So padding is skipped only after one tile, which skips
    // none, has shown that this block of b is finite.
    tile_.probes = tiling_.skips_padding, tile_.probe = Vec<T>{}, may_skip_ = false;
    for (int64_t first = rows.first; first < rows.end; first += tiling_.strip_rows) {
      const Range strip = rows.piece(first, tiling_.strip_rows);
      Vec<T>* const sums = partial_ + (in_blocks_ ? first - rows.first : 0) * tile_.partial_step;
      start_strip(strip, is_last);
      if (tiling_.a != Fetch::InPlace) pack_strip(strip);
      int64_t tail_first = 0;
      for (const TileRows& tile : strip_) {
        point_at_rows(tile);
        tile_.repeats = tile.repeats, tile_.repeat_step = tile.repeat_step;
        // The processor follows repeated tiles by itself.
        if (tiling_.prefetches && !tiling_.repeats_tiles && tile.count > 2)
          prefetch_next_tile(tile, rows.end - first - tile.first);
        sweep_panels(tile.first, tile.count, sums + tile.first * tile_.partial_step);
        if (tile_.probes) tile_.probes = false, may_skip_ = sum_lanes<T>(tile_.probe) == 0;
        const int64_t done = tile.end();
        if (is_last && tail_ && (done == strip.size() || done - tail_first >= kStripRows)) {
          tail_->finish_strip(tile_.to.out, strip_.in_out + tail_first, done - tail_first, columns_.first,
                              columns_.size());
          tail_first = done;
        }
      }
      if (is_last && tiling_.turns_out) finish_turned(strip.size(), sums);
    }
  }

  // Out is contiguous along m, so squares of sums are transposed, and rows and columns change places.
  void finish_turned(int64_t rows, const Vec<T>* sums) {
    constexpr int lanes = kLanes<T>;
    LaneGroup<T> groups[kStripRows / lanes];
    LaneGroup<T>::cover(strip_.in_out, rows, false, groups);
    Destination<T> to = tile_.to;
    for (int64_t column = 0; column < columns_.size(); column += lanes) {
      const int width = static_cast<int>(std::min<int64_t>(lanes, columns_.size() - column));
      to.rows = out_columns_ + column;
      for (int64_t ahead = column + lanes; ahead < std::min(columns_.size(), column + 2 * lanes); ++ahead)
        for (int64_t row = 0; row < rows; row += kCacheLine / sizeof(T))
          __builtin_prefetch(to.out + (out_columns_[ahead].offset + strip_.in_out[row].offset) * out_bytes_,
                             1);
      for (int64_t row = 0; row < rows; row += lanes) {
        Vec<T> square[lanes], turned[lanes][1];
        PK_UNROLL
        for (int i = 0; i < lanes; ++i)
          square[i] = sums[std::min(row + i, rows - 1) * tile_.partial_step + column / lanes];
        transpose<T>(square);
        to.columns = groups + row / lanes;
        to.bias = bias_.at(row, column).turned(), to.scale = scale_.at(row, column).turned();
        to.is_plain = width == lanes && to.columns->is_plain();
        for_each_sum(turned, [&](Vec<T>& sum, int i, int) { sum = square[i]; });
        to.is_plain ? finish_tile<true>(to, 0, turned) : to.finish(square, width, 1);
      }
    }
  }

  void start_depths(Range depths) {
    depth_ = depths.size(), words_ = words_in(depth_);
    if (depth_ > 0 && !(depths == depths_)) {  // Or else as in the last batch.
      depths_ = depths;
      if (tiling_.a != Fetch::InPlace) tabulate(problem_.k, kA, {}, depths.first, depth_, a_depths_);
      if (!is_prepacked()) tabulate(problem_.k, kB, {}, depths.first, depth_, b_depths_);
      const int64_t step = problem_.k.back().step[kA].offset;
      tile_.a_step = tiling_.a != Fetch::InPlace ? kPackedRows<T> : gathers_rows() ? 1 : step;
      if (tiling_.a == Fetch::InPlace) runs_.start_depths(depths);
    }
    const int64_t width = columns_.size() - first_packed_;
    if (is_narrow()) {
      format_.pack_b(tiling_.b, {b_, problem_.b.window, b_depths_, depth_, b_columns_, width, width,
                                 packed_b_, static_cast<int>(round_up(depth_, kLanes<T>)), pack_groups_});
    } else if (width > 0 && !is_prepacked()) {
      const PackJob<T> job{b_,
                           problem_.b.window,
                           b_columns_ + first_packed_,
                           width,
                           b_depths_,
                           depth_,
                           words_,
                           packed_b_,
                           tiling_.tile_columns,
                           pack_groups_,
                           problem_.n.size() == 1 && problem_.n[0].step[kB].offset == 1};
      if (depth_ > 0) format_.pack_b(tiling_.b, job);
      if (format_.find_starts) format_.find_starts(job, starts_);
    }
  }

  const T* prepacked_at(int64_t column, int64_t depth, int64_t width) const {
    return reinterpret_cast<const T*>(b_) + prepacked_offset<T>(whole_depth_, column, depth, width);
  }

  void start_stream(bool is_last) {
    if (tiling_.stream == Streaming::Weights) {
      const int64_t column = is_last ? columns_.end : columns_.first, depth = is_last ? 0 : depths_.end;
      const int64_t panels =
          ceil_div(std::min(columns_.size(), size_of(problem_.n) - column), tiling_.tile_columns);
      const char* const start =
          reinterpret_cast<const char*>(prepacked_at(column, depth, tiling_.tile_columns));
      const int64_t row_bytes = tiling_.tile_columns * sizeof(T);
      const int64_t length = std::min(tiling_.block_depth, whole_depth_ - depth) * row_bytes,
                    step = whole_depth_ * row_bytes;
      next_b_ = length == step ? NextBlock(start, panels * step) : NextBlock(start, length, panels, step);
    } else if (tiling_.stream == Streaming::Depth) {
      // The next blocks most likely lie as far on as these are long. A's last row reaches furthest.
      const Level& inner = problem_.k.back();
      const int64_t in_a = place_at(problem_.m, kA, problem_.a.origin, size_of(problem_.m) - 1).offset +
                           place_at(problem_.k, kA, {}, depths_.end - 1).offset;
      const int64_t in_b = b_columns_[columns_.size() - 1].offset + b_depths_[depth_ - 1].offset;
      next_a_ = {a_ + in_a * stored_bytes_, depth_ * inner.step[kA].offset * stored_bytes_};
      next_b_ = {b_ + in_b * stored_bytes_, depth_ * inner.step[kB].offset * stored_bytes_};
    }
  }

  const char* a_in_place() const { return a_ + (is_lanewise() ? columns_.first * stored_bytes_ : 0); }

  void point_at_rows(const TileRows& rows) {
    const int64_t tile = &rows - strip_.begin(), first = rows.first;
    const int count = rows.count;
    if (depth_ == 0) {
      tile_.runs = tile_.runs_end = nullptr;
    } else if (tiling_.a == Fetch::InPlace) {
      runs_.point_at_rows(tile_, a_in_place(), strip_.in_a, rows, may_skip_);
      if (!gathers_rows()) return;
      format_.gather_rows(tile_, count, depth_, packed_a_, gathered_step());
      runs_.point_at_words(tile_, packed_a_, gathered_step(), count, words_);
    } else {
      const int64_t start = kPackedRows<T> == kStripRows ? first : tile * kPackedRows<T> * words_;
      runs_.point_at_words(tile_, packed_a_ + start, 1, count, words_);
    }
  }

  void pack_strip(Range strip) {
    PackJob<T> job{a_,     problem_.a.window, strip_.in_a,    strip.size(), a_depths_, depth_,
                   words_, packed_a_,         kPackedRows<T>, pack_groups_};
    const Level& inner = problem_.m.back();
    if (tiling_.a == Fetch::Copied && tiling_.tile_rows == kFullRows && !problem_.a.window.clips &&
        suits_whole_panels(depth_, format_.registers.group) && inner.step[kA].offset == 1 &&
        strip.first % inner.size + kStripRows + kPackedRows<T> - kRowsAPanel<T> <= inner.size)
      return format_.pack_whole_tiles(job, ceil_div(strip.size(), kRowsAPanel<T>));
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
    format_.pack_a(tiling_.a, job);
  }

  void prefetch_next_tile(const TileRows& rows, int64_t rows_left) {
    // Past the strip's end, the next tile most likely lies as far on as this one is long.
    const bool is_known = &rows + 1 != strip_.end() && (&rows)[1].count > 1;
    const TileRows& nearest = (&rows)[is_known];
    const int count = nearest.count;
    const auto first_and_step = [&](const Place* places) {
      const int64_t first = places[nearest.first].offset, step = places[nearest.first + 1].offset - first;
      return std::pair{is_known ? first : first + count * step, step};
    };
    tile_.ahead.clear();
    if (depth_ > 0 && tiling_.a == Fetch::InPlace && tiling_.stream != Streaming::Depth) {
      const auto [first, step] = first_and_step(strip_.in_a);
      runs_.prefetch_rows(tile_, a_in_place(), first, step, count, columns_.size());
    }
    if (tile_.finishes && sweeps_->is_plain) {
      const auto [first, step] = first_and_step(strip_.in_out);
      tile_.ahead.add(tile_.to.out + (first + out_columns_->offset) * out_bytes_,
                      sweeps_->panels * sweeps_->width * out_bytes_, count, step * out_bytes_);
    }
    const int64_t asks = sweeps_->panels * words_ / kStepsALine;
    // Weights that came early would leave the cache again, but tiles that skip taps come last and ask for
    // little.
    if (tiling_.stream == Streaming::Depth ||
        (tiling_.stream == Streaming::Weights && (rows_left <= 2 * kStripRows || tiling_.skips_padding))) {
      const int64_t bytes = std::max(asks - tile_.ahead.lines(), asks / 2) * kCacheLine;
      next_a_.hand_over(tile_.ahead, next_b_.hand_over(tile_.ahead, bytes));
    }
    const bool asks_inside = !is_lanewise() &&
                             rows.count >= (tile_.a_step == 1 ? kFullRows - 2 : kFullRows) &&
                             sweeps_->width == kTileVectors * kLanes<T> && tiling_.b != Fetch::InPlace;
    tile_.ahead.start(sweeps_->panels, asks_inside ? words_ / kStepsALine : 0);
  }

  void sweep_panels(int first_row, int rows, Vec<T>* sums) {
    if (is_narrow()) {
      tile_.partial = sums, tile_.b = packed_b_, tile_.b_step = round_up(depth_, kLanes<T>);
      aim_at(first_row, 0);
      return narrow_kernel(tile_, rows, sweeps_->width);
    }
    for (const Sweep* sweep = sweeps_; sweep != sweeps_end_; ++sweep) {
      const int vectors = static_cast<int>(ceil_div(sweep->width, kLanes<T>));
      const bool is_packed = sweep->column >= first_packed_;
      int64_t column = sweep->column;
      const auto aim_at_panels = [&](int64_t panels, int width) {
        if (is_prepacked()) {
          tile_.b = prepacked_at(columns_.first + column, depths_.first, sweep->width);
          tile_.b_step = vectors * kLanes<T>, tile_.panel_step = round_up(width, kLanes<T>) * whole_depth_;
        } else if (is_packed) {
          tile_.b = packed_b_ + (column - first_packed_) * words_;
          tile_.b_step = tiling_.tile_columns, tile_.panel_step = tiling_.tile_columns * words_;
        } else {
          tile_.b = b_ + (b_columns_[column].offset + (depth_ ? b_depths_->offset : 0)) * stored_bytes_;
          tile_.b_step = problem_.k.back().step[kB].offset, tile_.panel_step = width;
        }
        tile_.panels = panels;
        tile_.column = column, tile_.partial = sums + column / kLanes<T>;
        tile_.starts = starts_ + (format_.find_starts ? column : 0);
        aim_at(first_row, column);
        column += panels * width;
      };
      tile_.last_lanes = first_lanes(sweep->width - (vectors - 1) * kLanes<T>);
      tile_.to.is_plain = sweep->is_plain;
      int64_t left = sweep->panels;
      const bool is_from_memory = !is_packed || (is_prepacked() && sweep->width == kTileVectors * kLanes<T>);
      if (rows <= 2 && is_from_memory && !is_lanewise() && vectors == kTileVectors) {
        aim_at_panels(left / kPanelsAtOnce, sweep->width * kPanelsAtOnce);
        tile_.second_panel = tile_.panel_step / kPanelsAtOnce;
        format_.wide_kernel(rows)(tile_);
        left %= kPanelsAtOnce;
      }
      if (left == 0) continue;
      aim_at_panels(left, sweep->width);
      const auto kernel_for = is_lanewise() ? format_.lanewise
                              : is_packed   ? format_.over_packed_b
                                            : format_.over_b_in_place;
      kernel_for(rows, vectors, tile_)(tile_);
    }
  }

  // All of m is one strip here. Four columns at once come from four quarters of the block, since memory gives
  // several long streams faster than one.
  void multiply_by_dots(Range m, Range k) {
    start_strip(m);
    const int64_t count = columns_.size(), quarter = ceil_div(count, 4), step = round_up(count, kLanes<T>);
    T* const sums = reinterpret_cast<T*>(partial_);
    for (int64_t i = 0; i < m.size(); ++i) store(sums + (i + 1) * step - kLanes<T>, Vec<T>{});
    for (int64_t first = 0; first < quarter; ++first) {
      int64_t columns[4];
      const void* b[4];
      for (int j = 0; j < 4; ++j) {
        columns[j] = std::min(first + j * quarter, count - 1);
        b[j] = b_ + (b_columns_[columns[j]].offset + k.first) * stored_bytes_;
      }
      for (int64_t i = 0; i < m.size(); ++i) {
        T four[4];
        format_.dot(a_ + (strip_.in_a[i].offset + k.first) * stored_bytes_, b, k.size(), four);
        for (int j = 0; j < 4; ++j) std::memcpy(sums + i * step + columns[j], four + j, sizeof(T));
      }
    }
    for (int64_t i = 0; i < m.size(); ++i) {
      aim_at(i, 0);
      tile_.to.is_plain = false;
      tile_.to.finish(partial_ + i * step / kLanes<T>, 1, static_cast<int>(step / kLanes<T>));
    }
  }

  const TailWork* tail_;
  const Contraction& problem_;
  const Tiling& tiling_;
  const Format<T>& format_;
  char* const* inputs_;
  int64_t stored_bytes_, out_bytes_;
  char* out_;
  Channels<T> bias_, scale_;
  int64_t whole_depth_ = size_of(problem_.k);
  bool in_blocks_;
  Tile<T> tile_{};

  // This batch.
  const char *a_, *b_;
  // This block of columns.
  Range columns_{0, 0};
  Place *b_columns_, *out_columns_;
  LaneGroup<T>* out_groups_;
  Sweep *sweeps_, *sweeps_end_;
  int64_t first_packed_ = 0;
  // This block of depth.
  Range depths_{0, 0};
  int64_t depth_ = 0, words_ = 0;
  Place *a_depths_, *b_depths_;
  T *packed_b_, *starts_;
  NextBlock next_a_, next_b_;
  bool may_skip_ = false;
  // This strip of rows.
  Strip strip_{problem_, tiling_};
  T* packed_a_;

  RunFinder<T> runs_{problem_, tiling_, stored_bytes_};
  LaneGroup<T>* pack_groups_;
  Vec<T>* partial_;
};

}  // namespace pk::cpu::PK_ISA
