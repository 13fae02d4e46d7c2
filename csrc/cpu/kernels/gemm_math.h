// The multiply-adds that the micro-kernel can be built on. Each works on 32-bit or 64-bit *words*. A word is
// one float, or else holds neighbours along k of a narrower type, whose products go into one sum. Such words,
// and integer sums, are carried in floats as bits.
//
// Each has a plain form, so that the code around it is tested on any processor. The instructions are written
// in assembly, so that one build serves processors with and without them.
#pragma once

#include "cpu/kernels/stored.h"

namespace pk::cpu::PK_ISA {

// AType and BType are what a and b are read as.
template <class T, class AType = T, class BType = T>
struct FloatMath {
  using Word = T;
  using A = AType;
  using B = BType;
  static constexpr bool kIsInteger = false, kIsOffset = false;

  static PK_INLINE Vec<T> spread(const T* word) { return splat(*word); }

  static PK_INLINE void add_product(Vec<T> a, Vec<T> b, Vec<T>& sum) {
#if defined(PK_AVX2)  // With all 16 registers in use, GCC's own choice of instruction spills the sums.
    if constexpr (sizeof(T) == 4) {
      asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    } else {
      asm volatile("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    }
#else
    sum = multiply_add(a, b, sum);
#endif
  }
};

struct PackedMath {
  using Word = float;
  using A = float;
  using B = float;
  static constexpr bool kIsInteger = true, kIsOffset = false;

  static PK_INLINE Vec<float> spread(const float* word) { return splat_bits(*word); }

  // Field `index` of `Count` in each word, as a signed number.
  template <int Count>
  static PK_INLINE Ints field(Vec<float> words, int index) {
    return (Ints)((Bits)words << (32 - 32 / Count * (index + 1))) >> (32 - 32 / Count);
  }
};

template <class T>
PK_INLINE Vec<T> add_sums(Vec<T> a, Vec<T> b, bool are_integers) {
  return are_integers ? (Vec<T>)((Bits)a + (Bits)b) : a + b;
}

struct BFloat16PairMath : PackedMath {
  static constexpr bool kIsInteger = false;

  static PK_INLINE void add_product(Vec<float> a, Vec<float> b, Vec<float>& sum) {
#if defined(PK_AVX512)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(PK_NEON)  // Unlike bfdot, these round as float32 does.
    asm(".arch armv8.2-a+dotprod+bf16\n bfmlalb %0.4s, %1.8h, %2.8h\n bfmlalt %0.4s, %1.8h, %2.8h"
        : "+&w"(sum)
        : "w"(a), "w"(b));
#else
    using V = Vec<float>;
    sum = multiply_add((V)((Bits)a << 16), (V)((Bits)b << 16), sum);
    sum = multiply_add((V)((Bits)a & 0xffff0000), (V)((Bits)b & 0xffff0000), sum);
#endif
  }
};

// int8 widened to int32, for a depthwise layer, whose neighbours in memory are not neighbours along k.
struct Int32Math : PackedMath {
  using A = int8_t;
};

// int8 widened to int16, two to a word.
struct Int16PairMath : PackedMath {
  static PK_INLINE void add_product(Vec<float> a, Vec<float> b, Vec<float>& sum) {
#if defined(PK_AVX512) || defined(PK_AVX2)
    Vec<float> products;
    asm volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif defined(PK_NEON)
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    sum = (Vec<float>)((Bits)sum + (Bits)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b)));
#else
    sum = (Vec<float>)((Bits)sum + (Bits)(field<2>(a, 0) * field<2>(b, 0) + field<2>(a, 1) * field<2>(b, 1)));
#endif
  }
};

// Four int8 to a word. VNNI wants one side unsigned, so 128 is added to a, and each sum starts from minus 128
// times its column of b.
struct Int8QuadMath : PackedMath {
#if defined(PK_NEON)
  static constexpr bool kIsOffset = false;
#else
  static constexpr bool kIsOffset = true;
#endif

  static PK_INLINE void add_product(Vec<float> a, Vec<float> b, Vec<float>& sum) {
#if defined(PK_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(PK_NEON)
    asm(".arch armv8.2-a+dotprod+bf16\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#else
    PK_UNROLL
    for (int i = 0; i < 4; ++i)
      sum = (Vec<float>)((Bits)sum + (Bits)((field<4>(a, i) & 0xff) * field<4>(b, i)));
#endif
  }
};

}  // namespace pk::cpu::PK_ISA
