// Two moves, each written only for going earlier: run time backwards, and the same code moves commands later.
// A sweep runs every command that frees memory as soon as it can. A search then takes buffers off the peak.
#include "core/planning/ordering.h"

#include <algorithm>
#include <numeric>
#include <queue>

namespace pk {
namespace {

using Order = std::vector<int>;
using Lists = std::vector<std::vector<int>>;

constexpr int kMostSweeps = 4;
constexpr int64_t kStepsToStart = 20'000'000, kStepsPerCommand = 500;

struct Problem {
  const Lists &earlier, &later, &buffers_of;
  const std::vector<SharedBuffer>& buffers;

  Problem backwards() const { return {later, earlier, buffers_of, buffers}; }
  int size() const { return static_cast<int>(earlier.size()); }
};

Order reversed(Order order) {
  std::reverse(order.begin(), order.end());
  return order;
}

// An order, and the bytes that are alive at each of its places.
struct Schedule {
  Schedule(const Problem& problem, Order commands)
      : order(std::move(commands)),
        place(order.size()),
        first(problem.buffers.size(), problem.size()),
        last(problem.buffers.size(), -1),
        load(order.size()) {
    std::vector<int64_t> change(order.size() + 1);
    for (int at = 0; at < problem.size(); ++at) {
      place[order[at]] = at;
      for (int buffer : problem.buffers_of[order[at]])
        first[buffer] = std::min(first[buffer], last[buffer] = at);
    }
    for (size_t buffer = 0; buffer < first.size(); ++buffer) {
      if (last[buffer] < 0) continue;
      change[first[buffer]] += problem.buffers[buffer].bytes;
      change[last[buffer] + 1] -= problem.buffers[buffer].bytes;
    }
    std::partial_sum(change.begin(), change.end() - 1, load.begin());
    peak_at = static_cast<int>(std::max_element(load.begin(), load.end()) - load.begin());
  }

  int64_t peak() const { return load[peak_at]; }

  Order order, place;
  std::vector<int> first, last;  // Places, by buffer.
  std::vector<int64_t> load;
  int peak_at;
};

// Keeps to the given order, except that a command which leaves no more alive than it finds goes at once.
class Sweep {
 public:
  Sweep(const Problem& problem, int64_t limit) : problem_(problem), limit_(limit), commands_(problem.size()) {
    for (int command = 0; command < problem.size(); ++command)
      commands_[command].waits_for = static_cast<int>(problem.earlier[command].size());
    for (const auto& [bytes, users] : problem.buffers) {
      users_left_.push_back(users.size());
      for (int user : users)
        commands_[user].takes += bytes, commands_[user].frees += users.size() == 1 ? bytes : 0;
    }
  }

  Order run(const Schedule& given) {
    for (int command : given.order) {
      if (!commands_[command].has_run) emit(command);
      while (!candidates_.empty()) {
        const int next = candidates_.front();
        candidates_.pop();
        const Command& own = commands_[next];
        if (!own.has_run && !own.waits_for && own.frees >= own.takes && alive_ + own.takes < limit_)
          emit(next);
      }
    }
    return order_;
  }

 private:
  struct Command {
    int waits_for = 0;
    int64_t takes = 0, frees = 0;  // If it ran now.
    bool has_run = false;
  };

  void emit(int command) {
    order_.push_back(command);
    commands_[command].has_run = true;
    alive_ += commands_[command].takes - commands_[command].frees;
    for (int buffer : problem_.buffers_of[command]) {
      const auto& [bytes, users] = problem_.buffers[buffer];
      const bool starts = users_left_[buffer]-- == users.size(), has_one_user = users_left_[buffer] == 1;
      if (!starts && !has_one_user) continue;
      for (int user : users) {
        commands_[user].takes -= starts ? bytes : 0;
        commands_[user].frees += has_one_user ? bytes : 0;
        candidates_.push(user);
      }
    }
    for (int next : problem_.later[command])
      if (--commands_[next].waits_for == 0) candidates_.push(next);
  }

  const Problem& problem_;
  int64_t limit_, alive_ = 0;
  std::vector<Command> commands_;
  std::vector<size_t> users_left_;
  std::queue<int> candidates_;
  Order order_;
};

// Ends a buffer's life before the peak, by moving its later users there with all that they depend on.
class Hoist {
 public:
  Hoist(const Problem& problem, Order order, int64_t& steps_left)
      : problem_(problem),
        now_(problem, std::move(order)),
        steps_left_(steps_left),
        moved_for_(problem.size(), -1),
        uses_(problem.buffers.size()) {
    steps_left_ -= 2 * (problem.size() + static_cast<int64_t>(problem.buffers.size()));
  }

  // Empty unless some move lowers the peak, or the number of places that reach it.
  Order better_order() {
    std::vector<int> alive;
    for (int buffer = 0; buffer < static_cast<int>(problem_.buffers.size()); ++buffer)
      if (now_.first[buffer] < now_.peak_at && now_.last[buffer] > now_.peak_at) alive.push_back(buffer);
    std::stable_sort(alive.begin(), alive.end(),
                     [&](int a, int b) { return problem_.buffers[a].bytes > problem_.buffers[b].bytes; });
    for (int buffer : alive) {
      if (steps_left_ < 0) break;
      const int earliest = gather(buffer);
      if (earliest > now_.peak_at) continue;
      for (int start : {earliest, now_.peak_at}) {
        Order window(now_.order.begin() + start, now_.order.begin() + now_.last[buffer] + 1);
        std::stable_partition(window.begin(), window.end(), [&](int c) { return moved_for_[c] == buffer; });
        if (!is_better(window, start)) continue;
        std::copy(window.begin(), window.end(), now_.order.begin() + start);
        return now_.order;
      }
    }
    return {};
  }

 private:
  // Marks the commands that must move, and returns the earliest place that they can go to.
  int gather(int buffer) {
    int earliest = 0;
    std::vector<int> pending = problem_.buffers[buffer].users;
    while (!pending.empty() && earliest <= now_.peak_at) {
      const int command = pending.back();
      pending.pop_back();
      --steps_left_;
      if (now_.place[command] <= now_.peak_at) {
        earliest = std::max(earliest, now_.place[command] + 1);
      } else if (moved_for_[command] != buffer) {
        moved_for_[command] = buffer;
        pending.insert(pending.end(), problem_.earlier[command].begin(), problem_.earlier[command].end());
      }
    }
    return earliest;
  }

  bool is_better(const Order& window, int start) {
    const int end = start + static_cast<int>(window.size());
    steps_left_ -= 3 * (end - start);
    int64_t alive = now_.load[start];
    for (int buffer : problem_.buffers_of[now_.order[start]])
      alive -= now_.first[buffer] == start ? problem_.buffers[buffer].bytes : 0;
    for (int command : window)
      for (int buffer : problem_.buffers_of[command]) uses_[buffer] = {};
    for (int command : window)
      for (int buffer : problem_.buffers_of[command]) ++uses_[buffer].in_window;

    auto at_peak = std::count(now_.load.begin() + start, now_.load.begin() + end, now_.peak());
    for (int command : window) {
      int64_t freed = 0;
      for (int buffer : problem_.buffers_of[command]) {
        Uses& uses = uses_[buffer];
        if (++uses.seen == 1 && now_.first[buffer] >= start) alive += problem_.buffers[buffer].bytes;
        if (uses.seen == uses.in_window && now_.last[buffer] < end) freed += problem_.buffers[buffer].bytes;
      }
      if (alive > now_.peak() || (alive == now_.peak() && --at_peak == 0)) return false;
      alive -= freed;
    }
    return true;
  }

  struct Uses {
    int in_window = 0, seen = 0;
  };

  const Problem& problem_;
  Schedule now_;
  int64_t& steps_left_;
  std::vector<int> moved_for_;
  std::vector<Uses> uses_;
};

Schedule swept(const Problem& problem, Schedule best) {
  const Problem backwards = problem.backwards();
  Schedule now = best;
  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    now = {problem, sweep % 2 ? reversed(Sweep(backwards, now.peak()).run({backwards, reversed(now.order)}))
                              : Sweep(problem, now.peak()).run(now)};
    if (now.peak() < best.peak()) best = now;
  }
  return best;
}

Schedule searched(const Problem& problem, Order order, int64_t& steps_left) {
  const Problem backwards = problem.backwards();
  while (steps_left > 0) {
    Order better = Hoist(problem, order, steps_left).better_order();
    if (better.empty()) better = reversed(Hoist(backwards, reversed(order), steps_left).better_order());
    if (better.empty()) break;
    order = std::move(better);
  }
  return {problem, std::move(order)};
}

Order improved(const Problem& problem, Order given) {
  Schedule best(problem, std::move(given));
  int64_t steps_left = kStepsToStart + kStepsPerCommand * problem.size();
  while (steps_left > 0) {
    Schedule next = searched(problem, swept(problem, best).order, steps_left);
    if (next.peak() >= best.peak()) break;
    best = std::move(next);
    steps_left -= 20 * kMostSweeps * problem.size();
  }
  return best.order;
}

// For each command, the lists that it is in.
template <class List, class Members>
Lists inverted(size_t commands, const std::vector<List>& lists, const Members& members) {
  Lists result(commands);
  for (size_t list = 0; list < lists.size(); ++list)
    for (int member : members(lists[list])) result.at(member).push_back(static_cast<int>(list));
  return result;
}

}  // namespace

Order order_commands(const Lists& earlier, const std::vector<SharedBuffer>& arena,
                     const std::vector<SharedBuffer>& others) {
  if (earlier.empty()) return {};
  std::vector<SharedBuffer> all = arena;
  all.insert(all.end(), others.begin(), others.end());
  const auto users = [](const SharedBuffer& buffer) -> const auto& { return buffer.users; };
  const Lists later =
      inverted(earlier.size(), earlier, [](const Order& list) -> const auto& { return list; });
  const Lists arena_of = inverted(earlier.size(), arena, users),
              all_of = inverted(earlier.size(), all, users);
  const Problem for_arena{earlier, later, arena_of, arena}, for_all{earlier, later, all_of, all};

  Order given(earlier.size());
  std::iota(given.begin(), given.end(), 0);
  const Order first = improved(for_arena, given), second = improved(for_all, first);
  const auto peaks = [&](const Order& order) {
    return std::pair(Schedule(for_arena, order).peak(), Schedule(for_all, order).peak());
  };
  return peaks(second) < peaks(first) ? second : first;
}

}  // namespace pk
