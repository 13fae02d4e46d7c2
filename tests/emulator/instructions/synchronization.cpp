// Barriers, fences, and the instructions that pass values between the lanes of a warp.
#include "instructions/decoder.h"
#include "instructions/lanewise.h"
#include "machine/block.h"
#include "machine/global_memory.h"

namespace emulator {
namespace {

// The lanes that these lanes' member masks name. Each must name itself.
Mask members_of(const Warp& warp, Slot member_masks, Mask lanes) {
  const Mask* const masks = warp.lanes<Mask>(member_masks);
  Mask members = 0;
  FOR_EACH_BIT(lane, lanes) {
    if (!(masks[lane] >> lane & 1)) {
      warp.fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION,
                 format("the member mask 0x%08x leaves out the thread itself", masks[lane]));
    }
    members |= masks[lane];
  }
  return members;
}

bool gather_members(Warp& warp, const Instruction& instruction, Mask lanes) {
  return warp.gather(members_of(warp, instruction.operands.back(), lanes));
}

enum class Shuffle { up, down, butterfly, index };

// Operands: value, whether it came from the lane asked for, source, lane, clamp and segment, member mask.
void execute_shuffle(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!gather_members(warp, instruction, lanes)) return;
  const Slot* const slots = instruction.operands.data();
  const LaneReader<uint32_t> values(warp, slots[2]), choices(warp, slots[3]), limits(warp, slots[4]),
      members(warp, slots[5]);
  const Shuffle mode = Shuffle(instruction.option);
  uint32_t received[kWarpSize] = {};
  Mask in_range = 0;
  FOR_EACH_BIT(lane, lanes) {
    const int own = lane, choice = choices[lane] & 31, segment = limits[lane] >> 8 & 31;
    const int bound = (own & segment) | (limits[lane] & 31 & ~segment);
    const int wanted = mode == Shuffle::up          ? own - choice
                       : mode == Shuffle::down      ? own + choice
                       : mode == Shuffle::butterfly ? own ^ choice
                                                    : (own & segment) | (choice & ~segment);
    const bool valid = mode == Shuffle::up ? wanted >= bound : wanted <= bound;
    const int from = valid ? wanted : own;
    in_range |= Mask(valid) << lane;
    received[lane] = (lanes & members[lane]) >> from & 1 ? values[from] : kPoisonByte * 0x01010101u;
  }
  write_lanes<uint32_t>(warp, slots[0], lanes, [&](int lane) { return received[lane]; });
  write_predicate(warp, slots[1], lanes, in_range);
}

enum class Vote { all, any, unanimous, ballot };

void execute_vote(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!gather_members(warp, instruction, lanes)) return;
  const Slot* const slots = instruction.operands.data();
  const Mask ayes = warp.predicate(slots[1]) & lanes, noes = lanes & ~ayes;
  const LaneReader<Mask> members(warp, slots[2]);
  const Vote mode = Vote(instruction.option);
  if (mode == Vote::ballot)
    return write_lanes<Mask>(warp, slots[0], lanes, [&](int lane) { return ayes & members[lane]; });
  write_lanes<bool>(warp, slots[0], lanes, [&](int lane) {
    const bool any = ayes & members[lane], all = !(noes & members[lane]);
    return mode == Vote::all ? all : mode == Vote::any ? any : all || !any;
  });
}

enum class Reduction { add, min, max, bit_and, bit_or, bit_xor };

template <class T>
T reduce_pair(Reduction operation, T a, T b) {
  const T results[] = {T(a + b), std::min(a, b), std::max(a, b), T(a & b), T(a | b), T(a ^ b)};
  return results[size_t(operation)];
}

template <class T>
void execute_reduction(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!gather_members(warp, instruction, lanes)) return;
  const LaneReader<T> values(warp, instruction.operands[1]);
  const LaneReader<Mask> members(warp, instruction.operands[2]);
  write_lanes<T>(warp, instruction.operands[0], lanes, [&](int lane) {
    T total = values[lane];
    FOR_EACH_BIT(other, lanes & members[lane] & ~(1u << lane)) {
      total = reduce_pair(Reduction(instruction.option), total, values[other]);
    }
    return total;
  });
}

void execute_active_mask(Warp& warp, const Instruction& instruction, Mask lanes) {
  write_lanes<Mask>(warp, instruction.operands[0], lanes, [=](int) { return lanes; });
}

// Operands: the leader's lane, whether this is it, member mask.
void execute_elect(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!gather_members(warp, instruction, lanes)) return;
  const LaneReader<Mask> members(warp, instruction.operands[2]);
  const auto leader = [&](int lane) { return __builtin_ctz(members[lane] & lanes); };
  Mask leaders = 0;
  FOR_EACH_BIT(lane, lanes) leaders |= Mask(1) << leader(lane);
  FOR_EACH_BIT(lane, lanes) warp.lanes<uint32_t>(instruction.operands[0])[lane] = leader(lane);
  write_predicate(warp, instruction.operands[1], lanes, leaders);
}

void execute_proxy_fence(Warp& warp, const Instruction&, Mask) {
  warp.clock.fence();
  warp.tick();
}

// Unlike the others, this one may be met at different places in the code.
void execute_warp_barrier(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Mask members = members_of(warp, instruction.operands[0], lanes);
  const auto has_arrived = [&](const Warp::Path& path) {
    return path.waiting && (path.lanes & members) &&
           warp.block->kernel.code[path.pc].execute == execute_warp_barrier;
  };
  Mask arrived = warp.active;
  for (const Warp::Path& path : warp.parked) arrived |= has_arrived(path) ? path.lanes : 0;
  if (members & warp.live & ~arrived) {
    warp.gather(members);
    return;
  }
  for (Warp::Path& path : warp.parked) {
    if (!has_arrived(path)) continue;
    if (path.pc != warp.pc - 1 && !warp.block->traffic.empty()) ++warp.block->traffic[path.pc].executions;
    path = {path.pc + 1, path.lanes, false};
  }
  warp.reconverge();
}

enum BarrierOption : uint32_t { kWaits = 1, kSamePlace = 2 };

// Operands: barrier, thread count, predicate.
void execute_barrier(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!warp.gather(kAllLanes)) return;
  const int lane = __builtin_ctz(lanes);
  if (lanes != warp.active) {
    warp.fault(lane, CUDA_ERROR_LAUNCH_FAILED,
               format("divergent barrier: only lanes 0x%08x execute it", lanes));
  }
  const Slot* const slots = instruction.operands.data();
  warp.block->arrive(warp, {warp.lanes<uint32_t>(slots[0])[lane], warp.lanes<uint32_t>(slots[1])[lane],
                            bool(instruction.option & kWaits), bool(instruction.option & kSamePlace),
                            warp.predicate(slots[2])});
}

enum class Tally { count, all, any };

void execute_read_tally(Warp& warp, const Instruction& instruction, Mask lanes) {
  const BarrierTally tally = warp.last_barrier;
  const Slot target = instruction.operands[0];
  if (Tally(instruction.option) == Tally::count) {
    return write_lanes<uint32_t>(warp, target, lanes, [=](int) { return tally.true_predicates; });
  }
  const uint32_t needed = Tally(instruction.option) == Tally::all ? tally.threads : 1;
  write_predicate(warp, target, lanes, tally.true_predicates >= needed ? kAllLanes : 0);
}

int take_required(Decoder& decoder, std::initializer_list<std::string_view> modifiers) {
  const int position = decoder.take_one_of(modifiers);
  if (position < 0) decoder.unsupported();
  return position;
}

void decode_barrier(Decoder& decoder) {
  if (decoder.take("warp")) {
    take_required(decoder, {"sync"});
    decoder.emit(execute_warp_barrier, {decoder.source(0, Type::b32)});
    return;
  }
  decoder.take("cta");
  const bool aligned = decoder.take("aligned") || decoder.name() == "bar";
  const int kind = take_required(decoder, {"sync", "arrive", "red"});
  const bool waits = kind != 1, reduces = kind == 2;
  const size_t first = reduces ? 1 : 0;
  const bool has_count = decoder.operand_count() > (reduces ? 3 : 1);
  const std::vector<Slot> slots = {
      decoder.source(first, Type::u32),
      has_count ? decoder.source(first + 1, Type::u32) : decoder.constant(0, Type::u32),
      reduces ? decoder.source(decoder.operand_count() - 1, Type::pred) : kAlwaysTrue};
  decoder.emit(execute_barrier, slots).option =
      (waits ? kWaits : 0u) | (aligned && !has_count ? kSamePlace : 0u);
  if (!reduces) return;
  const int tally = take_required(decoder, {"popc", "and", "or"});
  decoder.emit(execute_read_tally, {decoder.destination(0, decoder.take_type())}).option = tally;
}

void decode_shfl(Decoder& decoder) {
  take_required(decoder, {"sync"});
  const Type type = decoder.take_type();
  const std::vector<Operand> targets = decoder.elements(0);
  std::vector<Slot> slots = {
      decoder.destination(targets.at(0), type),
      targets.size() > 1 ? decoder.destination(targets[1], Type::pred) : decoder.scratch(Type::pred)};
  for (size_t position = 1; position <= 4; ++position) slots.push_back(decoder.source(position, type));
  decoder.emit(execute_shuffle, slots).option = take_required(decoder, {"up", "down", "bfly", "idx"});
}

void decode_vote(Decoder& decoder) {
  take_required(decoder, {"sync"});
  const int mode = take_required(decoder, {"all", "any", "uni", "ballot"});
  decoder.emit_typed(execute_vote, decoder.take_type(), {Type::pred, Type::b32}).option = mode;
}

void decode_redux(Decoder& decoder) {
  take_required(decoder, {"sync"});
  const int operation = take_required(decoder, {"add", "min", "max", "and", "or", "xor"});
  const Type type = decoder.take_type();
  if (is_float(type)) decoder.unsupported();
  const Handler handler = is_signed(type) ? execute_reduction<int32_t> : execute_reduction<uint32_t>;
  decoder.emit_typed(handler, type, {type, Type::b32}).option = operation;
}

void decode_elect(Decoder& decoder) {
  decoder.require_target(90);
  take_required(decoder, {"sync"});
  const std::vector<Operand> targets = decoder.elements(0);
  if (targets.size() != 2) decoder.unsupported();
  decoder.emit(execute_elect, {decoder.destination(targets[0], Type::u32),
                               decoder.destination(targets[1], Type::pred), decoder.source(1, Type::b32)});
}

// Kernels run one at a time, so the wait only lifts the ban on global memory.
void decode_griddepcontrol(Decoder& decoder) {
  decoder.require_target(90);
  if (decoder.take("launch_dependents")) return;
  take_required(decoder, {"wait"});
  decoder.emit([](Warp& warp, const Instruction&, Mask) { warp.may_overtake = false; });
}

// Every write is visible at once, so only the race detector has a use for a fence.
void decode_fence(Decoder& decoder) {
  if (decoder.take("proxy")) {
    decoder.require_target(90);
    take_required(decoder, {"async"});
    decoder.take_one_of({"shared::cta", "shared::cluster"});
    if (!decoder.take("global")) decoder.emit(execute_proxy_fence);
    return;
  }
  if (decoder.take("mbarrier_init")) {
    decoder.require_target(90);
    take_required(decoder, {"release"});
    take_required(decoder, {"cluster"});
    return;
  }
  decoder.take_one_of({"sc", "acq_rel"});
  take_required(decoder, {"cta", "gl", "gpu", "sys"});
}

}  // namespace

OpcodeTable synchronization_opcodes() {
  return {
      {"bar", decode_barrier},
      {"barrier", decode_barrier},
      {"shfl", decode_shfl},
      {"vote", decode_vote},
      {"elect", decode_elect},
      {"griddepcontrol", decode_griddepcontrol},
      {"redux", decode_redux},
      {"activemask",
       [](Decoder& decoder) { decoder.emit_typed(execute_active_mask, decoder.take_type(), {}); }},
      {"membar", decode_fence},
      {"fence", decode_fence},
      {"nanosleep", [](Decoder& decoder) { decoder.take_type(); }},
  };
}

}  // namespace emulator
