#include "machine/block.h"

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <utility>

#include "machine/global_memory.h"
#include "machine/sampling.h"

namespace emulator {
namespace {

// A spinning warp lets the others run now and then. The limits turn a hang into a fault.
constexpr uint32_t kPollsPerTurn = 64;
constexpr uint32_t kMostIdlePolls = 1 << 20;
constexpr uint32_t kMostIdleWaits = 1 << 16;
constexpr uint32_t kMostBranches = 1 << 28;

void write_constant(const Warp& warp, const ConstantSlot& constant) {
  switch (constant.width) {
    case Width::predicate:
      warp.predicate(constant.slot) = constant.bits ? kAllLanes : 0;
      break;
    case Width::narrow:
      std::fill_n(warp.lanes<uint32_t>(constant.slot), kWarpSize, constant.bits);
      break;
    case Width::wide:
      std::fill_n(warp.lanes<uint64_t>(constant.slot), kWarpSize, constant.bits);
      break;
  }
}

// The calling thread may be flushing subnormals or rounding its own way.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

Block::Block(const Launch& launch, GlobalMemory& memory, bool counting)
    : launch(launch),
      kernel(*launch.kernel),
      memory(memory),
      traffic(counting ? kernel.code.size() : 0),
      warps_(round_up(volume(launch.block), kWarpSize) / kWarpSize),
      local_memory_(warps_.size() * kWarpSize * kernel.local_bytes) {
  const size_t lines_per_warp = kernel.register_bytes / sizeof(CacheLine);
  CacheLine poison;
  std::memset(&poison, kPoisonByte, sizeof poison);
  registers_.assign(warps_.size() * lines_per_warp, poison);
  for (size_t number = 0; number < warps_.size(); ++number) {
    Warp& warp = warps_[number];
    warp.block = this;
    warp.index = number;
    warp.registers = registers_[number * lines_per_warp].bytes;
    warp.local_memory = local_memory_.data() + number * kWarpSize * kernel.local_bytes;
    for (const ConstantSlot& constant : kernel.constants) write_constant(warp, constant);
  }
}

void Block::start_warps() {
  live_warps_ = 0;
  for (Warp& warp : warps_) {
    const uint64_t threads = volume(launch.block) - warp.index * kWarpSize;
    warp.start(threads >= kWarpSize ? kAllLanes : (Mask(1) << threads) - 1);
    live_warps_ |= Mask(1) << warp.index;
    for (const SpecialSlot& special : kernel.specials) {
      uint32_t* const values = warp.lanes<uint32_t>(special.slot);
      for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = special.value(warp, lane);
    }
  }
}

void Block::run(const Dim3& block_index, bool reversed) {
  index = block_index;
  shared.reset(kernel.static_shared_bytes + launch.dynamic_shared_bytes);
  std::fill(local_memory_.begin(), local_memory_.end(), std::byte(kPoisonByte));
  barriers_.fill({});
  mbarriers.clear();
  exited_.clear();
  spare_registers = idle_polls_ = idle_waits_ = branches_ = 0;
  start_warps();

  while (live_warps_) {
    bool any_ran = false;
    for (size_t turn = 0; turn < warps_.size(); ++turn) {
      Warp& warp = warps_[reversed ? warps_.size() - 1 - turn : turn];
      if (warp.state == Warp::State::at_barrier || warp.state == Warp::State::finished) continue;
      any_ran = true;
      warp.run();
      if (warp.state == Warp::State::finished) finish(warp);
    }
    if (any_ran) continue;
    const Warp& stuck = warps_[__builtin_ctz(live_warps_)];
    stuck.fault(__builtin_ctz(stuck.active), CUDA_ERROR_LAUNCH_TIMEOUT,
                "deadlock: every warp that is left waits at a barrier that cannot complete");
  }
}

void Block::finish(Warp& warp) {
  if (!warp.pending_stores.empty())
    warp.fault(0, CUDA_ERROR_LAUNCH_FAILED, "the warp ends before its TMA stores have read shared memory");
  live_warps_ &= ~(Mask(1) << warp.index);
  exited_.join(warp.clock);
  for (Barrier& barrier : barriers_) release_if_complete(barrier);
  if (live_warps_) return;
  // The next block would be given this shared memory.
  for (const Mbarrier& mbarrier : mbarriers) {
    if (!mbarrier.has_copies_in_flight()) continue;
    warp.fault(0, CUDA_ERROR_LAUNCH_FAILED,
               "the block ends with a TMA copy in flight: " + mbarrier.describe());
  }
}

void Block::arrive(Warp& warp, const BarrierArrival& arrival) {
  const int lane = __builtin_ctz(warp.active);
  if (arrival.barrier >= kBarrierCount || arrival.threads % kWarpSize != 0) {
    warp.fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION,
               format("there is no barrier %u for %u threads", arrival.barrier, arrival.threads));
  }
  Barrier& barrier = barriers_[arrival.barrier];
  if (!barrier.arrived) {
    barrier.threads = arrival.threads;
    barrier.first_pc = warp.pc;
  } else if (barrier.threads != arrival.threads || (arrival.same_place && barrier.first_pc != warp.pc)) {
    warp.fault(lane, CUDA_ERROR_LAUNCH_FAILED,
               format("divergent barrier: other warps of the block are at a different one, at PTX line %d",
                      kernel.sources[barrier.first_pc - 1].number));
  }
  barrier.arrived |= Mask(1) << warp.index;
  warp.release(barrier.clock);
  barrier.tally.threads += __builtin_popcount(warp.active);
  barrier.tally.true_predicates += __builtin_popcount(arrival.true_predicates & warp.active);
  if (arrival.waits) {
    barrier.waiting |= Mask(1) << warp.index;
    warp.state = Warp::State::at_barrier;
  }
  note_progress();
  release_if_complete(barrier);
}

void Block::release_if_complete(Barrier& barrier) {
  if (!barrier.arrived) return;
  const bool whole_block = !(live_warps_ & ~barrier.arrived);
  const uint32_t arrived_threads = __builtin_popcount(barrier.arrived) * kWarpSize;
  if (barrier.threads ? arrived_threads < barrier.threads : !whole_block) return;
  if (whole_block) barrier.clock.join(exited_);
  FOR_EACH_BIT(number, barrier.waiting) {
    warps_[number].state = Warp::State::running;
    warps_[number].last_barrier = barrier.tally;
    warps_[number].clock.join(barrier.clock);
  }
  barrier = {};
}

void Block::note_poll(Warp& warp) {
  if (++idle_polls_ % kPollsPerTurn == 0) warp.state = Warp::State::yielded;
  if (idle_polls_ < kMostIdlePolls) return;
  warp.fault(__builtin_ctz(warp.active), CUDA_ERROR_LAUNCH_TIMEOUT,
             "deadlock: the block spins on memory that none of its other warps changes");
}

bool Block::yield(Warp& warp) {
  warp.state = Warp::State::yielded;
  return ++idle_waits_ < kMostIdleWaits;
}

void Block::note_branch(const Warp& warp) {
  if (++branches_ < kMostBranches) return;
  warp.fault(__builtin_ctz(warp.active), CUDA_ERROR_LAUNCH_TIMEOUT,
             format("endless loop: the block has taken %u branches", branches_));
}

void run_grid(const Launch& launch, bool reversed, GlobalMemory& memory, Counters& counters) {
  const DefaultFloatEnvironment environment;
  counters.note_launch(*launch.kernel);
  Block block(launch, memory, counters.counting());
  const uint64_t count = volume(launch.grid);
  uint64_t counted = 0, longest_block = 0;
  const auto run_block = [&](uint64_t number) {
    block.run(unflatten(number, launch.grid), reversed != (number % 2 == 1));
    const uint64_t before = std::exchange(counted, count_instructions(block.traffic));
    longest_block = std::max(longest_block, counted - before);
  };
  if (counters.samples_blocks()) {
    block.traffic = sample_grid(count, [&](uint64_t number) {
      run_block(number);
      counted = 0;
      return std::exchange(block.traffic, std::vector<InstructionTraffic>(block.traffic.size()));
    });
  } else {
    for (uint64_t turn = 0; turn < count; ++turn) run_block(reversed ? count - 1 - turn : turn);
  }
  if (counters.counting()) counters.add_traffic(*launch.kernel, block.traffic, longest_block);
}

}  // namespace emulator
