// int8, with int32 sums that wrap round. It goes four to a word where the processor multiplies those, and
// elsewhere is widened to int16 as it is packed.
#include "cpu/kernels/gemm_format.h"
#include "cpu/machine.h"

namespace pk::cpu::PK_ISA {
namespace {

struct Pairs {
  using Stored = int8_t;
  static constexpr int kGroup = 2;

  static PK_INLINE Floats join(const Floats* rows) {
    return (Floats)(((Bits)rows[0] & 0xffff) | (Bits)rows[1] << 16);
  }
  static PK_INLINE Floats load_words(const Stored* from) {
    typename ShortVectorOf<int8_t, kVectorBytes / 2>::Type raw;
    std::memcpy(&raw, from, sizeof raw);
#if defined(PK_AVX2)
    return (Floats)_mm256_cvtepi8_epi16((__m128i)raw);
#else
    return (Floats) __builtin_convertvector(raw, Vec<int16_t>);
#endif
  }
};

constexpr Format<float> kPairFormat = make_format<Int16PairMath, Pairs>();

constexpr Format<float> kLanewiseFormat = [] {
  Format<float> format = make_format<Int32Math, Singles<int8_t>>(nullptr);
  format.lanewise = lanewise_kernel_for<Int32Math>;
  return format;
}();

#if !defined(PK_AVX2)

constexpr uint32_t kOffset = Int8QuadMath::kIsOffset ? 0x80808080 : 0;

template <uint32_t Flipped>
struct Quads {
  using Stored = int8_t;
  static constexpr int kGroup = 4;

  static PK_INLINE Floats join(const Floats* rows) {
    const auto byte = [&](int i) { return ((Bits)rows[i] & 0xff) << 8 * i; };
    return (Floats)((byte(0) | byte(1) | byte(2) | byte(3)) ^ Flipped);
  }
  static PK_INLINE Floats load_words(const Stored* from) { return (Floats)((Bits)load_bits(from) ^ Flipped); }
};

void find_starts(const PackJob<float>& b, float* starts) {
  const Floats offset = (Floats)(Bits{} + kOffset);
  for (int64_t column = 0; column < b.width; column += kLanes<float>) {
    const float* line = b.column(column);
    Floats sum{}, other{};
    for (int64_t word = 0; word < b.words; ++word, line += b.panel_width, std::swap(sum, other))
      Int8QuadMath::add_product(offset, load(line), sum);
    store(starts + column, (Floats)(-((Bits)sum + (Bits)other)));
  }
}

constexpr Format<float> kQuadFormat = [] {
  Format<float> format = make_format<Int8QuadMath, Quads<kOffset>, Quads<0>>();
  format.find_starts = Int8QuadMath::kIsOffset ? find_starts : nullptr;
  return format;
}();

#endif

}  // namespace

const Format<float>& int8_format(bool is_lanewise) {
  if (is_lanewise) return kLanewiseFormat;
#if !defined(PK_AVX2)
  if (kIsGeneric || multiplies_int8_quads()) return kQuadFormat;
#endif
  return kPairFormat;
}

}  // namespace pk::cpu::PK_ISA
