// A warp: its registers, and the paths that its lanes are on.
#pragma once

#include <cstddef>
#include <deque>

#include "error.h"
#include "machine/clock.h"
#include "machine/kernel.h"
#include "machine/tensor_map.h"
#include "machine/wgmma_pipeline.h"

namespace emulator {

struct Block;

// One lane's cp.async, from its issue to the wait that covers it.
struct PendingCopy {
  const std::byte* source;
  uint32_t shared_offset, group, time;
  uint8_t lane, bytes, source_bytes;
};

// A TMA store, from its issue to the wait that covers it.
struct PendingStore {
  BoxCopy copy;
  uint32_t group;
};

struct BarrierTally {
  uint32_t threads = 0, true_predicates = 0;
};

struct Warp {
  enum class State : uint8_t { running, yielded, at_barrier, finished };

  // Lanes that are not running just now. A waiting path cannot go on until other lanes reach it.
  struct Path {
    uint32_t pc;
    Mask lanes;
    bool waiting;
  };

  Block* block = nullptr;
  int index = 0;
  std::byte* registers = nullptr;
  std::byte* local_memory = nullptr;  // One lane's frame after another.

  State state = State::running;
  uint32_t pc = 0;  // The instruction after the one being executed.
  Mask active = 0, live = 0;
  std::vector<Path> parked;

  std::vector<PendingCopy> pending_copies;
  std::array<uint32_t, kWarpSize> committed_groups{};
  uint32_t copy_time = 1;             // Of the copy agent. It moves on wherever a wait might end.
  std::vector<uint32_t> group_times;  // When each group of copies was committed.
  BarrierTally last_barrier;
  Clock clock;
  WgmmaPipeline wgmma;
  uint32_t register_limit = 0;
  bool may_overtake = false;  // It has not yet waited for the kernel before.
  std::deque<PendingStore> pending_stores;
  uint32_t store_groups = 0;  // Those committed. One lane's count for its whole warp.

  template <class T>
  T* lanes(Slot slot) const {
    return reinterpret_cast<T*>(registers + slot);
  }
  Mask& predicate(Slot slot) const { return *lanes<Mask>(slot); }

  void start(Mask threads);
  // Runs until the warp finishes, stops at a barrier or yields.
  void run();
  // Joins any lanes that are parked here, then turns to the path that is furthest behind.
  void reconverge();
  void jump(Mask lanes, uint32_t target);
  void exit(Mask lanes);
  // Whether all live lanes of `members` are here. If not, others run, and the instruction is tried again.
  bool gather(Mask members);
  // The same for an instruction that the whole warp must execute.
  bool gather_whole_warp(Mask lanes);
  // Lets whoever later joins `observer` see all that this warp has seen and done so far.
  void release(Clock& observer);
  // Starts a new moment, so that what follows is not covered by the releases and fences so far.
  void tick() { clock.see(warp_agent(index), clock.seen(warp_agent(index)) + 1); }
  template <class IsDue>
  void land_copies(IsDue is_due) {
    size_t still_pending = 0;
    for (const PendingCopy& copy : pending_copies) {
      if (is_due(copy)) {
        land(copy);
      } else {
        pending_copies[still_pending++] = copy;
      }
    }
    pending_copies.resize(still_pending);
  }
  [[noreturn]] void fault(int lane, Status status, const std::string& cause) const;

 private:
  void land(const PendingCopy& copy);
  void park(Path path);
  void resume_earliest_path();
  void count(uint32_t at);

  bool is_gathering_ = false;   // The instruction just tried waits for more lanes.
  std::vector<uint32_t> spin_;  // What has been counted since a wait on an mbarrier failed.
};

}  // namespace emulator
