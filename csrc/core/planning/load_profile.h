// The bytes in use at each step of a list, with changes and questions over a range in logarithmic time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

namespace pk {

// Ranges are half-open, and are clipped to the list.
class LoadProfile {
 public:
  explicit LoadProfile(int64_t steps) : steps_(steps), nodes_(4 * steps + 2) {}

  void add(int64_t first, int64_t end, int64_t bytes) { add(1, 0, steps_, first, end, bytes); }
  int64_t highest(int64_t first, int64_t end) const {
    return std::max<int64_t>(0, highest(1, 0, steps_, first, end));
  }

 private:
  static constexpr int64_t kNothing = std::numeric_limits<int64_t>::min() / 2;

  struct Node {
    int64_t added = 0;    // To every step under it.
    int64_t highest = 0;  // Counting `added`, but not what was added higher up.
  };

  void add(size_t node, int64_t low, int64_t high, int64_t first, int64_t end, int64_t bytes) {
    if (std::max(first, low) >= std::min(end, high)) return;
    Node& own = nodes_[node];
    if (first <= low && high <= end) {
      own.added += bytes, own.highest += bytes;
      return;
    }
    const int64_t middle = (low + high) / 2;
    add(2 * node, low, middle, first, end, bytes);
    add(2 * node + 1, middle, high, first, end, bytes);
    own.highest = own.added + std::max(nodes_[2 * node].highest, nodes_[2 * node + 1].highest);
  }

  int64_t highest(size_t node, int64_t low, int64_t high, int64_t first, int64_t end) const {
    if (std::max(first, low) >= std::min(end, high)) return kNothing;
    if (first <= low && high <= end) return nodes_[node].highest;
    const int64_t middle = (low + high) / 2;
    return nodes_[node].added + std::max(highest(2 * node, low, middle, first, end),
                                         highest(2 * node + 1, middle, high, first, end));
  }

  int64_t steps_;
  std::vector<Node> nodes_;
};

}  // namespace pk
