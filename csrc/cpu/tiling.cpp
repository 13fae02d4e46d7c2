// Costs are rough counts of cycles, in which one vector multiply-add is 1. They need only rank the choices.
#include "cpu/tiling.h"

#include <cmath>
#include <cstdlib>

#include "core/errors.h"
#include "cpu/machine.h"
#include "cpu/thread_pool.h"

namespace pk::cpu {
namespace {

constexpr double kCopyVector = 4;           // Load a vector from beyond the first-level cache and store it.
constexpr double kTransposeVector = 8;      // The same, with its share of a transpose.
constexpr double kMoveElement = 1.5;        // Gather or scatter one element.
constexpr double kScatterElement = 6;       // Write one element of out on its own.
constexpr double kStartRun = 7;             // Load a tile's row pointers and enter the inner loop.
constexpr double kMaskLanes = 3;            // The factor for packing vectors that may be partly padding.
constexpr double kBoundLane = 40;           // Find where in the image a lane to be packed lies.
constexpr double kCutRun = 30;              // Find where a run leaves the image, for rows on one pixel.
constexpr double kCutRunOfPixels = 75;      // The same, where each row is another pixel.
constexpr double kStartStream = 200;        // Wait for memory until the processor's prefetcher has caught on.
constexpr double kStreamVector = 0.5;       // Read a vector of `a` in place, mostly hidden by the arithmetic.
constexpr double kShortRunsFromMemory = 2;  // A strip of a is copied in shorter runs than a block of b.
constexpr double kGatherShortRun = 20;      // Convert a run that does not fill a vector.
constexpr double kSumLanes = 10;            // Add up a vector's lanes and deliver the sum.
constexpr int64_t kInPlaceBytes = 16 << 10;  // An operand this small is in the first-level cache anyway.

// With few rows, packing b is much of the work, and memory gives long rows of it fastest.
constexpr int64_t kFewRows = 128, kShallowDepth = 64;
constexpr int64_t kMaxDepth = 1024;  // Also bounds the rounding error of a long sum.
constexpr int64_t kMaxColumns = 4096;
constexpr int64_t kMostDotColumns = 1024;           // Enough for long streams. Their sums wait in scratch.
constexpr int64_t kMostRowsToStreamPast = 400;      // With more, waiting for b is a small part of the time.
constexpr int64_t kLongStripRows = 9 * kStripRows;  // It holds those rows, and several rows of most images.
// Beyond these, packing `a` is repaid, and a block that fits the cache is too shallow.
constexpr int64_t kMostStreamedColumns = 128, kMostStreamedStep = 384;
constexpr int64_t kMostWaitingBytes = 3 << 19;  // Of sums. With the blocks, they then fit one huge page.
constexpr double kGroupRow = 300;  // A row must have this many products with the border for grouping to pay.
constexpr int64_t kSmallTileSteps = 300;  // Finding a smaller tile's rows takes over a tenth of its time.
constexpr double kStartTask = 8000;       // Claim a task and fill its tables.
constexpr double kUnevenness = 0.1;  // The share of its last task for which a thread waits on a slower one.
constexpr double kMostTasksAThread = 16;

// How many elements in a row are neighbours in memory, at the inner end of an axis.
int64_t contiguous_run(const Axis& axis, Role role) {
  int64_t run = 1;
  for (int i = axis.size() - 1; i >= 0 && axis[i].step[role].offset == run; --i) run *= axis[i].size;
  return run;
}

int64_t span_of(const Axis& axis, Role role) {
  int64_t span = 0;
  for (const Level& level : axis) span += (level.size - 1) * std::abs(level.step[role].offset);
  return span;
}

// Roughly the share of a's rows that have a tap in the padding.
double border_share(const Contraction& problem) {
  const Window& window = problem.a.window;
  if (!window.clips) return 0;
  double share = 0;
  for (const Level& level : problem.k) {
    const Place reach = level.step[kA] * (level.size - 1);
    share += std::abs(reach.y) / std::max(1.0, 1.0 * window.height) +
             std::abs(reach.x) / std::max(1.0, 1.0 * window.width);
  }
  return std::min(1.0, share);
}

// The cost for each element of moving runs of this length.
double move_cost(int64_t run, double vector_cost, int lanes) {
  return std::min(kMoveElement, vector_cost / static_cast<double>(std::min<int64_t>(run, lanes)));
}

struct FetchChoice {
  Fetch fetch;
  double cost;  // For each element.
};

FetchChoice choose_packing(const Axis& own, const Axis& k, Role role, int lanes, bool clips = false) {
  const int64_t run = contiguous_run(own, role);
  double copied = move_cost(run, kCopyVector, lanes);
  double transposed = move_cost(contiguous_run(k, role), kTransposeVector, lanes);
  if (clips) {
    const double bounding = kBoundLane / std::clamp<int64_t>(size_of(k), 1, kMaxDepth / 4);
    copied = copied * (run < lanes ? kMaskLanes : kMaskLanes / 2) + bounding,
    transposed = transposed * kMaskLanes + bounding;
  }
  return transposed < copied ? FetchChoice{Fetch::Transposed, transposed}
                             : FetchChoice{Fetch::Copied, copied};
}

// One way round of a problem, with all but the blocks and the tasks decided.
class Candidate {
 public:
  Candidate(const Contraction& problem, const Registers& registers)
      : registers_(registers),
        batch_(size_of(problem.batch)),
        m_(size_of(problem.m)),
        n_(size_of(problem.n)),
        k_(size_of(problem.k)),
        a_span_(span_of(problem.m, kA) + span_of(problem.k, kA)),
        has_bias_on_rows_(span_of(problem.m, kBias) != 0),
        border_share_(border_share(problem)) {
    const int lanes = registers.lanes;
    const int vectors = static_cast<int>(std::min<int64_t>(ceil_div(n_, lanes), registers.vectors));
    tiling_.method = problem.lanewise ? Method::Lanewise : Method::Outer;
    tiling_.tile_rows = tile_rows_for(vectors, registers.vectors);
    tiling_.tile_columns = vectors * lanes;
    const int64_t out_run = n_ == 1 ? 1 : contiguous_run(problem.n, kOut);
    const double as_it_lies =
        out_run == 1 && n_ > 1 ? kScatterElement : move_cost(out_run, kCopyVector, lanes);
    const int64_t turned_run = contiguous_run(problem.m, kOut);
    const double turned = 1.5 * move_cost(turned_run, kTransposeVector, lanes) * round_up(n_, lanes) / n_;
    tiling_.turns_out = turned_run > 1 && turned < as_it_lies;
    out_cost_ = tiling_.turns_out ? turned : as_it_lies;
    tiling_.prefetches =
        1.0 * batch_ * (1.0 * k_ * (m_ + n_) + 1.0 * m_ * n_) * registers.stored_bytes > l2_cache_bytes();
    // One vector across needs a load for every multiply.
    multiply_cost_ = vectors == 1 || problem.lanewise ? 1.3 : 1;
    multiply_cost_ /= registers.group;
    choose_a_fetch(problem);
    choose_b_fetch(problem);
    consider_narrow(problem);
    consider_dot(problem);
    consider_prepacked(problem);
  }

  double cost() const { return static_cast<double>(batch_) * cost_of(m_, n_, k_); }

  Tiling finish() {
    tiling_.batch_parts = tiling_.m_parts = tiling_.n_parts = tiling_.k_parts = 1;
    tiling_.threads = threads_worth(cost());
    if (tiling_.threads > 1) choose_tasks();
    tiling_.turns_out &= tiling_.k_parts == 1 && tiling_.method != Method::Dot;
    choose_blocks();
    choose_strips();
    return tiling_;
  }

 private:
  void choose_a_fetch(const Contraction& problem) {
    const bool clips = problem.a.window.clips;
    const FetchChoice packed = choose_packing(problem.m, problem.k, kA, registers_.lanes, clips);
    const Level& inner = problem.k.back();
    const Place step = inner.step[kA];
    const bool small = a_span_ * registers_.word_bytes < kInPlaceBytes;
    const bool streams = !small && can_stream_depth(problem);
    const bool has_runs = registers_.converts() ? step.offset == 1 && !step.moves_window()
                                                : step.offset == 1 || streams || (small && !clips);
    // Away from the image's edges a run goes on through the next level, if memory does.
    const int64_t run = std::max<int64_t>({1, inner.size, contiguous_run(problem.k, kA)});
    const double tiles_across =
        std::ceil(static_cast<double>(std::min(n_, wide_block())) / tiling_.tile_columns);
    const double in_place = registers_.converts()
                                ? gathering_cost(run)
                                : kStreamVector / registers_.lanes + cutting_cost(problem) +
                                      kStartRun * tiles_across / static_cast<double>(run * tiling_.tile_rows);
    const bool keep = problem.lanewise || k_ <= 1 || (has_runs && in_place < packed.cost);
    tiling_.a = keep ? Fetch::InPlace : packed.fetch;
    if (keep && streams) tiling_.stream = Streaming::Depth, depth_step_ = step.offset + inner.step[kB].offset;
    const bool is_cut_short = packed.fetch == Fetch::Copied && tiling_.prefetches;
    a_cost_ = keep ? in_place : packed.cost * (is_cut_short ? kShortRunsFromMemory : 1);
  }

  // Whether k is the outer axis of two narrow operands, so that a block of depth is one piece of each. Too
  // few columns would then use a packed `a` to repay the packing.
  bool can_stream_depth(const Contraction& problem) const {
    const int64_t a_step = problem.k.back().step[kA].offset, b_step = problem.k.back().step[kB].offset;
    return !problem.lanewise && !registers_.converts() && !problem.b.window.clips &&
           contiguous_run(problem.m, kA) >= tiling_.tile_rows && a_step > 1 && a_step <= 2 * m_ &&
           b_step >= n_ && b_step <= 2 * n_ && n_ <= kMostStreamedColumns &&
           a_step + b_step <= kMostStreamedStep;
  }

  // A run that moves across the image is cut wherever one of its tile's rows meets an edge.
  double cutting_cost(const Contraction& problem) const {
    const Level& inner = problem.k.back();
    if (!inner.step[kA].moves_window()) return 0;
    const double tiles_at_edges =
        std::min(1.0, border_share_ + 2.0 * tiling_.tile_rows / std::max<int64_t>(1, problem.a.window.width));
    const double each = problem.m.back().step[kA].moves_window() ? kCutRunOfPixels : kCutRun;
    return each * tiles_at_edges / (inner.size * tiling_.tile_rows);
  }

  // For each element of rows that are converted a tile at a time.
  double gathering_cost(int64_t run) const {
    const int64_t chunk = registers_.lanes * registers_.group;
    return (run < chunk ? kGatherShortRun : kCopyVector / 2 * ceil_div(run, chunk)) / run;
  }

  void choose_b_fetch(const Contraction& problem) {
    const FetchChoice packed =
        choose_packing(problem.n, problem.k, kB, registers_.lanes, problem.b.window.clips);
    const bool plain =
        !problem.b.window.clips && problem.k.size() == 1 && contiguous_run(problem.n, kB) == n_;
    // Packing pays only if a second tile of rows reads the block again, and from further than the first
    // cache.
    const bool can_stream = registers_.group == 1 && m_ <= kMostWidenedStreamRows && !problem.lanewise;
    const bool keep =
        plain && (can_stream || !registers_.converts()) &&
        (m_ <= tiling_.tile_rows ||
         (span_of(problem.n, kB) + span_of(problem.k, kB)) * registers_.word_bytes < kInPlaceBytes);
    tiling_.b = keep ? Fetch::InPlace : packed.fetch;
    b_cost_ = keep ? packed.cost / 2 : packed.cost;
  }

  void consider_narrow(const Contraction& problem) {
    const Level& inner = problem.k.back();
    if (problem.lanewise || registers_.group > 1 || k_ == 0 || n_ >= registers_.lanes ||
        tiling_.a != Fetch::InPlace || inner.step[kA].offset != 1)
      return;
    Candidate narrow = *this;
    const FetchChoice packed = choose_packing(problem.k, problem.n, kB, registers_.lanes);
    narrow.tiling_.method = Method::Narrow;
    narrow.tiling_.tile_rows = narrow_tile_rows(registers_.vectors);
    narrow.tiling_.b = packed.fetch, narrow.b_cost_ = packed.cost;
    // Each run ends with a whole vector's work.
    narrow.multiply_cost_ = (n_ > 1 ? 1.2 : 2) * round_up(inner.size, registers_.lanes) / inner.size;
    if (narrow.cost() < cost()) *this = narrow;
  }

  void consider_dot(const Contraction& problem) {
    if (problem.lanewise || problem.a.window.clips || problem.b.window.clips || m_ > kMaxTileRows) return;
    if (contiguous_run(problem.k, kA) != k_ || contiguous_run(problem.k, kB) != k_) return;
    Candidate dot = *this;
    dot.tiling_.method = Method::Dot;
    dot.tiling_.a = dot.tiling_.b = Fetch::InPlace;
    if (dot.cost() < cost()) *this = dot;
  }

  // Only where padding the last vector adds little to the weights.
  void consider_prepacked(const Contraction& problem) {
    const int lanes = registers_.lanes;
    if (!problem.may_pack_weights || problem.b.input != 1 || tiling_.method != Method::Outer ||
        tiling_.b == Fetch::InPlace || registers_.converts() || batch_ != 1 || k_ == 0 ||
        (n_ % lanes != 0 && n_ < 16 * lanes))
      return;
    tiling_.b = Fetch::Prepacked, b_cost_ = kCopyVector / 2 / lanes;
  }

  double cost_of(int64_t rows, int64_t columns, int64_t depth) const {
    const double m = rows, n = columns, k = depth, lanes = registers_.lanes;
    if (tiling_.method == Method::Dot)
      return m * n * (1.25 * std::ceil(k / lanes) + kSumLanes + out_cost_) + n * k * kStreamVector / lanes;
    const double multiplies = tiling_.method == Method::Narrow
                                  ? m * n * (k / lanes * multiply_cost_ + kSumLanes)
                                  : m * std::ceil(n / lanes) * k * multiply_cost_;
    const bool cuts_streams = tiling_.b == Fetch::InPlace && tiling_.prefetches && columns < n_;
    return multiplies + (cuts_streams ? k * kStartStream : 0) + n * k * b_cost_ + m * n * out_cost_ +
           m * k * a_cost_ * std::ceil(n / static_cast<double>(wide_block()));
  }

  // A task fetches whole lines of both operands, however few of their columns it uses.
  double streaming_cost(double depth) const {
    return 2 * depth * depth_step_ * kCopyVector / registers_.lanes;
  }

  // Half of the second-level cache. The rest is for a and out as they pass through.
  int64_t block_elements() const { return l2_cache_bytes() / 2 / registers_.word_bytes; }
  // Its columns then take 1 KiB each.
  int64_t wide_block() const {
    return round_up(block_elements() * registers_.word_bytes / 1024, tiling_.tile_columns);
  }

  // The grid of about one task a thread whose slowest task ends soonest.
  void choose_tasks() {
    const int threads = tiling_.threads;
    const int64_t row_tiles = ceil_div(m_, tiling_.tile_rows), panels = ceil_div(n_, tiling_.tile_columns);
    double best = INFINITY;
    const auto consider = [&](int64_t batch_parts, int64_t m_parts, int64_t n_parts, int64_t k_parts) {
      const int64_t rows = std::min(m_, ceil_div(row_tiles, m_parts) * tiling_.tile_rows);
      const int64_t columns = std::min(n_, ceil_div(panels, n_parts) * tiling_.tile_columns);
      double time = ceil_div(batch_, batch_parts) * cost_of(rows, columns, ceil_div(k_, k_parts));
      time += ceil_div(batch_, batch_parts) * streaming_cost(ceil_div(k_, k_parts));
      if (k_parts > 1) {
        const double sums =
            static_cast<double>(batch_) * m_ * std::ceil(1.0 * n_ / registers_.lanes) * k_parts;
        // The margin keeps workspace out of plans unless it buys real time.
        time = 1.02 * time + 3 * kCopyVector * sums / threads + 4000;
      }
      if (time >= best) return;
      best = time;
      tiling_.batch_parts = batch_parts, tiling_.m_parts = m_parts;
      tiling_.n_parts = n_parts, tiling_.k_parts = k_parts;
    };
    for (int64_t b = std::min<int64_t>(batch_, threads); b >= 1; --b)
      for (int64_t m = std::min(row_tiles, threads / b); m >= 1; --m)
        for (int64_t n = std::min(panels, threads / (b * m)); n >= 1; --n) {
          consider(b, m, n, 1);
          if (const int64_t k = std::min(threads / (b * m * n), k_ / 64); k > 1) consider(b, m, n, k);
        }

    refine_tasks(best);
  }

  // More tasks than threads even out a core that is slow or shared, but each may pack an operand again.
  void refine_tasks(double time) {
    const double rows = 1.0 * m_ / tiling_.m_parts, columns = 1.0 * n_ / tiling_.n_parts;
    const double batches = 1.0 * batch_ / tiling_.batch_parts, depth = 1.0 * k_ / tiling_.k_parts;
    int64_t *best_parts = &tiling_.batch_parts, best_factor = 1;
    double least_loss = INFINITY;
    const auto consider = [&](int64_t& parts, double most, double repeated_cost) {
      const double idle = kUnevenness * time, each = kStartTask + repeated_cost;
      const double factor =
          std::floor(std::max(1.0, std::min({std::sqrt(idle / each), most, kMostTasksAThread})));
      const double loss = idle / factor + (factor - 1) * each;
      if (loss < least_loss)
        least_loss = loss, best_parts = &parts, best_factor = static_cast<int64_t>(factor);
    };
    consider(tiling_.batch_parts, batches, 0);
    consider(tiling_.m_parts, rows / kStripRows,
             2 * batches * (columns * depth * b_cost_ + streaming_cost(depth)));
    // Each block of columns reads all of `a` in any case.
    if (tiling_.b != Fetch::InPlace && tiling_.stream != Streaming::Depth)
      consider(tiling_.n_parts, columns / (rows <= kFewRows ? kMaxColumns / 4 : wanted_columns()), 0);
    *best_parts *= best_factor;
  }

  // A packed `a` is packed again for each block of columns, so it wants wide blocks. Otherwise they are as
  // deep as they can be, so that fewer sums wait between them.
  int64_t wanted_columns() const {
    return tiling_.a != Fetch::InPlace
               ? wide_block()
               : round_up(block_elements() / std::clamp<int64_t>(k_, kMaxDepth / 8, kMaxDepth),
                          tiling_.tile_columns);
  }

  void choose_blocks() {
    const int64_t unit = tiling_.tile_columns;
    const int64_t rows = ceil_div(ceil_div(m_, tiling_.tile_rows), tiling_.m_parts) * tiling_.tile_rows;
    const int64_t columns = ceil_div(ceil_div(n_, unit), tiling_.n_parts) * unit;
    const int64_t depth = ceil_div(ceil_div(k_, tiling_.k_parts), registers_.group);  // In words.
    const bool packs_a = tiling_.a != Fetch::InPlace;
    int64_t most_depth = std::min(block_elements() / even_block(columns, wanted_columns(), unit),
                                  packs_a ? kMaxDepth / 4 : kMaxDepth);
    if (tiling_.b == Fetch::Copied && rows <= kFewRows)
      most_depth = std::min(most_depth, std::max({kShallowDepth, 2 * rows, block_elements() / columns}));
    if (tiling_.stream == Streaming::Depth)
      most_depth = std::clamp<int64_t>(block_elements() / 2 / depth_step_, 32, kMaxDepth / 2);
    if (tiling_.method == Method::Lanewise) most_depth = std::min<int64_t>(most_depth, 128);
    if (tiling_.b == Fetch::InPlace && columns * depth * registers_.word_bytes > kInPlaceBytes &&
        columns > unit)
      most_depth = kStreamedDepth;
    tiling_.block_depth =
        even_block(depth, most_depth, depth > most_depth ? std::min<int64_t>(16, most_depth) : 1);
    int64_t most_columns = std::min(kMaxColumns, block_elements() / tiling_.block_depth);
    // One or two rows are too little work to fetch a block behind, so they read long streams instead.
    const bool is_thin = tiling_.b == Fetch::Prepacked && m_ <= 2;
    if (is_thin) {
      tiling_.block_depth = even_block(depth, kMaxDepth, depth > kMaxDepth ? 16 : 1);
      most_columns = kMostDotColumns;
    }
    if (tiling_.method == Method::Dot) most_columns = kMostDotColumns;
    if (tiling_.b == Fetch::Prepacked && !is_thin && !packs_a) {
      tiling_.stream = Streaming::Weights, tiling_.prefetches = true;
      if (rows <= kMostRowsToStreamPast) {
        // Small blocks leave room for the next, and little to wait for at the start.
        tiling_.block_depth = even_block(depth, kMaxDepth / 2, depth > kMaxDepth / 2 ? 16 : 1);
        most_columns = block_elements() / 2 / tiling_.block_depth;
      }
    }
    tiling_.block_columns = even_block(columns, most_columns, unit);
    // Sums wait in scratch between blocks of depth, which bounds the rows.
    // A packed `a` has shallow blocks, whose packing of b takes more rows to repay.
    const int64_t most_sums =
        std::max(2 * block_elements(), packs_a ? kMostWaitingBytes / registers_.word_bytes : 0);
    const int64_t most_rows = most_sums / tiling_.block_columns;
    tiling_.block_rows = depth > tiling_.block_depth ? even_block(rows, most_rows, kStripRows) : rows;
    tiling_.block_depth *= registers_.group;
  }

  void choose_strips() {
    const bool is_plain =
        tiling_.method == Method::Outer && tiling_.a == Fetch::InPlace && !registers_.converts();
    tiling_.skips_padding = is_plain && border_share_ > 0;
    const bool may_be_long = is_plain && !tiling_.turns_out && !has_bias_on_rows_;
    tiling_.groups_rows = may_be_long && tiling_.skips_padding && tiling_.stream != Streaming::Depth &&
                          tiling_.k_parts == 1 && border_share_ < 1 &&
                          border_share_ * k_ * ceil_div(tiling_.block_columns, registers_.lanes) > kGroupRow;
    const int64_t tile_work = k_ * ceil_div(tiling_.block_columns, tiling_.tile_columns);
    tiling_.repeats_tiles = may_be_long && !tiling_.groups_rows && k_ > 0 && k_ <= tiling_.block_depth &&
                            tile_work <= kSmallTileSteps && tiling_.stream != Streaming::Depth;
    const bool is_reused =
        (tiling_.stream == Streaming::Weights && m_ / tiling_.m_parts <= kMostRowsToStreamPast) ||
        tiling_.stream == Streaming::Depth || tiling_.repeats_tiles;
    tiling_.strip_rows = may_be_long && (is_reused || tiling_.groups_rows) ? kLongStripRows : kStripRows;
  }

  Registers registers_;
  int64_t batch_, m_, n_, k_, a_span_;
  bool has_bias_on_rows_;
  double border_share_;
  int64_t depth_step_ = 0;  // With Streaming::Depth, the elements of a and b that each step of k passes.
  Tiling tiling_{};
  double multiply_cost_, a_cost_, b_cost_, out_cost_;
};

}  // namespace

Tiling choose_tiling(Contraction& problem, const Registers& registers) {
  problem.walk_a_forwards();
  Candidate given(problem, registers);
  if (problem.lanewise) return given.finish();
  problem.transpose();
  Candidate transposed(problem, registers);
  if (transposed.cost() < given.cost()) return transposed.finish();
  problem.transpose();
  return given.finish();
}

std::string Tiling::describe() const {
  std::string name = method == Method::Dot ? "dot"
                                           : text(method == Method::Outer    ? "gemm "
                                                  : method == Method::Narrow ? "narrow gemm "
                                                                             : "depthwise ",
                                                  tile_rows, "x", tile_columns);
  if (b == Fetch::Prepacked) name += " on packed weights";
  return k_parts > 1 ? text(name, " split-k ", k_parts) : name;
}

}  // namespace pk::cpu
