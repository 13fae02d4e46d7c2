#include "machine/warp.h"

#include <utility>

#include "machine/block.h"

namespace emulator {
namespace {

// A warp that runs more instructions than this after a failed wait has gone on to other work.
constexpr size_t kLongestSpin = 32;

}  // namespace

void Warp::start(Mask threads) {
  state = State::running;
  pc = 0;
  active = live = threads;
  parked.clear();
  spin_.clear();
  pending_copies.clear();
  store_groups = 0;
  may_overtake = block->launch.starts_early;
  committed_groups.fill(0);
  copy_time = 1;
  group_times.clear();
  clock.clear();
  tick();
  wgmma.reset(block->kernel);
  register_limit = block->kernel.registers_at_launch;
}

void Warp::run() {
  const Instruction* const code = block->kernel.code.data();
  const bool counting = !block->traffic.empty();
  state = State::running;
  while (state == State::running) {
    if (!parked.empty() && code[pc].starts_block) reconverge();
    const Instruction& instruction = code[pc++];
    const Mask lanes = active & (predicate(instruction.guard) ^ instruction.guard_inversion);
    if (lanes) instruction.execute(*this, instruction, lanes);
    if (counting) count(&instruction - code);
  }
}

// How often a warp must try again depends on the order in which warps run, so only the try that succeeds
// counts. A loop round a wait on an mbarrier is taken back each time that it reaches a wait again.
void Warp::count(uint32_t at) {
  const Instruction& instruction = block->kernel.code[at];
  const bool has_yielded = state == State::yielded;
  if (std::exchange(is_gathering_, false) || (has_yielded && pc == at) || !instruction.ends_statement) return;
  if (instruction.tests_mbarrier) {
    for (const uint32_t repeated : spin_) --block->traffic[repeated].executions;
    spin_.clear();
  }
  ++block->traffic[at].executions;
  if (instruction.tests_mbarrier ? has_yielded : !spin_.empty()) spin_.push_back(at);
  if (spin_.size() > kLongestSpin) spin_.clear();
}

void Warp::reconverge() {
  park({pc, active, false});
  resume_earliest_path();
}

void Warp::jump(Mask lanes, uint32_t target) {
  if (lanes == active) {
    pc = target;
  } else {
    park({target, lanes, false});
    active &= ~lanes;
  }
}

void Warp::exit(Mask lanes) {
  live &= ~lanes;
  active &= ~lanes;
  for (Path& path : parked) path.waiting = false;
  if (!live) {
    state = State::finished;
  } else if (!active) {
    resume_earliest_path();
  }
}

bool Warp::gather(Mask members) {
  if (!(members & live & ~active)) return true;
  is_gathering_ = true;
  park({pc - 1, active, true});
  resume_earliest_path();
  return false;
}

bool Warp::gather_whole_warp(Mask lanes) {
  if (!gather(kAllLanes)) return false;
  if (lanes != kAllLanes) {
    fault(__builtin_ctz(lanes), CUDA_ERROR_ILLEGAL_INSTRUCTION,
          format("all 32 lanes must execute this, but only lanes 0x%08x do", lanes));
  }
  return true;
}

void Warp::release(Clock& observer) {
  observer.join(clock);
  tick();
}

void Warp::land(const PendingCopy& copy) {
  std::byte* const target = block->shared.at(copy.shared_offset);
  std::fill(std::copy_n(copy.source, copy.source_bytes, target), target + copy.bytes, std::byte(0));
  block->shared.land(index, copy.time, copy.shared_offset, copy.bytes);
}

void Warp::park(Path path) {
  for (Path& other : parked) {
    if (other.pc != path.pc) continue;
    other.lanes |= path.lanes;
    other.waiting = false;
    return;
  }
  parked.push_back(path);
}

void Warp::resume_earliest_path() {
  const std::vector<Instruction>& code = block->kernel.code;
  Path* earliest = nullptr;
  for (Path& path : parked) {
    if (!path.waiting && (!earliest || code[path.pc].rank < code[earliest->pc].rank)) earliest = &path;
  }
  if (!earliest) {
    const Path& other = parked.front();
    fault(__builtin_ctz(active), CUDA_ERROR_LAUNCH_FAILED,
          format("divergent barrier: lanes 0x%08x wait here, but lanes 0x%08x wait at PTX line %d", active,
                 other.lanes, block->kernel.sources[other.pc].number));
  }
  pc = earliest->pc;
  active = earliest->lanes;
  *earliest = parked.back();
  parked.pop_back();
}

void Warp::fault(int lane, Status status, const std::string& cause) const {
  const SourceLine& source = block->kernel.sources[pc - 1];
  const Dim3 thread = unflatten(index * kWarpSize + lane, block->launch.block);
  fail(status, "%s\n  in kernel %s, block (%u, %u, %u), thread (%u, %u, %u)\n  at PTX line %d: %s",
       cause.c_str(), block->kernel.name.c_str(), block->index[0], block->index[1], block->index[2],
       thread[0], thread[1], thread[2], source.number, source.tidy_text().c_str());
}

}  // namespace emulator
