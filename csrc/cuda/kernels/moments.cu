// The two sums of a normalization, or of its gradient, in one pass and in float64. Both are sums of a and of
// a * (x - centre). For the gradient a is dy. Otherwise it is x - centre, and the centre is x's first term,
// which keeps the variance of values far from zero.
#include "cuda/primitives/memory.cuh"
#include "cuda/primitives/share.cuh"
#include "cuda/primitives/warp.cuh"

namespace pk::cuda {

using Sums = Complex<double>;  // Only for its addition.

template <class T, class Stored, int Count>
PK_DEVICE Vector<T, Count> load_as(const char* from) {
  const auto stored = load<Vector<Stored, Count>>(from);
  Vector<T, Count> values;
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = convert<T>(stored[i]);
  return values;
}

template <class T, int Count>
PK_DEVICE Vector<T, Count> load_input(const char* from, DType dtype) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::Float16) return load_as<T, Half, Count>(from);
    if (dtype == DType::BFloat16) return load_as<T, BFloat, Count>(from);
  }
  return load_as<T, T, Count>(from);
}

template <class T>
PK_DEVICE double centre_of(const MomentsArguments& job, int64_t result) {
  if (job.shares.terms == 0) return 0;
  const char* const from = job.centre.data + offset_of(result, job.kept, job.centre.kept);
  const T centre = load_input<T, 1>(from, job.centre.dtype)[0];
  return job.of_gradient || centre - centre == 0 ? centre : 0;
}

template <class T, int Count>
PK_DEVICE void add_terms(const MomentsArguments& job, Sums* scratch) {
  constexpr int kBatch = 2;  // The terms that each thread has in flight.
  const Share share(job.shares);
  const int64_t result = min(share.result * Count, job.results - Count);
  const char* const x = job.x.data + offset_of(result, job.kept, job.x.kept);
  const char* const dy = job.dy.data + offset_of(result, job.kept, job.dy.kept);
  double centre[Count];
  Sums sums[Count] = {};
#pragma unroll
  for (int i = 0; i < Count; ++i) centre[i] = centre_of<T>(job, result + i);

  for (int64_t first = share.first; first < share.end; first += kBatch * share.lanes) {
    Vector<T, Count> values[kBatch], weights[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int64_t term = min(first + b * share.lanes, share.end - 1);
      values[b] = load_input<T, Count>(x + offset_of(term, job.reduced, job.x.reduced), job.x.dtype);
      if (job.of_gradient)
        weights[b] = load_input<T, Count>(dy + offset_of(term, job.reduced, job.dy.reduced), job.dy.dtype);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * share.lanes >= share.end) break;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const double offset = values[b][i] - centre[i], a = job.of_gradient ? weights[b][i] : offset;
        sums[i] = {sums[i].real + a, fma(a, offset, sums[i].imag)};
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (i > 0) __syncthreads();  // The last fold may still be reading the scratch.
    const Sums total = fold_threads(sums[i], share.lane, share.lanes, share.spacing, scratch,
                                    [](Sums a, Sums b) { return plus(a, b); });
    if (share.has_total)
      store(job.sums + ((result + i) * job.shares.pieces + share.piece) * sizeof(Sums), total);
  }
}

template <class T>
PK_DEVICE void finish(const MomentsArguments& job) {
  const int lanes = 1 << job.log_piece_lanes, lane = threadIdx.x & (lanes - 1);
  const int64_t result = thread_in_grid() >> job.log_piece_lanes;
  Sums sums{};
  for (uint32_t piece = lane; piece < job.shares.pieces && result < job.results; piece += lanes)
    sums = plus(sums, load<Sums>(job.sums + (result * job.shares.pieces + piece) * sizeof(Sums)));
  sums = sum_lanes(sums, lanes);
  if (lane != 0 || result >= job.results) return;
  if (!job.of_gradient) {
    const double shift = sums.real / job.shares.terms,
                 variance = sums.imag / job.shares.terms - shift * shift;
    sums = {centre_of<T>(job, result) + shift, variance < 0 ? 0 : variance};
  }
  store(address_of(result, job.kept, job.out), static_cast<T>(sums.real));
  store(address_of(result, job.kept, job.second_out), static_cast<T>(sums.imag));
}

#define PK_MOMENTS(name, T)                                                \
  PK_BOUNDED_KERNEL(moments_##name, (kRowThreads, 2), MomentsArguments) {  \
    __shared__ Sums scratch[kRowThreads];                                  \
    if (is_halted(arguments.halt)) return;                                 \
    arguments.in_groups ? add_terms<T, kMomentsAtOnce>(arguments, scratch) \
                        : add_terms<T, 1>(arguments, scratch);             \
  }                                                                        \
  PK_KERNEL(finish_moments_##name, kRowThreads, MomentsArguments) {        \
    if (!is_halted(arguments.halt)) finish<T>(arguments);                  \
  }
PK_MOMENTS(float32, float)
PK_MOMENTS(float64, double)

}  // namespace pk::cuda
