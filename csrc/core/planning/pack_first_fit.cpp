// Greedy packing by first fit.
#include <algorithm>

#include "core/planning/pack_greedy.h"

namespace pk::pack {

int64_t FirstFit::pairs(const Problem& problem) {
  const std::vector<int> starts = problem.starts();
  int64_t pairs = 0;
  for (int i = 0; i < problem.count(); ++i) pairs += starts[problem.items[i].end] - i - 1;
  return pairs;
}

FirstFit::FirstFit(const Problem& problem) : problem_(problem), neighbours_(problem.count()) {
  for (int i = 0; i < problem.count(); ++i) {
    for (int j = i + 1; j < problem.count() && problem.items[j].first < problem.items[i].end; ++j) {
      neighbours_[i].push_back(j);
      neighbours_[j].push_back(i);
    }
  }
}

Offsets FirstFit::pack(const std::vector<int>& order) const {
  Offsets offsets(problem_.count(), -1);
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (int i : order) {
    taken.clear();
    for (int other : neighbours_[i])
      if (offsets[other] >= 0)
        taken.emplace_back(offsets[other], offsets[other] + problem_.items[other].size);
    std::sort(taken.begin(), taken.end());
    offsets[i] = 0;
    for (const auto& [low, high] : taken) {
      if (offsets[i] + problem_.items[i].size <= low) break;
      offsets[i] = std::max(offsets[i], high);
    }
  }
  return offsets;
}

}  // namespace pk::pack
