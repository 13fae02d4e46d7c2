// The one reduction kernel: sum, mean and max over any axes, bound by memory. Totals are kept in 64 bits.
//
// A block's threads stand along whichever of the terms and the results are neighbours in memory. Few results
// over many terms are cut into pieces, and a second launch folds the pieces in order.
#include "cuda/arguments/rows.h"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/share.cuh"
#include "cuda/primitives/warp.cuh"

namespace pk::cuda {

template <class T>
using TotalOf = std::conditional_t<kIsComplex<T>, Complex<double>,
                                   std::conditional_t<std::is_integral_v<T>, int64_t, double>>;

template <class Total>
struct Fold {
  bool is_max;

  PK_DEVICE Total nothing() const {
    if constexpr (std::is_same_v<Total, double>) return is_max ? -INFINITY : 0;
    if constexpr (std::is_same_v<Total, int64_t>) return is_max ? INT64_MIN : 0;
    if constexpr (kIsComplex<Total>) return {};
  }

  PK_DEVICE Total operator()(Total a, Total b) const {
    if constexpr (!kIsComplex<Total>) {
      if (is_max) return (b > a) | (b != b) ? b : a;
    }
    return plus(a, b);
  }
};

template <class T>
PK_DEVICE void reduce(const ReduceArguments& job) {
  using Total = TotalOf<T>;
  constexpr int kBatch = 4;  // Loads that each thread has in flight.
  __shared__ Total scratch[kRowThreads];
  if (is_halted(job.halt)) return;
  const Fold<Total> fold{job.is_max};
  const Share share(job.shares);
  const int lanes = share.lanes;
  const int64_t result = share.result, end = share.end;
  const char* const start = job.in + offset_of(result, job.kept, job.in_kept);

  Total total = fold.nothing();
  for (int64_t first = share.first; first < end; first += kBatch * lanes) {
    T terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      terms[i] = load<T>(start + offset_of(min(first + i * lanes, end - 1), job.reduced, job.in_reduced));
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * lanes < end) total = fold(total, convert<Total>(terms[i]));
  }
  total = fold_threads(total, share.lane, lanes, share.spacing, scratch, fold);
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

}  // namespace pk::cuda
