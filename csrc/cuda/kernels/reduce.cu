// The one reduction kernel: sum, mean, product, max and min over any axes, bound by memory. Totals are kept
// in 64 bits.
//
// A block's threads stand along whichever of the terms and the results are neighbours in memory. Few results
// over many terms are cut into pieces, and a second launch folds the pieces in order.
#include "cuda/arguments/rows.h"
#include "cuda/primitives/folds.cuh"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/share.cuh"
#include "cuda/primitives/warp.cuh"

namespace pk::cuda {

template <class T>
PK_DEVICE void reduce(const ReduceArguments& job) {
  using Total = TotalOf<T>;
  constexpr int kBatch = 4;  // Loads that each thread has in flight.
  __shared__ Total scratch[kRowThreads];
  if (is_halted(job.halt)) return;
  const Share share(job.shares);
  const int lanes = share.lanes;
  const int64_t result = share.result, end = share.end;
  const char* const start = job.in + offset_of(result, job.kept, job.in_kept);

  Total total = identity_of<Total>(job.combine);
  for (int64_t first = share.first; first < end; first += kBatch * lanes) {
    T terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      terms[i] = load<T>(start + offset_of(min(first + i * lanes, end - 1), job.reduced, job.in_reduced));
    with_fold<Total>(job.combine, [&](const auto& fold) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (first + i * lanes < end) total = fold(total, convert<Total>(terms[i]));
    });
  }
  total = fold_threads(total, share.lane, lanes, share.spacing, scratch, [&](Total a, Total b) {
    with_fold<Total>(job.combine, [&](const auto& fold) { a = fold(a, b); });
    return a;
  });
  if (!share.has_total) return;

  if constexpr (kIsComplex<T>) total = {total.real / job.divisor, total.imag / job.divisor};
  if constexpr (std::is_same_v<Total, double>) total = job.alpha * (total / job.divisor);
  char* const target = job.out + share.piece * job.piece_stride + offset_of(result, job.kept, job.out_kept);
  with_type(job.out_dtype, [&](auto zero) {
    using Out = decltype(zero);
    if constexpr (std::is_same_v<Total, double> && !kIsComplex<Out>) {
      if (job.beta != 0) total += job.beta * convert<double>(load<Out>(target));
    }
    store(target, convert<Out>(total));
  });
}

#define PK_REDUCE(name, T) \
  PK_KERNEL(reduce_##name, kRowThreads, ReduceArguments) { reduce<T>(arguments); }
PK_EACH_NUMBER(PK_REDUCE)
PK_REDUCE(bool, Bool)

}  // namespace pk::cuda
