#include "core/planning/pack_problem.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <tuple>

#include "core/tensor.h"

namespace pk::pack {
namespace {

void count_in_units(Problem& problem, const std::vector<Block>& blocks, int64_t alignment) {
  for (const Item& item : problem.items)
    problem.unit = std::gcd(problem.unit, round_up(blocks[item.block].size, alignment));
  for (Item& item : problem.items) {
    item.size = ceil_div(blocks[item.block].size, problem.unit);
    item.padding = item.size * problem.unit - blocks[item.block].size;
  }
  std::sort(problem.items.begin(), problem.items.end(), [](const Item& a, const Item& b) {
    return std::tie(a.first, a.end, a.padding, b.size, a.block) <
           std::tie(b.first, b.end, b.padding, a.size, b.block);
  });
}

}  // namespace

std::vector<int> Problem::starts() const {
  std::vector<int> starts(sections + 1);
  for (const Item& item : items) ++starts[item.first + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  return starts;
}

int64_t Problem::height(const Offsets& offsets) const {
  int64_t top = 0;
  for (int i = 0; i < count(); ++i)
    top = std::max(top, (offsets[i] + items[i].size) * unit - items[i].padding);
  return top;
}

// In each section every item is padded but the topmost, which at best is the one with the most padding.
int64_t Problem::lower_bound() const {
  const auto loads = sum_by_section(*this, [](const Item& item) { return item.size; });
  std::priority_queue<std::pair<int64_t, int>> paddings;  // Each with its item's end.
  int64_t bound = 0;
  for (int at = 0, next = 0; at < sections; ++at) {
    for (; next < count() && items[next].first == at; ++next)
      paddings.emplace(items[next].padding, items[next].end);
    while (paddings.top().second <= at) paddings.pop();
    bound = std::max(bound, loads[at] * unit - paddings.top().first);
  }
  return bound;
}

std::vector<Problem> independent_problems(const std::vector<Block>& blocks, int64_t alignment) {
  std::vector<std::tuple<int64_t, bool, int>> events;  // At one time, ends come before starts.
  for (int block = 0; block < static_cast<int>(blocks.size()); ++block) {
    if (blocks[block].size == 0 || blocks[block].end == blocks[block].start) continue;
    events.emplace_back(blocks[block].start, true, block);
    events.emplace_back(blocks[block].end, false, block);
  }
  std::sort(events.begin(), events.end());

  std::vector<Problem> problems;
  std::vector<int> first(blocks.size());
  int alive = 0;
  bool growing = false;
  for (const auto& [time, starts, block] : events) {
    if (alive == 0) problems.emplace_back();
    Problem& problem = problems.back();
    if (starts) {
      first[block] = problem.sections;
    } else {
      problem.sections += growing;
      problem.items.push_back({first[block], problem.sections, 0, 0, block});
    }
    alive += starts ? 1 : -1;
    growing = starts;
  }
  for (Problem& problem : problems) count_in_units(problem, blocks, alignment);
  return problems;
}

}  // namespace pk::pack
