// cp.async.bulk. A TMA store reads shared memory only when its warp waits for it.
#include "instructions/tensor_copy.h"

#include <cstring>

#include "instructions/decoder.h"
#include "machine/access.h"

namespace emulator {
namespace {

enum CopyOperand { kSharedAddress, kIsIm2col, kFirstTap, kFirstCoordinate = kFirstTap + 2 };

TensorMap tensor_map_of(Warp& warp, const Address& address, int lane) {
  LanePointers first, second;
  Address second_half = address;
  second_half.offset += kTensorMapAlignment;
  resolve(warp, address, {Access::read, kTensorMapAlignment}, Mask(1) << lane, first);
  resolve(warp, second_half, {Access::read, kTensorMapBytes - kTensorMapAlignment}, Mask(1) << lane, second);
  const uint64_t place = warp.lanes<uint64_t>(address.base)[lane];
  if (place - window_of(Space::local) < kWindowBytes || place - window_of(Space::shared) < kWindowBytes) {
    warp.fault(lane, CUDA_ERROR_ILLEGAL_ADDRESS,
               "a tensor map must be in global memory or in a __grid_constant__ parameter");
  }
  TensorMap map;
  std::memcpy(&map, first[lane], sizeof map);
  return map;
}

void execute_store(Warp& warp, const Instruction& instruction, Mask lanes) {
  FOR_EACH_BIT(lane, lanes) {
    BoxCopy copy = box_copy_of(warp, instruction, lane);
    const Touch touch{warp.store_groups + 1, store_agent(warp.index), Access::tma_read, uint8_t(warp.index)};
    warp.block->shared.record_chunks(warp, lane, touch, copy.chunks);
    warp.pending_stores.push_back({std::move(copy), warp.store_groups});
  }
  warp.block->note_progress();
}

void execute_commit(Warp& warp, const Instruction&, Mask) { ++warp.store_groups; }

void execute_wait(Warp& warp, const Instruction& instruction, Mask) {
  const uint32_t finished = warp.store_groups - std::min(warp.store_groups, instruction.option);
  for (auto& stores = warp.pending_stores; !stores.empty() && stores.front().group < finished;
       stores.pop_front())
    stores.front().copy.store(warp.block->shared.at(0));
  warp.clock.see(store_agent(warp.index), finished);
}

void decode_copy(Decoder& decoder) {
  const size_t rank = decoder.take_one_of({"1d", "2d", "3d", "4d", "5d"}) + 1;
  const bool is_store = decoder.take("bulk_group");
  const bool is_im2col = decoder.take(is_store ? "im2col_no_offs" : "im2col");
  decoder.take("tile");
  decoder.take("L2::cache_hint");
  if (!decoder.take("tensor") || decoder.take_one_of({"shared", "shared::cta", "shared::cluster"}) < 0 ||
      !decoder.take("global") || !(is_store || decoder.take("mbarrier::complete_tx::bytes"))) {
    decoder.unsupported();
  }
  const std::vector<Operand>&box = decoder.operand(is_store).items,
        &tensor = decoder.operand(!is_store).items;
  if (box.size() != 1 || tensor.size() != 2 || rank == 0 || tensor[1].items.size() != rank ||
      (is_im2col && rank != 4)) {
    decoder.unsupported();
  }
  Operand box_base = box[0];
  box_base.value = 0;
  std::vector<Slot> slots = {decoder.source(box_base, Type::u32), decoder.constant(is_im2col, Type::u32)};
  for (size_t side = 0; side < 2; ++side) {
    slots.push_back(is_im2col && !is_store ? decoder.source(decoder.elements(3).at(side), Type::u16)
                                           : decoder.constant(0, Type::u16));
  }
  for (const Operand& coordinate : tensor[1].items) slots.push_back(decoder.source(coordinate, Type::s32));
  const Address mbarrier = is_store ? Address{} : decoder.address(2, Space::shared);
  const Address map = decoder.address(tensor[0], Space::generic);
  if (map.base_width != Width::wide) decoder.unsupported();
  Instruction& copy = decoder.emit(is_store ? execute_store : tensor_load_handler(), slots);
  copy.addresses = {mbarrier, map};
  copy.option = box[0].value;
}

}  // namespace

BoxCopy box_copy_of(Warp& warp, const Instruction& instruction, int lane) {
  const auto operand = [&](size_t at) { return warp.lanes<uint32_t>(instruction.operands[at])[lane]; };
  const uint32_t rank = instruction.operands.size() - kFirstCoordinate;
  const TensorMap map = tensor_map_of(warp, instruction.addresses[1], lane);
  if (map.signature != TensorMap::kSignature || map.rank != rank ||
      map.is_im2col != bool(operand(kIsIm2col))) {
    warp.fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION,
               format("this is no tensor map of rank %u for this mode", rank));
  }
  Coordinates corner{};
  for (uint32_t axis = 0; axis < rank; ++axis) corner[axis] = operand(kFirstCoordinate + axis);
  const TapOffsets taps{uint16_t(operand(kFirstTap)), uint16_t(operand(kFirstTap + 1))};
  return plan_box_copy(warp, lane, map, corner, taps, operand(kSharedAddress) + instruction.option);
}

void decode_tensor_copy(Decoder& decoder) {
  decoder.require_target(90);
  if (decoder.take("commit_group")) {
    decoder.emit(execute_commit);
  } else if (decoder.take("wait_group")) {
    decoder.take("read");
    decoder.emit(execute_wait).option = decoder.immediate(0);
  } else {
    decode_copy(decoder);
  }
}

}  // namespace emulator
