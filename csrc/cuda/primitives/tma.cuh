// Moves boxes between global and shared memory with TMA. What lies outside the tensor arrives as zeros, and
// counts towards the barrier's bytes, or is not stored.
#pragma once

#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/ring.cuh"

namespace pk::cuda {

PK_DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// True in one lane. The compiler then knows that TMA's operands are the same across the warp.
PK_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <bool IsIm2col>
class Box {
 public:
  PK_DEVICE Box(const BoxAddressing& array, uint32_t along_index, uint32_t across_index,
                const Digits<int64_t>& batch) {
    const Digits<uint32_t> along = short_digits(along_index, array.along),
                           across = short_digits(across_index, array.across);
    const uint32_t inner_batch = static_cast<uint32_t>(batch.inner);
    if constexpr (IsIm2col) {
      at_ = {along.inner + inner_batch * array.group_step,
             array.x.first_pixel + across.inner * array.x.pixel_step,
             array.y.first_pixel + across.middle * array.y.pixel_step, across.outer};
      tap_x_ = array.x.first_tap + along.middle * array.x.tap_step;
      tap_y_ = array.y.first_tap + along.outer * array.y.tap_step;
    } else {  // Only one of the three has outer levels.
      at_ = {along.inner, across.inner, along.middle + across.middle + batch.middle,
             along.outer + across.outer + batch.outer, inner_batch};
    }
  }

  // `offset` is in shared memory.
  PK_DEVICE void load(const TensorMap& map, uint32_t offset, Barrier done) const {
    const uint32_t to = shared_address(dynamic_shared_memory()) + offset;
    if constexpr (IsIm2col) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, "
          "{%2,%3,%4,%5}], [%6], {%7,%8};" ::"r"(to),
          "l"(&map), "r"(at_[0]), "r"(at_[1]), "r"(at_[2]), "r"(at_[3]), "r"(done.address()), "h"(tap_x_),
          "h"(tap_y_)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
          "{%2,%3,%4,%5,%6}], [%7];" ::"r"(to),
          "l"(&map), "r"(at_[0]), "r"(at_[1]), "r"(at_[2]), "r"(at_[3]), "r"(at_[4]), "r"(done.address())
          : "memory");
    }
  }

  PK_DEVICE void store(const TensorMap& map, uint32_t offset) const {
    const uint32_t from = shared_address(dynamic_shared_memory()) + offset;
    if constexpr (IsIm2col) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [%1, {%2,%3,%4,%5}], [%0];" ::
              "r"(from),
          "l"(&map), "r"(at_[0]), "r"(at_[1]), "r"(at_[2]), "r"(at_[3])
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5,%6}], [%0];" ::"r"(from),
          "l"(&map), "r"(at_[0]), "r"(at_[1]), "r"(at_[2]), "r"(at_[3]), "r"(at_[4])
          : "memory");
    }
  }

 private:
  Vector<uint32_t, kTensorMapRank> at_;
  uint16_t tap_x_, tap_y_;
};

// After this, the shared memory of this thread's stores so far may be used again.
PK_DEVICE void await_stores_read() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace pk::cuda
