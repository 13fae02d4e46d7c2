// Greedy packing by filling the dips of a skyline.
#include <algorithm>
#include <climits>

#include "core/planning/pack_greedy.h"

namespace pk::pack {
namespace {

constexpr int kNone = INT_MAX;

// The spans of the items that are left, by rank, in a k-d tree over (first, end).
class SpanTree {
 public:
  SpanTree(const Problem& problem, const std::vector<int>& order) : leaf_of_(order.size()) {
    std::vector<Node> leaves;
    for (int i : order) {
      spans_.push_back({problem.items[i].first, problem.items[i].end});
      leaves.push_back({spans_.back(), static_cast<int>(leaves.size())});
    }
    size_t width = 1;
    while (width < leaves.size()) width *= 2;
    arrange(leaves.data(), leaves.size(), width, true);
    nodes_.resize(2 * width);
    for (size_t at = 0; at < leaves.size(); ++at) nodes_[leaf_of_[leaves[at].rank] = width + at] = leaves[at];
    for (size_t at = width - 1; at > 0; --at) join(at);
  }

  // Removes and returns the lowest rank whose span is within [first, end), or kNone.
  int take_within(int first, int end) {
    const int rank = lowest_within({first, end}, 1, kNone);
    if (rank == kNone) return kNone;
    nodes_[leaf_of_[rank]] = {};
    for (size_t at = leaf_of_[rank] / 2; at > 0; at /= 2) join(at);
    return rank;
  }

 private:
  struct Span {
    int first = 0, end = 0;
    bool holds(const Span& other) const { return first <= other.first && other.end <= end; }
  };
  struct Node {
    Span core{-1, INT_MAX};  // The latest first and the earliest end beneath it.
    int rank = kNone;        // The lowest beneath it.
  };

  // Ties may fall either way: the tree's shape changes no answer.
  static void arrange(Node* leaves, size_t count, size_t width, bool by_first) {
    if (count < 2) return;
    const size_t left = std::min(count, width / 2);
    std::nth_element(leaves, leaves + left, leaves + count, [&](const Node& a, const Node& b) {
      return by_first ? a.core.first < b.core.first : a.core.end < b.core.end;
    });
    arrange(leaves, left, width / 2, !by_first);
    arrange(leaves + left, count - left, width / 2, !by_first);
  }

  void join(size_t at) {
    const Node &a = nodes_[2 * at], &b = nodes_[2 * at + 1];
    nodes_[at] = {{std::max(a.core.first, b.core.first), std::min(a.core.end, b.core.end)},
                  std::min(a.rank, b.rank)};
  }

  int lowest_within(const Span& span, size_t at, int found) const {
    const Node& node = nodes_[at];
    if (node.rank >= found || !span.holds(node.core)) return found;
    if (span.holds(spans_[node.rank])) return node.rank;
    const size_t likelier = 2 * at + (nodes_[2 * at].rank != node.rank);
    return lowest_within(span, likelier ^ 1, lowest_within(span, likelier, found));
  }

  std::vector<Span> spans_;
  std::vector<size_t> leaf_of_;
  std::vector<Node> nodes_;
};

struct Ledge {
  int first, end;
  int64_t level;
};

}  // namespace

// What goes in one dip depends on no other, so a cursor walks to the nearest rather than the lowest.
Offsets fill_skyline(const Problem& problem, const std::vector<int>& order) {
  SpanTree unplaced(problem, order);
  Offsets offsets(problem.count());
  const Ledge wall{0, 0, INT64_MAX};
  std::vector<Ledge> left{wall}, right{wall};  // The ledges on each side of the cursor, the nearest last.
  Ledge here{0, problem.sections, 0};
  for (int placed = 0; placed < problem.count();) {
    const bool leftward = left.back().level <= right.back().level;
    std::vector<Ledge>& lower = leftward ? left : right;
    std::vector<Ledge>& higher = leftward ? right : left;
    const Ledge next = lower.back();
    if (next.level < here.level) {
      lower.pop_back();
      higher.push_back(here);
      here = next;
    } else if (next.level == here.level) {
      lower.pop_back();
      here = {std::min(here.first, next.first), std::max(here.end, next.end), here.level};
    } else if (const int rank = unplaced.take_within(here.first, here.end); rank != kNone) {
      const Item& item = problem.items[order[rank]];
      offsets[order[rank]] = here.level;
      ++placed;
      if (here.first < item.first) left.push_back({here.first, item.first, here.level});
      if (item.end < here.end) right.push_back({item.end, here.end, here.level});
      here = {item.first, item.end, here.level + item.size};
    } else {
      here.level = next.level;
    }
  }
  return offsets;
}

}  // namespace pk::pack
