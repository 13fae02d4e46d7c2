// Sines and cosines that need no local memory.
#pragma once

#include "cuda/primitives/numbers.cuh"

namespace pk::cuda {

// The bits of 2 / pi, after a word of zeros.
__device__ const uint64_t kTwoOverPi[] = {0,
                                          0xa2f9836e4e441529,
                                          0xfc2757d1f534ddc0,
                                          0xdb6295993c439041,
                                          0xfe5163abdebbc561,
                                          0xb7246e3a424dd2e0,
                                          0x06492eea09d1921c,
                                          0xfe1deb1cb129a73e,
                                          0xe88235f52ebb4484,
                                          0xe99c7026b45f7e41,
                                          0x3991d639835339f4,
                                          0x9c845f8bbdf9283b,
                                          0x1ff897ffde05980f,
                                          0xef2f118b5a0a6d1f,
                                          0x6d367ecf27cb09b7,
                                          0x4f463f669e5fea2d,
                                          0x7527bac7ebe5f17b,
                                          0x3d0739f78a5292ea,
                                          0x6bfb5fb11f8d5d08,
                                          0x56033046fc7b6bab};

// x / (pi / 2) for a large, positive x, as a whole number modulo 4 and the rest (Payne and Hanek's method).
PK_DEVICE double quarter_turns_in(double x, int& whole) {
  const uint64_t bits = __double_as_longlong(x), mantissa = (bits & (1ull << 52) - 1) | 1ull << 52;
  const int first = static_cast<int>(bits >> 52) - 1075 + 62;  // Earlier bits only add whole turns.
  const auto word = [&](int i) {
    return kTwoOverPi[first / 64 + i] << first % 64 |
           kTwoOverPi[first / 64 + i + 1] >> 1 >> (63 - first % 64);
  };
  const uint64_t carried = __umul64hi(mantissa, word(2)), low = mantissa * word(1) + carried;
  const uint64_t high = mantissa * word(0) + __umul64hi(mantissa, word(1)) + (low < carried);
  whole = static_cast<int>((high + (1ull << 61)) >> 62);
  return static_cast<int64_t>(high << 2 | low >> 62) * 0x1p-64 + (low << 2) * 0x1p-128;
}

// sin(x + quarter_turns * pi / 2). CUDA's own sin would give every map kernel a stack in local memory.
template <class T>
PK_DEVICE T sine(T x, int quarter_turns) {
  constexpr bool kIsDouble = sizeof(T) == 8;
  if (fabs(x) < T(0x1p-27)) return quarter_turns ? T{1} : x;
  T rest = x - x;  // NaN, unless x is finite.
  int whole = 0;
  if (fabs(x) < T(0x1p17)) {  // 2 / pi in three parts.
    const T turns = rint(x * T(M_2_PI));
    rest = fma(x, T(M_2_PI), -turns);
    rest = fma(x, T(kIsDouble ? -0x1.6b01ec5417056p-55 : 0x1.b9391p-26), rest);
    rest = fma(x, T(kIsDouble ? -0x1.6447e493ad4cep-109 : 0x1.529fc2p-52), rest);
    whole = static_cast<int>(turns);
  } else if (rest == 0) {
    rest = static_cast<T>(quarter_turns_in(fabs(x), whole));
    if (x < 0) rest = -rest, whole = -whole;
  }
  whole += quarter_turns;
  const T size = whole & 1 ? cospi(rest / 2) : sinpi(rest / 2);
  return whole & 2 ? -size : size;
}

}  // namespace pk::cuda
