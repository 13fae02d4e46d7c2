// Shares the terms of many folds among lanes and pieces until the card is full.
#pragma once

#include "cuda/arguments/rows.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {

// In the first array of the two nests.
inline bool terms_are_inner(const Nest& kept, const Nest& reduced) {
  return kept.size() == 1 ||
         (reduced.size() > 1 && std::abs(reduced[0].strides[0]) < std::abs(kept[0].strides[0]));
}

inline Shares share_out(int64_t results, int64_t terms, bool are_inner, int64_t threads_wanted,
                        bool may_cut) {
  constexpr int kLogRowThreads = log_ceiling(kRowThreads), kLogWarp = log_ceiling(kWarp);
  constexpr int64_t kTermsPerLane = 4;          // Fewer do not repay folding the lanes.
  constexpr int64_t kTermsPerLaneInPiece = 32;  // Fewer do not repay a second launch.
  // A warp must lie along whichever is inner. Beyond that, lanes are added only to fill the card.
  const int most = are_inner ? kLogRowThreads : kLogRowThreads - std::min(kLogWarp, log_ceiling(results));
  const int wanted = std::max(are_inner ? kLogWarp : 0, log_ceiling(ceil_div(threads_wanted, results)));
  const uint8_t log_lanes = std::min({most, wanted, log_ceiling(terms / kTermsPerLane)});
  const int64_t lanes = 1 << log_lanes;
  const int64_t most_pieces =
      std::min(threads_wanted / (results * lanes), terms / (lanes * kTermsPerLaneInPiece));
  const uint32_t pieces = may_cut ? std::max<int64_t>(most_pieces, 1) : 1;
  return {results, terms, round_up(ceil_div(terms, pieces), lanes), pieces, log_lanes, are_inner};
}

inline int64_t blocks_for(const Shares& shares) {
  return ceil_div(shares.results, kRowThreads >> shares.log_term_lanes) * shares.pieces;
}

}  // namespace pk::cuda
