// Copies that do no arithmetic, in words of the largest size that the layouts allow. They take misaligned
// arrays, gather rows, and follow `loop.index`. A copy that changes the innermost axis goes through a tile in
// shared memory, so that both its reads and its writes are coalesced.
#include "cuda/arguments/elementwise.h"
#include "cuda/primitives/indexing.cuh"
#include "cuda/primitives/memory.cuh"

namespace pk::cuda {

template <class W>
PK_DEVICE W read_word(const CopyArguments& copy, int64_t word, int64_t shift) {
  const char* const source = address_of(word, copy.shape, copy.from) + shift;
  if (!copy.indices.data) return load<W>(source);
  const int64_t index = load_integer(address_of(word, copy.shape, copy.indices), copy.indices_are_wide);
  return copy.has_padding && index == copy.padding_index
             ? W{}
             : load<W>(source + (index < 0 ? index + copy.wrap : index) * copy.row_stride);
}

template <class W>
PK_DEVICE void copy_words(const CopyArguments& copy) {
  if (is_halted(copy.halt)) return;
  const int64_t first = int64_t{blockIdx.x} * kCopyThreads * kWordsPerThread + threadIdx.x;
  int64_t from_shift = 0, to_shift = 0;
  for (int i = 0; i < copy.shift_count; ++i) {
    const LoopShift& shift = copy.shifts[i];
    from_shift += *shift.count * shift.from, to_shift += *shift.count * shift.to;
  }
  W words[kWordsPerThread];
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    if (first + i * kCopyThreads < copy.words)
      words[i] = read_word<W>(copy, first + i * kCopyThreads, from_shift);
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    if (first + i * kCopyThreads < copy.words)
      store(address_of(first + i * kCopyThreads, copy.shape, copy.to) + to_shift, words[i]);
}

template <class W>
PK_DEVICE void transpose(const TransposeArguments& copy) {
  constexpr int kSide = kTransposeSide, kLinesAtOnce = kCopyThreads / kSide;
  __shared__ W tile[kSide][kSide + (sizeof(W) == 2 ? 2 : 1)];  // Each line starts in another bank.
  if (is_halted(copy.halt)) return;
  uint32_t matrix = blockIdx.x;
  const int64_t first_column = int64_t{take_digit(matrix, copy.column_tiles)} * kSide;
  const int64_t first_row = int64_t{take_digit(matrix, copy.row_tiles)} * kSide;
  const char* const from = address_of(matrix, copy.batch, copy.from);
  char* const to = address_of(matrix, copy.batch, copy.to);
  const int lane = threadIdx.x % kSide;
#pragma unroll
  for (int i = 0; i < kSide; i += kLinesAtOnce) {
    const int line = i + threadIdx.x / kSide;
    const int64_t row = first_row + line, column = first_column + lane;
    if (row < copy.rows && column < copy.columns)
      tile[line][lane] = load<W>(from + row * copy.row_stride + column * sizeof(W));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSide; i += kLinesAtOnce) {
    const int line = i + threadIdx.x / kSide;
    const int64_t row = first_row + lane, column = first_column + line;
    if (row < copy.rows && column < copy.columns)
      store(to + column * copy.column_stride + row * sizeof(W), tile[lane][line]);
  }
}

PK_KERNEL(copy_1, kCopyThreads, CopyArguments) { copy_words<Word<1>>(arguments); }
PK_KERNEL(copy_2, kCopyThreads, CopyArguments) { copy_words<Word<2>>(arguments); }
PK_KERNEL(copy_4, kCopyThreads, CopyArguments) { copy_words<Word<4>>(arguments); }
PK_KERNEL(copy_8, kCopyThreads, CopyArguments) { copy_words<Word<8>>(arguments); }
PK_KERNEL(copy_16, kCopyThreads, CopyArguments) { copy_words<Word<16>>(arguments); }
PK_KERNEL(transpose_2, kCopyThreads, TransposeArguments) { transpose<Word<2>>(arguments); }
PK_KERNEL(transpose_4, kCopyThreads, TransposeArguments) { transpose<Word<4>>(arguments); }
PK_KERNEL(transpose_8, kCopyThreads, TransposeArguments) { transpose<Word<8>>(arguments); }

}  // namespace pk::cuda
