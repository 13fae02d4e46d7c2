// All that depends on the operands' type, as a table. The loops around it know only the type of a word.
#pragma once

#include "cpu/kernels/gemm_dots.h"
#include "cpu/kernels/gemm_pack.h"

namespace pk::cpu::PK_ISA {

template <class T>
struct Format {
  using KernelChoice = MicroKernel<T> (*)(int rows, int vectors, const Tile<T>& tile);

  Registers registers;
  bool sums_are_integers;
  void (*pack_a)(Fetch, const PackJob<T>&);
  void (*pack_b)(Fetch, const PackJob<T>&);
  // For rows of a that follow one another, whose depth is a multiple of kRowsInAPass.
  void (*pack_whole_tiles)(const PackJob<T>&, int64_t tiles);
  // Turns a tile's runs into rows of words, `step` apart.
  void (*gather_rows)(const Tile<T>& tile, int rows, int64_t depth, T* to, int64_t step);
  void (*dot)(const void* a, const void* const (&b)[4], int64_t depth, T* results);
  KernelChoice over_packed_b;
  // Only for one element to a word.
  KernelChoice over_b_in_place = nullptr, lanewise = nullptr;
  MicroKernel<T> (*wide_kernel)(int rows) = nullptr;
  // Only where sums do not start from zero.
  void (*find_starts)(const PackJob<T>& packed_b, T* starts) = nullptr;
};

template <class Math, class WordsOfA, class WordsOfB = WordsOfA, class T = typename Math::Word>
constexpr Format<T> make_format(typename Format<T>::KernelChoice over_packed_b = outer_kernel_for<Math>) {
  using Stored = typename WordsOfA::Stored;
  return {{sizeof(T), sizeof(Stored), WordsOfA::kGroup, kLanes<T>, kTileVectors},
          Math::kIsInteger,
          pack<WordsOfA>,
          pack<WordsOfB>,
          pack_whole_panels<WordsOfA, kPackedRows<T>, kRowsAPanel<T>>,
          gather_rows<WordsOfA>,
          dot_kernel<Stored>,
          over_packed_b};
}

const Format<float>& float32_format();
const Format<double>& float64_format();
const Format<float>& widening_format(DType dtype);
// Null unless the processor multiplies such pairs.
const Format<float>* bfloat16_pair_format();
const Format<float>& int8_format(bool is_lanewise);

}  // namespace pk::cpu::PK_ISA
