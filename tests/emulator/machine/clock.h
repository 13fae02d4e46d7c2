// Vector clocks, which say what in a block has happened before what.
//
// An agent is whatever does things in order: a warp, its cp.async copies, a warpgroup's wgmmas, a warp's
// TMA stores, or the TMA copies that signal one mbarrier. Each counts its own time from 1. A warp learns of
// other agents only by waiting for them, so asynchronous work is unfinished, even to the warp that began it,
// until it must be.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace emulator {

constexpr int kWarpsPerGroup = 4;

using Agent = uint16_t;

constexpr Agent warp_agent(int warp) { return 4 * warp; }
constexpr Agent copy_agent(int warp) { return 4 * warp + 1; }
constexpr Agent wgmma_agent(int warp) { return 4 * (warp - warp % kWarpsPerGroup) + 2; }
constexpr Agent store_agent(int warp) { return 4 * warp + 3; }
constexpr Agent mbarrier_agent(int mbarrier) { return warp_agent(32) + mbarrier; }

class Clock {
 public:
  uint32_t seen(Agent agent) const { return agent < times_.size() ? times_[agent].seen : 0; }
  // How much of that lies before a fence.proxy.async.
  uint32_t fenced(Agent agent) const { return agent < times_.size() ? times_[agent].fenced : 0; }

  void see(Agent agent, uint32_t time) {
    if (times_.size() <= agent) times_.resize(agent + 1);
    times_[agent].seen = std::max(times_[agent].seen, time);
  }

  void join(const Clock& other) {
    if (times_.size() < other.times_.size()) times_.resize(other.times_.size());
    for (size_t agent = 0; agent < other.times_.size(); ++agent) {
      times_[agent].seen = std::max(times_[agent].seen, other.times_[agent].seen);
      times_[agent].fenced = std::max(times_[agent].fenced, other.times_[agent].fenced);
    }
  }

  void fence() {
    for (Times& times : times_) times.fenced = times.seen;
  }

  void clear() { times_.clear(); }

 private:
  struct Times {
    uint32_t seen = 0, fenced = 0;
  };
  std::vector<Times> times_;
};

}  // namespace emulator
