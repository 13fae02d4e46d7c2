// Running sums and products, kept in 64 bits. A block's threads stand along whichever of the terms and the
// lines are neighbours in memory. Each takes a few neighbouring terms, and their totals are scanned in shared
// memory.
//
// Few long lines are cut into pieces. A first launch finds each piece's total, and in the second a piece
// starts from the totals of those before it.
#include "cuda/primitives/folds.cuh"
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/share.cuh"

namespace pk::cuda {

template <class Total>
class LineScan {
 public:
  PK_DEVICE LineScan(const Share& share, bool multiplies) : share_(share), multiplies_(multiplies) {}

  // Unlike 0, adding -0 leaves every number as it is.
  PK_DEVICE Total identity() const { return convert<Total>(multiplies_ ? 1.0 : -0.0); }
  PK_DEVICE Total operator()(Total a, Total b) const { return multiplies_ ? times(a, b) : plus(a, b); }

  // Folds every lane's value into `carry`, and gives what that was before this lane's. The whole block calls
  // it.
  PK_DEVICE Total advance(Total& carry, Total value) const {
    __shared__ Total scratch[kRowThreads];
    Total* const own = scratch + threadIdx.x;
    const int lane = share_.lane, spacing = share_.spacing;
    Total before = carry;
    if (share_.lanes > 1) {
#pragma unroll 1
      for (int distance = 1;; distance *= 2) {
        __syncthreads();
        *own = value;
        __syncthreads();
        if (distance == share_.lanes) break;
        if (lane >= distance) value = (*this)(own[-distance * spacing], value);
      }
      if (lane > 0) before = (*this)(carry, own[-spacing]);
      value = own[(share_.lanes - 1 - lane) * spacing];
    }
    carry = (*this)(carry, value);
    return before;
  }

 private:
  const Share& share_;
  bool multiplies_;
};

template <class T>
PK_DEVICE void scan(const ScanArguments& job) {
  using Total = TotalOf<T>;
  if (is_halted(job.halt)) return;
  const Share share(job.shares);
  const LineScan<Total> fold(share, job.multiplies);
  const char* const in = address_of(share.result, job.shape, job.in.starts);
  char* const out = address_of(share.result, job.shape, job.out.starts);
  Total* const totals = reinterpret_cast<Total*>(job.totals) + share.result * job.shares.pieces;

  Total carry = fold.identity();
  if (share.piece > 0 && !job.only_totals) {
    Total earlier = fold.identity();
#pragma unroll 1
    for (uint32_t piece = share.lane; piece < share.piece && share.end > 0; piece += share.lanes)
      earlier = fold(earlier, totals[piece]);
    fold.advance(carry, earlier);
  }
#pragma unroll 1
  for (int64_t done = 0; done < job.shares.terms_per_piece; done += kScanBatch * share.lanes) {
    const int64_t first = share.piece * job.shares.terms_per_piece + done + share.lane * kScanBatch;
    const int count = max(int64_t{0}, min(int64_t{kScanBatch}, share.end - first));
    Total running[kScanBatch];
#pragma unroll
    for (int i = 0; i < kScanBatch; ++i)
      running[i] = i < count ? convert<Total>(load<T>(in + (first + i) * job.in.step)) : fold.identity();
#pragma unroll
    for (int i = 1; i < kScanBatch; ++i) running[i] = fold(running[i - 1], running[i]);
    const Total before = fold.advance(carry, running[kScanBatch - 1]);
    if (job.only_totals) continue;
#pragma unroll
    for (int i = 0; i < kScanBatch; ++i)
      if (i < count) store(out + (first + i) * job.out.step, convert<T>(fold(before, running[i])));
  }
  if (job.only_totals && share.has_total) totals[share.piece] = carry;
}

#define PK_SCAN(name, T) \
  PK_KERNEL(scan_##name, kRowThreads, ScanArguments) { scan<T>(arguments); }
PK_EACH_NUMBER(PK_SCAN)

}  // namespace pk::cuda
