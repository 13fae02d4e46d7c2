#include "cuda/launches/hopper.h"

#include "cuda/launches/product_arguments.h"

namespace pk::cuda {
namespace {

// A tile with fewer slices than this is bound by memory, and gains more from a second slot than from a stage.
constexpr int64_t kSlicesOfLongSum = 16;

}  // namespace

Contraction seen_by_hopper_epilogue(Contraction problem, const ProductChoice& choice) {
  problem.n = joined_for(problem.n, kOut);
  problem.k = {Level{choice.depth, {}}};
  problem.a.window = {};
  return problem;
}

HopperPlan::HopperPlan(const Contraction& problem, const ProductChoice& choice, const ProductSetting& setting)
    : choice_(choice), setting_(setting), assignments_(choice.tiles(problem) * choice.parts) {
  const int rows = choice.tile_rows, columns = choice.tile_columns;
  const int64_t room = kHopperSharedBytes - kBarrierBytes;
  const int64_t stage = stage_bytes(rows, columns), slot = slot_bytes(rows, columns);
  if (choice.stores_by_tma()) {
    const int64_t wanted = choice.k_per_part / kBoxSide < kSlicesOfLongSum ? 2 : 1;
    const int64_t turns = ceil_div(assignments_, setting.multiprocessors) * columns / slot_columns(columns);
    slots_ = std::min(wanted, turns);
  }
  stages_ = std::min<int64_t>(kMostStages, (room - slots_ * slot) / stage);
  if (slots_) slots_ = std::min<int64_t>(kMostSlots, (room - stages_ * stage) / slot);  // What is left over.
}

Kernel HopperPlan::kernel(Context& context) const {
  const int rows = choice_.tile_rows, columns = choice_.tile_columns;
  // Too many tiles for the kernel to count are left for Kernel to refuse.
  const int64_t blocks =
      assignments_ > INT32_MAX ? assignments_ : std::min<int64_t>(assignments_, setting_.multiprocessors);
  Kernel kernel(context, choice_.image(setting_), choice_.kernel(setting_), blocks, hopper_threads(rows),
                kBarrierBytes + stages_ * stage_bytes(rows, columns) + slots_ * slot_bytes(rows, columns),
                trades_registers(columns) ? kRegistersBeforeTrade : 0);
  kernel.start_early();
  return kernel;
}

HopperArguments HopperPlan::arguments_for(const ProductArguments& product) const {
  const auto& [a, b, out] = *choice_.layouts;
  const int rows = choice_.tile_rows;
  HopperArguments arguments{
      {},     uint32_t(assignments_), uint32_t(stages_), uint32_t(slots_), {a.addressing(), b.addressing()},
      product};
  arguments.maps[kArrayA] = a.encode(product.a.data, choice_.a_along_k ? rows : kBoxSide);
  arguments.maps[kArrayB] = b.encode(product.b.data, choice_.b_along_k ? choice_.tile_columns : kBoxSide);
  if (!slots_) return arguments;
  arguments.boxes[kArrayOut] = out->addressing();
  arguments.maps[kArrayOut] = out->encode(product.out.data, rows);
  if (product.out.beta != 0)
    arguments.maps[kArrayResidual] = out->encode(product.out.data + product.out.residual_shift, rows);
  return arguments;
}

}  // namespace pk::cuda
