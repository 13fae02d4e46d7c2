#include "core/planning/pack_skyline.h"

#include <algorithm>

namespace pk::pack {

Skyline::Skyline(const Problem& problem, int64_t capacity)
    : items_(problem.items),
      starts_(problem.starts()),
      ceiling_(capacity / problem.unit),
      overhang_padding_(problem.unit - capacity % problem.unit),
      offsets_(problem.count(), -1),
      surface_(problem.sections, kGround),
      floor_(problem.sections + 1),
      load_(sum_by_section(problem, [](const Item& item) { return item.size; })),
      overhangs_(sum_by_section(problem, [&](const Item& item) { return may_overhang(item); })),
      crossings_(sum_by_section(problem, [](const Item&) { return 1; })),
      prospects_{{}, std::vector<int>(problem.sections + 1), std::vector<char>(problem.sections)},
      inner_load_(problem.sections + 1),
      from_left_(problem.sections + 1),
      from_right_(problem.sections + 1) {
  for (const Item& item : items_) --crossings_[item.first];
}

void Skyline::cover(Range range, int kind, int64_t rise) {
  moves_.push_back({range, kind, rise, buried_.size()});
  for (int at = range.first; at < range.end; ++at) {
    if (at == range.first || surface_[at] != buried_.back().kind) buried_.push_back({at, surface_[at]});
    surface_[at] = kind;
    floor_[at] += rise;
  }
  steps += 4 * (range.end - range.first);  // With the undoing.
}

void Skyline::add_load(const Item& item, int sign) {
  const int first = item.first, end = item.end;
  const int64_t units = sign * item.size;
  for (int at = first; at < end; ++at) load_[at] += units;
  for (int at = first + 1; at < end; ++at) crossings_[at] += sign;
  if (may_overhang(item))
    for (int at = first; at < end; ++at) overhangs_[at] += sign;
}

bool Skyline::place(int number) {
  const Item& item = items_[number];
  offsets_[number] = floor_[item.first];
  cover({item.first, item.end}, number, item.size);
  add_load(item, -1);
  if (may_overhang(item))
    for (int at = item.first; at < item.end; ++at)
      if (slack(at) < 0 && !is_finished(at)) return false;
  return true;
}

void Skyline::close(int section) { cover({section, section + 1}, kClosed, 0); }

void Skyline::flood(const Valley& valley) { cover(valley, kEmpty, valley.rim() - valley.level); }

void Skyline::undo() {
  const Move move = moves_.back();
  moves_.pop_back();
  for (int end = move.range.end; buried_.size() > move.buried; buried_.pop_back()) {
    std::fill(surface_.begin() + buried_.back().first, surface_.begin() + end, buried_.back().kind);
    end = buried_.back().first;
  }
  for (int at = move.range.first; at < move.range.end; ++at) floor_[at] -= move.rise;
  if (move.item < 0) return;
  offsets_[move.item] = -1;
  add_load(items_[move.item], 1);
}

Valley Skyline::stretch_from(int first) const {
  int end = first + 1;
  while (crossings_[end] > 0 && floor_[end] == floor_[first]) ++end;
  return {{first, end},
          floor_[first],
          crossings_[first] > 0 ? floor_[first - 1] : Valley::kNoWall,
          crossings_[end] > 0 ? floor_[end] : Valley::kNoWall};
}

int Skyline::stretch_start(int section) const {
  while (crossings_[section] > 0 && floor_[section - 1] == floor_[section]) --section;
  return section;
}

Range Skyline::independent_part(Range range) const {
  while (crossings_[range.first] > 0) --range.first;
  while (crossings_[range.end] > 0) ++range.end;
  return range;
}

// Lists the items that rules 1 and 2 let rest on the floor. Of all the unplaced items within the valley, it
// notes where their load begins and ends, and returns the smallest size.
int64_t Skyline::list_items(const Valley& valley) {
  prospects_.items.clear();
  std::fill(inner_load_.begin() + valley.first, inner_load_.begin() + valley.end + 1, 0);
  int64_t smallest = INT64_MAX;
  for (int at = valley.first, closed = at, support = at; at < valley.end; ++at) {
    while (closed < valley.end && (closed < at || surface_[closed] != kClosed)) ++closed;
    while (support < valley.end && (support < at || surface_[support] == kEmpty)) ++support;
    for (int i = starts_[at]; i < starts_[at + 1] && items_[i].end <= valley.end; ++i) {
      if (offsets_[i] >= 0) continue;
      const Item& item = items_[i];
      inner_load_[at] += item.size;
      inner_load_[item.end] -= item.size;
      smallest = std::min(smallest, item.size);
      if (item.end > closed || item.end <= support) continue;
      if (surface_[at] > i && item.has_span_of(items_[surface_[at]])) continue;
      if (i > 0 && offsets_[i - 1] < 0 && item.is_like(items_[i - 1])) continue;
      prospects_.items.push_back(i);
    }
  }
  return smallest;
}

// The item that rule 3 puts next, or -1.
int Skyline::bottom_item(const Valley& valley) const {
  if (valley.rim() != Valley::kNoWall) return -1;
  for (int i = starts_[valley.first]; i < starts_[valley.first + 1]; ++i)
    if (offsets_[i] < 0 && items_[i].end == valley.end) return may_overhang(items_[i]) ? -1 : i;
  return -1;
}

// The floor must be tiled from wall to wall, by items and by sections that can afford to stay empty. This
// drops what is in no such tiling, and is false if there is none.
bool Skyline::keep_tilings(const Valley& valley, int64_t least_waste) {
  auto& [listed, covers, closable] = prospects_;
  const int first = valley.first, end = valley.end;
  std::fill(from_left_.begin() + first, from_left_.begin() + end + 1, false);
  from_left_[first] = true;
  size_t next = 0;
  for (int at = first; at < end; ++at) {
    closable[at] = from_left_[at] && slack(at) >= least_waste;
    from_left_[at + 1] |= closable[at];
    for (; next < listed.size() && items_[listed[next]].first == at; ++next)
      from_left_[items_[listed[next]].end] |= from_left_[at];
  }
  if (!from_left_[end]) return false;

  from_right_[end] = true;
  for (int at = end - 1; at >= first; --at) {
    from_right_[at] = closable[at] &= from_right_[at + 1];
    for (; next > 0 && items_[listed[next - 1]].first == at; --next)
      from_right_[at] |= from_right_[items_[listed[next - 1]].end];
  }
  const auto is_stranded = [&](int i) { return !from_left_[items_[i].first] || !from_right_[items_[i].end]; };
  listed.erase(std::remove_if(listed.begin(), listed.end(), is_stranded), listed.end());

  std::fill(covers.begin() + first, covers.begin() + end + 1, 0);
  for (int i : listed) {
    ++covers[items_[i].first];
    --covers[items_[i].end];
  }
  for (int at = first + 1; at < end; ++at) covers[at] += covers[at - 1];
  return true;
}

const Prospects* Skyline::survey(const Valley& valley) {
  steps += 40 + 12 * (valley.end - valley.first) + 3 * (starts_[valley.end] - starts_[valley.first]);
  const int64_t depth = valley.rim() - valley.level, smallest = list_items(valley);

  // Only the items within the valley can use the space below its rim.
  int64_t inner = 0;
  for (int at = valley.first; at < valley.end; ++at) {
    inner += inner_load_[at];
    if (inner < load_[at] && depth - inner > slack(at)) return nullptr;
  }

  // Above a closed spot, the next item rests on the rim or on another item.
  int64_t least_waste = std::min(depth, smallest);
  std::vector<int>& listed = prospects_.items;
  if (const int bottom = bottom_item(valley); bottom >= 0) {
    if (!std::binary_search(listed.begin(), listed.end(), bottom)) return nullptr;
    listed = {bottom};
    least_waste = INT64_MAX;
  }
  if (!keep_tilings(valley, least_waste)) return nullptr;
  if (listed.empty() && smallest <= depth) return nullptr;  // A flood would break rule 1.
  return &prospects_;
}

}  // namespace pk::pack
