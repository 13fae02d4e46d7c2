#include "core/planning/pack_search.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/planning/pack_skyline.h"
#include "core/tensor.h"

namespace pk::pack {
namespace {

// Runs are short, since an early mistake is cheaper to forget than to find.
constexpr int64_t kDeadEndsPerRun = 50;
// The trouble of a quiet section, and what a dead end adds. The limit keeps products in 64 bits.
constexpr int64_t kTrouble = 16, kMostTrouble = 1 << 20;
constexpr int64_t kRunsRemembered = 8;  // A restart forgets one part in this many of the trouble.
// Heights are compared in about this many grades, so that preferences do not depend on the unit.
constexpr int64_t kGrades = 1024;
constexpr int64_t kStepsPerPoll = 1 << 18;

// Luby's sequence, 1 1 2 1 1 2 4 ..., which gives runs of every length an equal share of the time.
class RunLengths {
 public:
  int64_t next() {
    const int64_t length = length_;
    const bool ends_round = (round_ & -round_) == length;
    round_ += ends_round;
    length_ = ends_round ? 1 : 2 * length;
    return length;
  }

 private:
  int64_t round_ = 1, length_ = 1;
};

// Where to branch in a valley. The least cost for its trouble is the most urgent.
struct Spot {
  int section = -1;  // Negative if the valley must be flooded.
  int64_t cost = 0;  // Zero if there is no choice.
  int64_t trouble = 1;

  bool precedes(const Spot& other) const { return cost * other.trouble < other.cost * trouble; }
};

// An item's appeal and its number. A spot's options are tried from the greatest down, and closing it last.
using Option = std::pair<int64_t, int>;
constexpr Option kUntried{INT64_MAX, 0}, kLastOption{-1, -1};

struct Decision {
  Valley valley;
  int section;
  Range part;   // The independent part that it is in, which is finished before any other is touched.
  Range blame;  // The sections that explain why the options so far have failed.
  Option option = kUntried;
  bool has_more = true;
};

class Search {
 public:
  Search(const Problem& problem, int64_t capacity, Experience& experience, const Poll& poll)
      : problem_(problem),
        experience_(experience),
        poll_(poll),
        skyline_(problem, capacity),
        appeal_(problem.count()),
        known_(problem.sections) {
    experience.trouble.resize(problem.sections, kTrouble);
    while (skyline_.ceiling() >> grade_shift_ > kGrades) ++grade_shift_;
  }

  SearchResult run(int64_t steps) {
    RunLengths lengths;
    for (int64_t dead_ends_left = 0, next_poll = 0; skyline_.steps < steps;) {
      if (skyline_.steps >= next_poll) {
        poll_();
        next_poll = skyline_.steps + kStepsPerPoll;
      }
      if (dead_ends_left == 0) {
        restart();
        dead_ends_left = kDeadEndsPerRun * lengths.next();
      }
      const std::optional<Range> part = unfinished_part();
      if (!part) return {SearchResult::kFound, skyline_.offsets(), skyline_.steps};
      std::optional<Range> blame = decide(*part);
      if (!blame) continue;
      --dead_ends_left;
      if (!back_out(*blame)) return {SearchResult::kImpossible, {}, skyline_.steps};
    }
    return {SearchResult::kGaveUp, {}, skyline_.steps};
  }

 private:
  // A valley's spot, kept under its first section until something near it changes.
  struct Known {
    int end = 0;
    Spot spot;
  };

  int64_t random_below(int64_t limit) {
    experience_.random = experience_.random * 6364136223846793005u + 1442695040888963407u;  // Knuth's MMIX.
    return static_cast<int64_t>(experience_.random >> 33) % limit;
  }

  void restart() {
    for (; path_.size() > settled_; path_.pop_back()) skyline_.undo();
    for (int64_t& trouble : experience_.trouble) trouble -= ceil_div(trouble - kTrouble, kRunsRemembered);
    draw_preferences();
    forget({0, problem_.sections});
    skyline_.steps += 20 * int64_t{problem_.count()};
  }

  // No one set of preferences suits every problem. Long items go first, as they need the most level floor.
  void draw_preferences() {
    tightest_first_ = random_below(3) == 0;
    const bool by_area = random_below(2) == 0;
    for (int i = 0; i < problem_.count(); ++i) {
      const Item& item = problem_.items[i];
      const int64_t weight = by_area ? (item.size >> grade_shift_) + 1 : 1;
      appeal_[i] = item.length() * weight * (1000 + random_below(500));
      // In step with the skyline's rule 2, which forbids the earlier item directly on the later.
      if (i > 0 && item.has_span_of(problem_.items[i - 1]))
        appeal_[i] = std::clamp<int64_t>(appeal_[i - 1] - 1, 0, appeal_[i]);
    }
  }

  // The innermost part on the path that still has items to place.
  std::optional<Range> unfinished_part() {
    for (size_t depth = path_.size();; --depth) {
      ++skyline_.steps;
      if (depth > settled_ && depth < path_.size() && path_[depth - 1].part == path_[depth].part) continue;
      // All that is deeper is finished. If no choice is left above it either, it never needs undoing.
      if (depth == settled_) settled_ = path_.size();
      Range part = depth > 0 && settled_ < path_.size() ? path_[depth - 1].part : Range{0, problem_.sections};
      skyline_.steps += 2 * (part.end - part.first);  // With the scans that follow.
      while (part.first < part.end && skyline_.is_finished(part.first)) ++part.first;
      if (part.first < part.end) return part;
      if (settled_ == path_.size()) return std::nullopt;
    }
  }

  Spot best_spot(const Valley& valley, const Prospects& prospects) const {
    Spot best;
    for (int at = valley.first; at < valley.end; ++at) {
      if (prospects.covers[at] == 0) continue;
      const int64_t options = prospects.covers[at] + prospects.closable[at];
      if (options == 1) return {at, 0};
      // The small constants let trouble count even at level or slack zero.
      const int64_t ease = tightest_first_ ? (skyline_.slack(at) >> grade_shift_) + kGrades / 128
                                           : (valley.level >> grade_shift_) + kGrades / 64;
      const Spot spot{at, options * ease, experience_.trouble[at]};
      if (best.section < 0 || spot.precedes(best)) best = spot;
    }
    return best;
  }

  // Makes a move at the most urgent spot of a part. At a dead end, returns the sections that explain it.
  std::optional<Range> decide(Range part) {
    std::optional<std::pair<Valley, Spot>> best;
    for (int at = part.first; at < part.end;) {
      const Valley valley = skyline_.stretch_from(at);
      at = valley.end;
      skyline_.steps += 4;
      if (valley.rim() < valley.level || skyline_.is_finished(valley.first)) continue;
      Known& known = known_[valley.first];
      if (known.end != valley.end) {
        const Prospects* prospects = skyline_.survey(valley);
        if (!prospects) return valley.with_walls();
        known = {valley.end, best_spot(valley, *prospects)};
      }
      if (!best || known.spot.precedes(best->second)) best = {valley, known.spot};
    }
    const auto& [valley, spot] = *best;
    path_.push_back({valley, spot.section, skyline_.independent_part(valley), valley.with_walls()});
    if (!try_next_option(path_.back())) return skyline_.last_move();
    if (!path_.back().has_more && settled_ + 1 == path_.size()) ++settled_;
    return std::nullopt;
  }

  // An item that reaches a wall, and better still comes level with it, leaves a simpler skyline.
  Option option_for(int number, const Valley& valley) const {
    const Item& item = problem_.items[number];
    const int64_t top = valley.level + item.size;
    const int64_t fit = (item.first == valley.first ? 1 + (top == valley.left_wall) : 0) +
                        (item.end == valley.end ? 1 + (top == valley.right_wall) : 0);
    return {(fit << 56) + appeal_[number], number};
  }

  // Options are found again each time, since keeping them for the whole path could take quadratic memory.
  // False if the move fails at once.
  bool try_next_option(Decision& decision) {
    const int at = decision.section;
    bool fits = true;
    if (at < 0) {
      decision.has_more = false;
      skyline_.flood(decision.valley);
    } else {
      const Prospects& prospects = *skyline_.survey(decision.valley);
      Option next = kLastOption;
      int untried = prospects.closable[at];
      for (int i : prospects.items) {
        if (at < problem_.items[i].first || at >= problem_.items[i].end) continue;
        if (const Option option = option_for(i, decision.valley); option < decision.option) {
          next = std::max(next, option);
          ++untried;
        }
      }
      decision.option = next;
      decision.has_more = untried > 1;
      if (next == kLastOption) {
        skyline_.close(at);
      } else {
        fits = skyline_.place(next.second);
      }
    }
    forget(skyline_.last_move());
    return fits;
  }

  // Undoes moves up to the latest that touched `blame` and has another option, and takes that, if any.
  bool back_out(Range blame) {
    for (int at = blame.first; at < blame.end; ++at)
      experience_.trouble[at] = std::min(experience_.trouble[at] + kTrouble, kMostTrouble);
    forget(blame);
    while (path_.size() > settled_) {
      Decision& decision = path_.back();
      const Range move = skyline_.last_move();
      skyline_.undo();
      forget(move);
      if (move.meets(blame)) {
        blame = decision.blame = {std::min(decision.blame.first, blame.first),
                                  std::max(decision.blame.end, blame.end)};
        if (decision.has_more) {
          if (try_next_option(decision)) return true;
          blame = skyline_.last_move();
          continue;
        }
      }
      path_.pop_back();
    }
    return false;
  }

  // Drops what is known of the valleys in and beside a range.
  void forget(Range range) {
    const int first = range.first > 0 ? skyline_.stretch_start(range.first - 1) : 0;
    const int end = std::min(range.end + 1, problem_.sections);
    for (int at = first; at < end; ++at) known_[at].end = 0;
    skyline_.steps += end - first;
  }

  const Problem& problem_;
  Experience& experience_;
  const Poll& poll_;
  Skyline skyline_;
  int grade_shift_ = 0;

  std::vector<Decision> path_;  // One for each move.
  size_t settled_ = 0;          // So many moves were forced, or finish a part, and outlast a restart.

  bool tightest_first_ = false;  // Otherwise the lowest.
  std::vector<int64_t> appeal_;
  std::vector<Known> known_;
};

}  // namespace

SearchResult search(const Problem& problem, int64_t capacity, int64_t steps, Experience& experience,
                    const Poll& poll) {
  return Search(problem, capacity, experience, poll).run(steps);
}

}  // namespace pk::pack
