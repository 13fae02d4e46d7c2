// Looks for a packing within a given height.
//
// The search is depth first, over the moves of a `Skyline`. It branches at the section with the fewest
// options for the dead ends met there, jumps back over moves that had no part in a dead end, and restarts
// often with other preferences. Canonical packings and independent parts are ideas of MiniMalloc (Moffitt,
// ASPLOS 2023).
#pragma once

#include <cstdint>
#include <vector>

#include "core/planning/pack_problem.h"

namespace pk::pack {

// What one search of a problem leaves for the next.
struct Experience {
  std::vector<int64_t> trouble;  // By section: grows with each dead end there, and fades at each restart.
  uint64_t random = 0;
};

struct SearchResult {
  enum { kFound, kImpossible, kGaveUp } verdict;
  Offsets offsets;
  int64_t steps;  // Those used. One is about a nanosecond.
};

// `capacity` is in bytes, and at least `problem.lower_bound()`.
SearchResult search(const Problem& problem, int64_t capacity, int64_t steps, Experience& experience,
                    const Poll& poll);

}  // namespace pk::pack
