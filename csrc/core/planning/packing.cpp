// Decides how much effort packing gets: greedy passes first, then searches while there is enough to gain.
#include "core/planning/packing.h"

#include <algorithm>
#include <optional>
#include <queue>

#include "core/planning/pack_greedy.h"
#include "core/planning/pack_search.h"

namespace pk {
namespace {

using pack::Item;
using pack::Offsets;
using pack::Problem;
using pack::SearchResult;

// Above this many blocks, packing is a noticeable share of compiling, and settles for less.
constexpr int64_t kManyBlocks = 4096;

// An independent problem, and the best that is known of it.
struct Part {
  Problem problem;
  Offsets offsets;
  int64_t height = INT64_MAX;
  pack::Experience experience;
  int misses = 0;  // Searches that gave up.

  void offer(Offsets other) {
    const int64_t other_height = problem.height(other);
    if (other_height >= height) return;
    height = other_height;
    offsets = std::move(other);
  }
};

using Preference = std::pair<int64_t, int64_t> (*)(const Item&);
std::pair<int64_t, int64_t> largest(const Item& item) { return {item.size, item.length()}; }
std::pair<int64_t, int64_t> longest(const Item& item) { return {item.length(), item.size}; }
std::pair<int64_t, int64_t> earliest(const Item& item) { return {-item.first, item.end}; }
std::pair<int64_t, int64_t> latest(const Item& item) { return {item.end, -item.first}; }
std::pair<int64_t, int64_t> bulkiest(const Item& item) {
  return {std::min(item.size, INT64_MAX / item.length()) * item.length(), item.length()};
}

std::vector<int> order_by(const Problem& problem, Preference preference) {
  std::vector<std::pair<std::pair<int64_t, int64_t>, int>> keyed;
  for (int i = 0; i < problem.count(); ++i) keyed.emplace_back(preference(problem.items[i]), -i);
  std::sort(keyed.rbegin(), keyed.rend());
  std::vector<int> order;
  for (const auto& entry : keyed) order.push_back(-entry.second);
  return order;
}

// About what it takes the search to place every item once.
int64_t steps_per_descent(const Problem& problem) {
  return problem.count() * (200 + 6 * int64_t{problem.sections});
}

class Packer {
 public:
  Packer(const std::vector<Block>& blocks, const PackOptions& options, const Poll& poll)
      : count_(static_cast<int64_t>(blocks.size())), options_(options), poll_(poll) {
    for (Problem& problem : pack::independent_problems(blocks, options.alignment)) {
      bound_ = std::max(bound_, problem.lower_bound());
      parts_.emplace_back().problem = std::move(problem);
    }
  }

  Packing run() {
    for (Part& part : parts_) pack_greedily(part);
    if (bound_ <= options_.capacity) lower_highest();
    int64_t steps = options_.capacity_steps;
    for (Part& part : parts_) steps -= fit_capacity(part, steps);

    Packing packing{std::vector<int64_t>(count_), 0, bound_};
    for (const Part& part : parts_) {
      packing.height = std::max(packing.height, part.height);
      for (int i = 0; i < part.problem.count(); ++i)
        packing.offsets[part.problem.items[i].block] = part.offsets[i] * part.problem.unit;
    }
    return packing;
  }

 private:
  // Each pass is the best on some problems. First fit is skipped where it would cost far more than the rest.
  void pack_greedily(Part& part) const {
    const Problem& problem = part.problem;
    const bool many = count_ > kManyBlocks;
    const int64_t enough = std::min(bound_ + (many ? bound_ / 1000 : 0), std::max(bound_, options_.capacity));
    const int64_t pairs_per_item = many ? 16 : 64;
    std::optional<pack::FirstFit> first_fit;
    if (pack::FirstFit::pairs(problem) <= pairs_per_item * problem.count()) first_fit.emplace(problem);
    for (Preference preference : {largest, longest, bulkiest, earliest, latest}) {
      poll_();
      const std::vector<int> order = order_by(problem, preference);
      if (first_fit) part.offer(first_fit->pack(order));
      if (part.height > enough) part.offer(pack::fill_skyline(problem, order));
      if (part.height <= enough) return;
    }
  }

  // The effort grows with the blocks, up to 256, and with what could be gained, up to a tenth. That makes at
  // most 660 million steps, and 4 million for 20 blocks.
  int64_t deserved_steps(int64_t height) const {
    const int64_t gain = std::min(height - bound_, bound_);
    const int64_t thousandths = bound_ < 1'000'000 ? gain * 1000 / bound_ : gain / (bound_ / 1000);
    const int64_t size = std::min<int64_t>(count_, 256);
    const int64_t steps = 100 * size * size * (std::min<int64_t>(thousandths, 100) + 1);
    return count_ > kManyBlocks ? steps / 4 : steps;
  }

  // Works on whichever part is highest. It aims at the bound, and after each miss halfway nearer to what it
  // has. After kAims misses it starts over with twice the steps.
  void lower_highest() {
    constexpr int kAims = 4;
    std::priority_queue<std::pair<int64_t, size_t>> by_height;
    for (size_t at = 0; at < parts_.size(); ++at) by_height.emplace(parts_[at].height, at);
    for (int64_t spent = 0; !by_height.empty() && by_height.top().first > bound_;) {
      const size_t at = by_height.top().second;
      Part& part = parts_[at];
      const int64_t left = deserved_steps(part.height) - spent, descent = steps_per_descent(part.problem);
      if (left < descent) return;
      const int64_t target = part.height - 1 - ((part.height - 1 - bound_) >> (part.misses % kAims));
      spent += attempt(part, target, std::min(left, (4 * descent) << (part.misses / kAims)));
      by_height.pop();
      by_height.emplace(part.height, at);
    }
  }

  // Some of the steps go to the bound, which can be the easier target: with no slack, mistakes show sooner.
  int64_t fit_capacity(Part& part, int64_t limit) {
    int64_t spent = 0;
    const auto is_open = [&] {
      return spent < limit && bound_ <= options_.capacity && options_.capacity < part.height;
    };
    for (int64_t steps = 64 * steps_per_descent(part.problem); is_open();
         steps = std::min(2 * steps, limit)) {
      spent += attempt(part, options_.capacity, std::min(steps, limit - spent));
      if (is_open()) spent += attempt(part, bound_, std::min(steps / 4, limit - spent));
    }
    return spent;
  }

  // Searches one part at one height, and keeps what that shows. Returns the steps used.
  int64_t attempt(Part& part, int64_t target, int64_t steps) {
    SearchResult result = pack::search(part.problem, target, steps, part.experience, poll_);
    if (result.verdict == SearchResult::kFound) part.offer(std::move(result.offsets));
    if (result.verdict == SearchResult::kImpossible) bound_ = target + 1;
    if (result.verdict == SearchResult::kGaveUp) ++part.misses;
    return result.steps;
  }

  const int64_t count_;
  const PackOptions options_;
  const Poll& poll_;
  std::vector<Part> parts_;
  int64_t bound_ = 0;
};

}  // namespace

int64_t peak_bytes(const std::vector<Block>& blocks) {
  std::vector<std::pair<int64_t, int64_t>> changes;
  for (const Block& block : blocks) {
    changes.emplace_back(block.start, block.size);
    changes.emplace_back(block.end, -block.size);
  }
  std::sort(changes.begin(), changes.end());
  int64_t alive = 0, peak = 0;
  for (const auto& change : changes) peak = std::max(peak, alive += change.second);
  return peak;
}

Packing pack_blocks(const std::vector<Block>& blocks, const PackOptions& options, const Poll& poll) {
  return Packer(blocks, options, poll).run();
}

}  // namespace pk
