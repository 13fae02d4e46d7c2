// Matmul and the three convolutions for sm_90a, in float16 and bfloat16.
//
// The grid is persistent: a block for each multiprocessor, which takes tile after tile in bands that share
// their loads in L2. In warpgroup 0, one thread has TMA fill a ring of stages with a, 64 deep in k, and
// another does the same for b. An image is fetched in im2col mode, which pads it. Each other warpgroup
// consumes, with wgmma on 64 rows of the tile, and runs the epilogue while the ring fills for the next tile.
//
// An aligned 16-bit out passes through a second ring, of slots. A third thread fills each slot with the
// values that beta scales, and stores it once the consumers have written it, so they never wait for global
// memory. Any other out is written from registers.
//
// Arithmetic bounds the large tiles. Shared memory and L2 bound the small ones, which are for problems that
// would not fill the card. This file is compiled once for each type, which PK_VARIANT names.
#include "cuda/primitives/epilogue.cuh"
#include "cuda/primitives/fragment_boxes.cuh"
#include "cuda/primitives/tma.cuh"
#include "cuda/primitives/warpgroup_cores.cuh"

namespace pk::cuda {

// A block starts while the kernel before is still running, which hides its launch and its set-up. It may
// touch global memory only after this, which also lets the next kernel start.
PK_DEVICE void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}

template <class T, int Rows, int Columns, Major MajorA, Major MajorB>
class HopperBlock {
  static constexpr int kSlotColumns = slot_columns(Columns), kSlotsPerTile = Columns / kSlotColumns;
  static constexpr int kStageBytes = stage_bytes(Rows, Columns), kSlotBytes = slot_bytes(Rows, Columns);
  static constexpr int kConsumerWarps = Rows / 16;

  static constexpr bool kTradesRegisters = trades_registers(Columns);
  static constexpr int kProducerRegisters = 56,
                       kConsumerRegisters = (3 * kRegistersBeforeTrade - kProducerRegisters) / 2;

 public:
  PK_DEVICE explicit HopperBlock(const HopperArguments& arguments)
      : arguments_(arguments), product_(arguments.product) {}

  PK_DEVICE void run() const {
    const int warp = from_lane(warp_id(), 0);  // The compiler then knows that it is uniform.
    if (warp == 0) stages().set_up(2, kConsumerWarps);
    if (warp == 1) slots().set_up(1, kConsumerWarps);
    if (warp == 2 && is_elected()) {
      prefetch(arguments_.maps[kArrayA]), prefetch(arguments_.maps[kArrayB]);
      if (arguments_.slots) prefetch(arguments_.maps[kArrayOut]);
    }
    __syncthreads();
    follow_previous_kernel();
    if (is_halted(product_.halt)) return;
    if (warp < kWarpgroup / kWarp) {
      if constexpr (kTradesRegisters)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
      if (is_elected()) produce(warp);
    } else {
      if constexpr (kTradesRegisters)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
      consume((warp - kWarpgroup / kWarp) * 16);
    }
  }

 private:
  PK_DEVICE Ring stages() const { return Ring(0, kBarrierBytes, kStageBytes, arguments_.stages); }
  PK_DEVICE Ring slots() const {
    return Ring(kMostStages, kBarrierBytes + arguments_.stages * kStageBytes, kSlotBytes, arguments_.slots);
  }

  PK_DEVICE Assignment assignment(uint32_t index) const {
    return assign_tile(product_, Rows, Columns, index);
  }

  PK_DEVICE void produce(int array) const {
    const auto is_im2col = [&](int which) { return arguments_.boxes[which].is_im2col; };
    if (array == kArrayA) is_im2col(kArrayA) ? fetch<kArrayA, true>() : fetch<kArrayA, false>();
    if (array == kArrayB) is_im2col(kArrayB) ? fetch<kArrayB, true>() : fetch<kArrayB, false>();
    if (array == kArrayOut && arguments_.slots) is_im2col(kArrayOut) ? pass_out<true>() : pass_out<false>();
  }

  template <int Operand, bool IsIm2col>
  PK_DEVICE void fetch() const {
    constexpr int kSide = Operand == kArrayA ? Rows : Columns;
    constexpr bool kAlongK = (Operand == kArrayA ? MajorA : MajorB) == Major::K;
    const BoxAddressing& array = arguments_.boxes[Operand];
    const TensorMap& map = arguments_.maps[Operand];
    const uint32_t last_box = (uint32_t(product_.sides[Operand].size) - 1) / kBoxSide * kBoxSide;
    Ring ring = stages();
    for (uint32_t index = blockIdx.x; index < arguments_.assignments; index += gridDim.x) {
      const Assignment work = assignment(index);
      const uint32_t side = work.first(Operand);
#pragma unroll 1
      for (uint32_t k = work.k_first; k < uint32_t(work.k_end); k += kBoxSide, ring.advance()) {
        const uint32_t offset = ring.offset() + Operand * Rows * kBoxLineBytes;
        ring.await_empty();
        ring.full().arrive_and_expect(kSide * kBoxLineBytes);
        if constexpr (kAlongK) {
          Box<IsIm2col>(array, k, side, work.batch).load(map, offset, ring.full());
        } else {
#pragma unroll
          for (int first = 0; first < kSide; first += kBoxSide) {
            // Past an image's last tap, the offset might be out of TMA's range.
            Box<IsIm2col>(array, IsIm2col ? min(side + first, last_box) : side + first, k, work.batch)
                .load(map, offset + first * kBoxLineBytes, ring.full());
          }
        }
      }
    }
  }

  // It offers each slot as soon as the store before has read it, and so runs a whole ring ahead.
  template <bool IsIm2col>
  PK_DEVICE void pass_out() const {
    const bool has_residual = float(product_.out.beta) != 0;
    const auto tile_of = [](uint32_t turn) { return blockIdx.x + turn / kSlotsPerTile * gridDim.x; };
    const auto for_each_box = [&](uint32_t turn, const Ring& ring, const auto& move) {
      const Assignment work = assignment(tile_of(turn));
      const uint32_t column = work.first_n + turn % kSlotsPerTile * kSlotColumns;
#pragma unroll
      for (int first = 0; first < kSlotColumns; first += kBoxSide) {
        // The next group's channels may lie past the edge, and so the box must not be moved at all.
        if (column + first >= uint32_t(product_.sides[1].size)) break;
        move(Box<IsIm2col>(arguments_.boxes[kArrayOut], column + first, work.first_m, work.batch),
             ring.offset() + first / kBoxSide * Rows * kBoxLineBytes);
      }
    };
    const auto offer = [&](uint32_t turn, const Ring& ring) {
      if (tile_of(turn) >= arguments_.assignments) return;
      if (has_residual) {
        for_each_box(turn, ring, [&](const Box<IsIm2col>& box, uint32_t offset) {
          ring.full().expect_bytes(Rows * kBoxLineBytes);
          box.load(arguments_.maps[kArrayResidual], offset, ring.full());
        });
      }
      ring.full().arrive();
    };

    Ring ring = slots();
#pragma unroll 1
    for (uint32_t turn = 0; turn < arguments_.slots; ++turn, ring.advance()) offer(turn, ring);
#pragma unroll 1
    for (uint32_t turn = 0; tile_of(turn) < arguments_.assignments; ++turn, ring.advance()) {
      ring.await_empty();
      for_each_box(turn, ring, [&](const Box<IsIm2col>& box, uint32_t offset) {
        box.store(arguments_.maps[kArrayOut], offset);
      });
      await_stores_read();
      offer(turn + arguments_.slots, ring);
    }
  }

  PK_DEVICE void consume(int first_row) const {
    Ring ring = stages(), out_ring = slots();
    const uint32_t own_box = first_row / kBoxSide * kBoxSide * kBoxLineBytes;
    for (uint32_t index = blockIdx.x; index < arguments_.assignments; index += gridDim.x) {
      const Assignment work = assignment(index);
      const Epilogue<T> epilogue(product_, work);
      const auto bias = epilogue.template load_fragment_bias<Columns>(first_row);
      const uint32_t slices = (uint32_t(work.k_end - work.k_first) + kBoxSide - 1) / kBoxSide;
      WarpgroupCores<T, Columns, MajorA, MajorB> cores;
      Barrier previous = ring.empty();
      __builtin_assume(slices > 0);
#pragma unroll 1
      for (uint32_t slice = 0; slice < slices; ++slice, ring.advance()) {
        ring.await_full();
        cores.start(ring.offset() + own_box, ring.offset() + Rows * kBoxLineBytes);
        cores.await_earlier();
        if (slice > 0 && lane_id() == 0) previous.arrive();
        previous = ring.empty();
      }
      cores.await_all();
      if (lane_id() == 0) previous.arrive();

      if (arguments_.slots) {
#pragma unroll
        for (int first = 0; first < Columns; first += kSlotColumns, out_ring.advance()) {
          out_ring.await_full();
          epilogue.template store_fragments<kSlotColumns>(
              cores.sums, bias, first, FragmentBoxes<T, Rows, kSlotColumns>(out_ring.offset(), first_row));
          publish_to_async_proxy();
          __syncwarp();
          if (lane_id() == 0) out_ring.empty().arrive();
        }
      } else {
#pragma unroll
        for (int first = 0; first < Columns; first += kSlotColumns)
          epilogue.template store_fragments<kSlotColumns>(
              cores.sums, bias, first, epilogue.template fragment_rows<kSlotColumns>(first_row, first));
      }
    }
  }

  const HopperArguments& arguments_;
  const ProductArguments& product_;
};

using Type_float16 = Half;
using Type_bfloat16 = BFloat;

// As in gemm.cu, the last letters of a name say how a and b lie.
#define PK_HOPPER(type, rows, columns, layout, A, B)                                              \
  PK_BOUNDED_KERNEL(hopper_##type##_##rows##x##columns##_tma_##layout, (hopper_threads(rows), 1), \
                    HopperArguments) {                                                            \
    HopperBlock<Type_##type, rows, columns, Major::A, Major::B>(arguments).run();                 \
  }
#define PK_HOPPER_TILE(type, rows, columns)   \
  PK_HOPPER(type, rows, columns, kk, K, K)    \
  PK_HOPPER(type, rows, columns, kn, K, Side) \
  PK_HOPPER(type, rows, columns, mk, Side, K) \
  PK_HOPPER(type, rows, columns, mn, Side, Side)

PK_HOPPER_TILE(PK_VARIANT, 128, 256)
PK_HOPPER_TILE(PK_VARIANT, 192, 128)
PK_HOPPER_TILE(PK_VARIANT, 128, 128)
PK_HOPPER_TILE(PK_VARIANT, 192, 64)
PK_HOPPER_TILE(PK_VARIANT, 128, 64)
PK_HOPPER_TILE(PK_VARIANT, 64, 128)
PK_HOPPER_TILE(PK_VARIANT, 64, 64)

}  // namespace pk::cuda
