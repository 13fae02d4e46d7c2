// The mbarrier instructions, and the copies that signal an mbarrier.
#include "instructions/decoder.h"
#include "instructions/lanewise.h"
#include "instructions/tensor_copy.h"
#include "machine/access.h"
#include "machine/block.h"

namespace emulator {
namespace {

// An mbarrier's 8 bytes hold this plus its number, so that one that is unset or overwritten is noticed.
constexpr uint64_t kMark = 0x6d62617200000000;

// To the race detector, using an mbarrier is an atomic: it must come after the initialisation.
template <class Visit>
void for_each_mbarrier(Warp& warp, const Address& address, Mask lanes, Visit visit) {
  LanePointers pointers;
  resolve(warp, address, {Access::atomic, sizeof kMark}, lanes, pointers);
  FOR_EACH_BIT(lane, lanes) {
    const uint64_t number = *reinterpret_cast<const uint64_t*>(pointers[lane]) - kMark;
    if (number >= warp.block->mbarriers.size()) {
      warp.fault(lane, CUDA_ERROR_LAUNCH_FAILED, "no initialised mbarrier is at this address");
    }
    visit(warp.block->mbarriers[number], lane);
  }
}

void execute_init(Warp& warp, const Instruction& instruction, Mask lanes) {
  std::vector<Mbarrier>& all = warp.block->mbarriers;
  LanePointers pointers;
  resolve(warp, instruction.addresses[0], {Access::write, sizeof kMark}, lanes, pointers);
  FOR_EACH_BIT(lane, lanes) {
    const uint32_t offset = pointers[lane] - warp.block->shared.at(0);
    size_t number = 0;
    while (number < all.size() && all[number].offset() != offset) ++number;
    if (number == all.size()) all.emplace_back(number, offset);
    all[number].initialize(warp, lane, warp.lanes<uint32_t>(instruction.operands[0])[lane]);
    *reinterpret_cast<uint64_t*>(pointers[lane]) = kMark + number;
  }
}

void execute_invalidate(Warp& warp, const Instruction& instruction, Mask lanes) {
  LanePointers pointers;
  resolve(warp, instruction.addresses[0], {Access::write, sizeof kMark}, lanes, pointers);
  FOR_EACH_BIT(lane, lanes) * reinterpret_cast<uint64_t*>(pointers[lane]) = 0;
}

void execute_expect(Warp& warp, const Instruction& instruction, Mask lanes) {
  const LaneReader<uint32_t> bytes(warp, instruction.operands[0]);
  for_each_mbarrier(warp, instruction.addresses[0], lanes,
                    [&](Mbarrier& mbarrier, int lane) { mbarrier.expect_bytes(warp, lane, bytes[lane]); });
}

// Operands: state, arrivals. The state is the phase's number.
void execute_arrive(Warp& warp, const Instruction& instruction, Mask lanes) {
  const LaneReader<uint32_t> arrivals(warp, instruction.operands[1]);
  for_each_mbarrier(warp, instruction.addresses[0], lanes, [&](Mbarrier& mbarrier, int lane) {
    warp.lanes<uint64_t>(instruction.operands[0])[lane] = mbarrier.arrive(warp, lane, arrivals[lane]);
  });
}

void execute_arrive_after_copies(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_each_mbarrier(warp, instruction.addresses[0], lanes, [&](Mbarrier& mbarrier, int lane) {
    mbarrier.arrive_after_copies(warp, lane, instruction.option);
  });
  ++warp.copy_time;
}

// A phase that lacks only bytes is the likely cause, whichever mbarrier this warp happens to wait on.
[[noreturn]] void report_deadlock(const Warp& warp, int lane, const Mbarrier& awaited) {
  for (const Mbarrier& mbarrier : warp.block->mbarriers) {
    if (!mbarrier.lacks_only_bytes()) continue;
    warp.fault(lane, CUDA_ERROR_LAUNCH_TIMEOUT, "deadlock: expect_tx is too large: " + mbarrier.describe());
  }
  warp.fault(lane, CUDA_ERROR_LAUNCH_TIMEOUT, "deadlock: " + awaited.describe());
}

// Operands: result, and a parity or a state.
void execute_try_wait(Warp& warp, const Instruction& instruction, Mask lanes) {
  const LaneReader<uint32_t> phases(warp, instruction.operands[1]);
  Mask complete = 0;
  const Mbarrier* tried = nullptr;
  uint32_t tried_parity = 0;
  bool succeeded = false;
  for_each_mbarrier(warp, instruction.addresses[0], lanes, [&](Mbarrier& mbarrier, int lane) {
    // Usually all lanes ask the same question.
    if (tried != &mbarrier || tried_parity != phases[lane] % 2) {
      tried = &mbarrier;
      tried_parity = phases[lane] % 2;
      succeeded = mbarrier.try_wait(warp, lane, tried_parity);
      if (!succeeded && !warp.block->yield(warp)) report_deadlock(warp, lane, mbarrier);
    }
    complete |= Mask(succeeded) << lane;
  });
  write_predicate(warp, instruction.operands[0], lanes, complete);
}

// Addresses: mbarrier, tensor map.
void execute_tensor_load(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_each_mbarrier(warp, instruction.addresses[0], lanes, [&](Mbarrier& mbarrier, int lane) {
    mbarrier.begin_copy(warp, lane, box_copy_of(warp, instruction, lane));
  });
}

// Without clusters, a block is its own cluster.
bool take_shared(Decoder& decoder) {
  return decoder.take_one_of({"shared", "shared::cta", "shared::cluster"}) >= 0;
}

void decode_mbarrier(Decoder& decoder) {
  if (!take_shared(decoder) || !decoder.take("b64")) decoder.unsupported();
  decoder.take_one_of({"release", "acquire", "relaxed"});
  decoder.take_one_of({"cta", "cluster"});
  const auto emit = [&](Handler handler, std::vector<Slot> operands, size_t position) {
    const Address address = decoder.address(position, Space::shared);
    decoder.emit(handler, std::move(operands)).addresses[0] = address;
  };

  if (decoder.take("init")) return emit(execute_init, {decoder.source(1, Type::u32)}, 0);
  if (decoder.take("inval")) return emit(execute_invalidate, {}, 0);
  const int wait = decoder.take_one_of({"test_wait", "try_wait"});
  if (wait >= 0) {
    if (wait == 1) decoder.require_target(90);
    decoder.take("parity");
    return emit(execute_try_wait, {decoder.destination(0, Type::pred), decoder.source(2, Type::u32)}, 1);
  }
  const bool arrives = decoder.take("arrive"), expects = decoder.take("expect_tx");
  if (!arrives && !expects) decoder.unsupported();
  if (expects) {
    decoder.require_target(90);
    emit(execute_expect, {decoder.source(arrives + 1, Type::u32)}, arrives);
  }
  if (!arrives) return;
  const bool has_count = !expects && decoder.operand_count() > 2;
  const Slot arrivals = has_count ? decoder.source(2, Type::u32) : decoder.constant(1, Type::u32);
  emit(execute_arrive, {decoder.destination(0, Type::b64), arrivals}, 1);
}

}  // namespace

void decode_arrive_after_copies(Decoder& decoder) {
  if (!decoder.take("arrive") || !take_shared(decoder) || !decoder.take("b64")) decoder.unsupported();
  const Address address = decoder.address(0, Space::shared);
  Instruction& arrival = decoder.emit(execute_arrive_after_copies);
  arrival.addresses[0] = address;
  arrival.option = !decoder.take("noinc");
}

Handler tensor_load_handler() { return execute_tensor_load; }

OpcodeTable mbarrier_opcodes() { return {{"mbarrier", decode_mbarrier}}; }

}  // namespace emulator
