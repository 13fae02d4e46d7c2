// float16 and bfloat16. They are widened as they are packed or read, and go through float32's micro-kernels,
// unless the processor multiplies pairs of bfloat16.
#include "cpu/kernels/gemm_format.h"
#include "cpu/machine.h"

namespace pk::cpu::PK_ISA {
namespace {

template <class Stored>
MicroKernel<float> streaming_kernel_for(int rows, int vectors, const Tile<float>&) {
  return kernel_of_shape<FloatMath<float, float, Stored>, Walking::AnySteps, kMostWidenedStreamRows>(rows,
                                                                                                     vectors);
}

template <class Stored>
Format<float> widening() {
  Format<float> format = make_format<FloatMath<float>, Singles<Stored>>(float32_format().over_packed_b);
  format.over_b_in_place = streaming_kernel_for<Stored>;
  format.lanewise = lanewise_kernel_for<FloatMath<float, Stored>>;
  format.wide_kernel = wide_kernel_for<FloatMath<float, float, Stored>>;
  return format;
}

struct Pairs {
  using Stored = BFloat16;
  static constexpr int kGroup = 2;

  static PK_INLINE Floats join(const Floats* rows) { return (Floats)((Bits)rows[0] >> 16 | (Bits)rows[1]); }
  static PK_INLINE Floats load_words(const Stored* from) { return load_bits(from); }
};

}  // namespace

const Format<float>& widening_format(DType dtype) {
  static const Format<float> float16 = widening<Float16>(), bfloat16 = widening<BFloat16>();
  return dtype == DType::Float16 ? float16 : bfloat16;
}

const Format<float>* bfloat16_pair_format() {
#if defined(PK_AVX2)
  return nullptr;
#else
  static constexpr Format<float> format = make_format<BFloat16PairMath, Pairs>();
  return kIsGeneric || multiplies_bfloat16_pairs() ? &format : nullptr;
#endif
}

}  // namespace pk::cpu::PK_ISA
