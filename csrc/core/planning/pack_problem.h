// Blocks in the form that the greedy passes and the search work on.
//
// Time is cut into *sections*, one for each largest set of blocks that are alive together. Sizes and offsets
// are counted in *units*, so that every offset is aligned.
#pragma once

#include <cstdint>
#include <vector>

#include "core/planning/packing.h"

namespace pk::pack {

struct Item {
  int first, end;   // Sections, half-open.
  int64_t size;     // In units, rounded up.
  int64_t padding;  // The bytes that rounding added, which the topmost item does not need.
  int block;        // Its place in the caller's list.

  int length() const { return end - first; }
  bool has_span_of(const Item& other) const { return first == other.first && end == other.end; }
  bool is_like(const Item& other) const {
    return has_span_of(other) && size == other.size && padding == other.padding;
  }
};

using Offsets = std::vector<int64_t>;  // In units, one for each item.

struct Problem {
  std::vector<Item> items;  // By first section, then end, then padding, then falling size.
  int sections = 0;
  int64_t unit = 0;  // In bytes.

  int count() const { return static_cast<int>(items.size()); }

  // Items `starts()[a]` to `starts()[b]` are those whose first section is in [a, b).
  std::vector<int> starts() const;

  // In bytes.
  int64_t height(const Offsets& offsets) const;
  int64_t lower_bound() const;
};

// The blocks that take space, split at each moment that none of them lives across.
std::vector<Problem> independent_problems(const std::vector<Block>& blocks, int64_t alignment);

// For each section, the sum of `value(item)` over its items. One more entry, a zero, follows the last.
template <class Value>
std::vector<int64_t> sum_by_section(const Problem& problem, Value value) {
  std::vector<int64_t> sums(problem.sections + 1);
  for (const Item& item : problem.items) {
    sums[item.first] += value(item);
    sums[item.end] -= value(item);
  }
  for (int at = 0; at < problem.sections; ++at) sums[at + 1] += sums[at];
  return sums;
}

}  // namespace pk::pack
