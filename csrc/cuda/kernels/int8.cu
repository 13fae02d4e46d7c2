// int8 matmul and convolution by dp4a, for any strides.
//
// A block computes a square tile of 64, and each thread 8 by 4 of its sums. Shared memory holds one slice of
// each operand, 16 words of four neighbours in k, and afterwards the sums, so that out is written along its
// lines. Loads and arithmetic do not overlap within a block, so the other resident blocks must hide them.
#include "cuda/primitives/activations.cuh"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"

namespace pk::cuda {

constexpr int kSide = kInt8TileSide, kPitch = kSide + 1, kWords = 16, kBytesAWord = 4;
constexpr int kColumnLanes = 16, kRowLanes = kProductThreads / kColumnLanes;

// Operand 0 is a, and 1 is b. `places` are those of the tile's rows or columns.
template <int Operand>
PK_DEVICE void fetch_slice(const ProductArguments& product, const Assignment& work, int64_t first_k,
                           const Place* places, int32_t* slice) {
  const char* const start = work.start_of(Operand ? product.b : product.a);
  const bool in_words = Operand ? product.b_along_k : product.a_along_k;
  const int word = threadIdx.x % kWords;
  first_k += word * kBytesAWord;
  Place taps[kBytesAWord];
#pragma unroll
  for (int i = 0; i < kBytesAWord; ++i) {
    const Digits<int64_t> k = digits(first_k + i, product.k);
    taps[i] = Operand ? Place{k * product.b.k, 0, 0} : place_along_k(product, k);
  }
#pragma unroll 2
  for (int side = threadIdx.x / kWords; side < kSide; side += kProductThreads / kWords) {
    const Place place = places[side];
    const auto exists = [&](int i) {
      return first_k + i < product.k.size && (Operand || is_in_image(product, place, taps[i]));
    };
    uint32_t bytes = 0;
    if (in_words) {
      if (exists(0)) bytes = load<uint32_t>(start + place.offset + taps[0].offset);
    } else {
#pragma unroll
      for (int i = 0; i < kBytesAWord; ++i)
        if (exists(i)) bytes |= uint32_t{load<uint8_t>(start + place.offset + taps[i].offset)} << 8 * i;
    }
    slice[word * kPitch + side] = bytes;
  }
}

PK_DEVICE void finish(const Int8Arguments& product, const Assignment& work, int64_t row, int64_t column,
                      int32_t sum) {
  const ProductOutput& out = product.out;
  const Digits<int64_t> m = digits(row, product.sides[0]), n = digits(column, product.sides[1]);
  char* const target = out.data + work.batch * out.batch + m * out.sides[0] + n * out.sides[1];
  const int64_t channel = work.batch * out.bias_batch + (out.bias_along ? n : m) * out.bias_side;
  if (!product.scale) {
    sum = times(static_cast<int32_t>(out.alpha), sum);
    if (out.beta != 0)
      sum = plus(sum, times(static_cast<int32_t>(out.beta), load<int32_t>(target + out.residual_shift)));
    if (out.bias) sum = plus(sum, load<int32_t>(out.bias + channel));
    return store(target, out.activation == Activation::Relu ? relu(sum) : sum);
  }
  float result =
      static_cast<float>(sum) * load<float>(product.scale + channel) * static_cast<float>(out.alpha);
  if (out.beta != 0)
    result = fma(static_cast<float>(out.beta), load<float>(target + out.residual_shift), result);
  if (out.bias) result += load<float>(out.bias + channel);
  if (out.activation != Activation::None)
    result = out.activation == Activation::Relu ? relu(result) : gelu(result);
  product.out_dtype == DType::Int8 ? store(target, convert<int8_t>(quantized(result * product.out_scale)))
                                   : store(target, result);
}

PK_KERNEL(dp4a_int8, kProductThreads, Int8Arguments) {
  __shared__ Place places[2][kSide];
  __shared__ int32_t slices[2][kWords * kPitch], tile[kSide * kPitch];
  const Int8Arguments& product = arguments;
  if (is_halted(product.halt)) return;
  const Assignment work = assign_tile(product, kSide, kSide);
  const int side = threadIdx.x / kSide, index = threadIdx.x % kSide;
  // Past the edge the last row or column is read again, and its sums are not stored.
  const Digits<int64_t> at =
      digits(min(work.first(side) + index, product.sides[side].size - 1), product.sides[side]);
  places[side][index] = side ? Place{at * product.b.side, 0, 0} : place_along_m(product, at);
  __syncthreads();

  const int row = threadIdx.x / kColumnLanes, column = threadIdx.x % kColumnLanes;
  int32_t sums[kSide / kRowLanes][kSide / kColumnLanes] = {};
  const auto for_each_sum = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kSide / kRowLanes; ++i) {
#pragma unroll
      for (int j = 0; j < kSide / kColumnLanes; ++j)
        visit(sums[i][j], row + i * kRowLanes, column + j * kColumnLanes);
    }
  };
#pragma unroll 1
  for (int64_t k = 0; k < product.k.size; k += kWords * kBytesAWord) {
    fetch_slice<0>(product, work, k, places[0], slices[0]);
    fetch_slice<1>(product, work, k, places[1], slices[1]);
    __syncthreads();
    const int words =
        static_cast<int>(min(int64_t{kWords}, (product.k.size - k + kBytesAWord - 1) / kBytesAWord));
#pragma unroll 2
    for (int word = 0; word < words; ++word)
      for_each_sum([&](int32_t& sum, int m, int n) {
        sum = __dp4a(slices[0][word * kPitch + m], slices[1][word * kPitch + n], sum);
      });
    __syncthreads();
  }

  for_each_sum([&](int32_t sum, int m, int n) { tile[m * kPitch + n] = sum; });
  __syncthreads();
#pragma unroll 1
  for (int line = side; line < kSide; line += kProductThreads / kSide) {
    const int m = product.out.along ? line : index, n = product.out.along ? index : line;
    if (work.first_m + m < product.sides[0].size && work.first_n + n < product.sides[1].size)
      finish(product, work, work.first_m + m, work.first_n + n, tile[m * kPitch + n]);
  }
}

}  // namespace pk::cuda
