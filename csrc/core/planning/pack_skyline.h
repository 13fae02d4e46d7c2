// A packing under construction, built from the bottom up, and what can be inferred about its next move.
//
// Each section has a floor, and what is left to place goes above it. A *valley* is a level stretch of floor
// that is lower than both its neighbours. At any section of a valley, either an item rests on the floor, or
// that spot is *closed* and stays empty. A valley where nothing can rest is flooded up to its rim.
//
// If any packing fits, then so does one that obeys these rules, so no other is considered:
//   1. No item could move to a lower gap.
//   2. Of two items with the same span, one directly on the other, the earlier in the list is below. So it is
//      for two identical items, wherever they are.
//   3. An item that spans all that remains of an independent part is at the bottom of that part, unless it
//      could save its padding on top.
#pragma once

#include <cstdint>
#include <vector>

#include "core/planning/pack_problem.h"

namespace pk::pack {

// Sections, half-open.
struct Range {
  int first, end;

  bool meets(const Range& other) const { return first < other.end && other.first < end; }
  bool operator==(const Range& other) const { return first == other.first && end == other.end; }
};

struct Valley : Range {
  int64_t level;
  int64_t left_wall, right_wall;  // The neighbours' floors, or kNoWall where no unplaced item reaches across.
  static constexpr int64_t kNoWall = INT64_MAX;

  int64_t rim() const { return left_wall < right_wall ? left_wall : right_wall; }
  // The sections on which anything inferred about it depends.
  Range with_walls() const { return {first - (left_wall != kNoWall), end + (right_wall != kNoWall)}; }
};

// What can happen on a valley's floor. The arrays are indexed by section.
struct Prospects {
  std::vector<int> items;      // Those that can rest on it.
  std::vector<int> covers;     // How many of those lie over the section.
  std::vector<char> closable;  // Whether the section can stay empty.
};

class Skyline {
 public:
  Skyline(const Problem& problem, int64_t capacity);

  // Each makes one move. `place` is false if that leaves some section too little room.
  bool place(int item);
  void close(int section);
  void flood(const Valley& valley);

  Range last_move() const { return moves_.back().range; }
  void undo();

  // The level stretch that starts at `first`, which is a valley if its rim is above its level.
  Valley stretch_from(int first) const;
  int stretch_start(int section) const;
  // The smallest range around `range` that no unplaced item reaches out of.
  Range independent_part(Range range) const;
  // Null if the valley shows that no packing can follow. The result lasts until the next call.
  const Prospects* survey(const Valley& valley);

  bool is_finished(int section) const { return load_[section] == 0; }
  // The units that can still be wasted in a section.
  int64_t slack(int section) const {
    return ceiling_ + (overhangs_[section] > 0) - floor_[section] - load_[section];
  }
  int64_t ceiling() const { return ceiling_; }
  const Offsets& offsets() const { return offsets_; }

  int64_t steps = 0;  // The work done so far.

 private:
  // What a section's floor is made of: the top of an item, by its number, or one of these.
  static constexpr int kGround = -1, kEmpty = -2, kClosed = -3;

  struct Move {
    Range range;
    int item;  // Negative if none was placed.
    int64_t rise;
    size_t buried;  // The size of `buried_` before it.
  };
  struct Surface {
    int first, kind;
  };

  // Whether, thanks to its padding, an item may end one unit above the ceiling.
  bool may_overhang(const Item& item) const { return item.padding >= overhang_padding_; }
  void cover(Range range, int kind, int64_t rise);
  void add_load(const Item& item, int sign);
  int64_t list_items(const Valley& valley);
  int bottom_item(const Valley& valley) const;
  bool keep_tilings(const Valley& valley, int64_t least_waste);

  const std::vector<Item>& items_;
  const std::vector<int> starts_;
  const int64_t ceiling_, overhang_padding_;
  Offsets offsets_;  // Negative until placed.

  // By section. The last three count unplaced items: their units, those that may overhang, and those that
  // also lie over the section before.
  std::vector<int> surface_;
  std::vector<int64_t> floor_, load_, overhangs_, crossings_;

  std::vector<Move> moves_;
  std::vector<Surface> buried_;  // Runs of surface that the moves covered.

  Prospects prospects_;
  std::vector<int64_t> inner_load_;
  std::vector<char> from_left_, from_right_;
};

}  // namespace pk::pack
