// One thread's part of many folds. A block's threads stand along whichever of the terms and the results are
// neighbours in memory.
#pragma once

#include "cuda/arguments/rows.h"
#include "cuda/primitives/indexing.cuh"

namespace pk::cuda {

struct Share {
  int lane, lanes, spacing;  // Among the threads that have the same result, as fold_threads takes them.
  uint32_t piece;
  int64_t result, first, end;  // Its terms are `lanes` apart. A thread past the last result has none.
  bool has_total;

  PK_DEVICE explicit Share(const Shares& shares) : lanes(1 << shares.log_term_lanes) {
    const int per_block = kRowThreads >> shares.log_term_lanes;
    const bool is_inner = shares.terms_are_inner;
    lane = is_inner ? threadIdx.x & (lanes - 1) : threadIdx.x / per_block;
    spacing = is_inner ? 1 : per_block;
    uint32_t block = blockIdx.x;
    piece = take_digit(block, shares.pieces);
    result = int64_t{block} * per_block +
             (is_inner ? threadIdx.x >> shares.log_term_lanes : threadIdx.x & (per_block - 1));
    first = piece * shares.terms_per_piece + lane;
    end = result < shares.results ? min(shares.terms, (piece + 1) * shares.terms_per_piece) : 0;
    has_total = lane == 0 && result < shares.results;
  }
};

}  // namespace pk::cuda
