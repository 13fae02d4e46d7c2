// Two ways to pack in one pass. Each takes the items' numbers, in order of preference.
#pragma once

#include <vector>

#include "core/planning/pack_problem.h"

namespace pk::pack {

// Puts each item in turn in the lowest gap that holds it.
class FirstFit {
 public:
  // The pairs of items that are alive together, to which its time and memory are in proportion.
  static int64_t pairs(const Problem& problem);

  explicit FirstFit(const Problem& problem);
  Offsets pack(const std::vector<int>& order) const;

 private:
  const Problem& problem_;
  std::vector<std::vector<int>> neighbours_;
};

// Fills the arena from the bottom: each dip in the skyline gets the first item that lies within it. It never
// visits pairs of items, so it stays quick however many are alive at once.
Offsets fill_skyline(const Problem& problem, const std::vector<int>& order);

}  // namespace pk::pack
