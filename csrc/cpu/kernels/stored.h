// Vectors of the types that are stored in fewer than 32 bits. Each element takes one 32-bit lane.
#pragma once

#include "core/narrow.h"
#include "cpu/kernels/vector.h"

namespace pk::cpu::PK_ISA {

using Bits = Vec<uint32_t>;
using Ints = Vec<int32_t>;

template <class Stored>
constexpr bool kIsShort = sizeof(Stored) < 4;
// A loaded int8 is the bits of an int32, which a float only carries. A stored one comes from a float's value.
template <class Stored>
using Lane = std::conditional_t<kIsShort<Stored>, float, Stored>;

constexpr bool kHasShortMaskedLoads = kVectorBytes == 64;

template <class Element, int Count>
struct ShortVectorOf {
  typedef Element Type __attribute__((vector_size(Count * sizeof(Element))));
};
template <class Stored>
using Shorts =
    typename ShortVectorOf<std::conditional_t<sizeof(Stored) == 2, uint16_t, int8_t>, kLanes<float>>::Type;

#if defined(PK_AVX2)  // GCC would convert each half by itself.
PK_INLINE Bits extended(Shorts<Float16> raw) { return (Bits)_mm256_cvtepu16_epi32((__m128i)raw); }
PK_INLINE Bits extended(Shorts<int8_t> raw) {
  return (Bits)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(raw)));
}
PK_INLINE __m128i upper_half(Bits bits) { return _mm256_extracti128_si256((__m256i)bits, 1); }
PK_INLINE Shorts<Float16> low_halves(Bits bits) {
  return (Shorts<Float16>)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits), upper_half(bits));
}
PK_INLINE Shorts<int8_t> low_bytes(Bits bits) {
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)bits), upper_half(bits));
  return bits_as<Shorts<int8_t>>(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
}
#elif defined(PK_AVX512)  // The masked forms spare GCC 12 a false warning.
PK_INLINE Bits extended(Shorts<Float16> raw) {
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)raw);
}
PK_INLINE Bits extended(Shorts<int8_t> raw) { return (Bits)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)raw); }
PK_INLINE Shorts<Float16> low_halves(Bits bits) {
  return (Shorts<Float16>)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)bits);
}
PK_INLINE Shorts<int8_t> low_bytes(Bits bits) {
  return (Shorts<int8_t>)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)bits);
}
#else
PK_INLINE Bits extended(Shorts<Float16> raw) { return __builtin_convertvector(raw, Bits); }
PK_INLINE Bits extended(Shorts<int8_t> raw) { return (Bits) __builtin_convertvector(raw, Ints); }
PK_INLINE Shorts<Float16> low_halves(Bits bits) { return __builtin_convertvector(bits, Shorts<Float16>); }
PK_INLINE Shorts<int8_t> low_bytes(Bits bits) { return __builtin_convertvector((Ints)bits, Shorts<int8_t>); }
#endif

template <class Stored>
PK_INLINE Vec<float> widened(Shorts<Stored> raw) {
  if constexpr (std::is_same_v<Stored, Float16>) {
#if defined(PK_AVX512)
    return _mm512_maskz_cvtph_ps(0xffff, (__m256i)raw);
#elif defined(PK_AVX2)
    return _mm256_cvtph_ps((__m128i)raw);
#elif defined(PK_NEON)
    return vcvt_f32_f16((float16x4_t)raw);
#else
    Vec<float> wide{};
    for (int lane = 0; lane < kLanes<float>; ++lane) wide[lane] = Float16{raw[lane]}.widened();
    return wide;
#endif
  } else {
    return (Vec<float>)(extended(raw) << (std::is_same_v<Stored, BFloat16> ? 16 : 0));
  }
}

// As `convert` does it for one value.
template <class Stored>
PK_INLINE Shorts<Stored> narrowed(Vec<float> wide) {
  if constexpr (std::is_same_v<Stored, Float16>) {
#if defined(PK_AVX512)
    return (Shorts<Stored>)_mm512_maskz_cvtps_ph(0xffff, wide, _MM_FROUND_TO_NEAREST_INT);
#elif defined(PK_AVX2)
    return (Shorts<Stored>)_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
#elif defined(PK_NEON)
    return (Shorts<Stored>)vcvt_f16_f32(wide);
#else
    Shorts<Stored> raw{};
    for (int lane = 0; lane < kLanes<float>; ++lane) raw[lane] = Float16::nearest(wide[lane]).bits;
    return raw;
#endif
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    const Bits bits = (Bits)wide, upper = bits >> 16;
    return low_halves(wide != wide ? upper | 0x40 : (bits + 0x7fff + (upper & 1)) >> 16);
  } else {
    return low_bytes((Bits) __builtin_convertvector(clamped(wide, -128.0f, 127.0f), Ints));
  }
}

template <class Stored>
PK_INLINE Vec<Lane<Stored>> load_stored(const Stored* from) {
  if constexpr (kIsShort<Stored>) {
    Shorts<Stored> raw;
    std::memcpy(&raw, from, sizeof raw);
    return widened<Stored>(raw);
  } else {
    return load(from);
  }
}

template <class Stored>
PK_INLINE Vec<Lane<Stored>> load_stored_lanes(const Stored* from, LaneMask lanes,
                                              Vec<Lane<Stored>> rest = Vec<Lane<Stored>>{}) {
  if constexpr (!kIsShort<Stored>) {
    return load_lanes(from, lanes, rest);
  } else {
#if defined(PK_AVX512)
    if constexpr (sizeof(Stored) == 2) {
      return _mm512_mask_mov_ps(rest, lanes,
                                widened<Stored>((Shorts<Stored>)_mm256_maskz_loadu_epi16(lanes, from)));
    } else {
      return _mm512_mask_mov_ps(rest, lanes,
                                widened<Stored>((Shorts<Stored>)_mm_maskz_loadu_epi8(lanes, from)));
    }
#else
    if (lanes == kAllLanes<float>) return load_stored(from);
    if (lanes == 0) return rest;
    // No masked load is this fine. The other lanes read a wanted element again.
    const int spare = __builtin_ctz(lanes);
    Shorts<Stored> raw{};
    Bits lane_bits{};
    PK_UNROLL
    for (int lane = 0; lane < kLanes<float>; ++lane) {
      raw[lane] = bits_as<std::decay_t<decltype(raw[0])>>(from[lanes >> lane & 1 ? lane : spare]);
      lane_bits[lane] = 1u << lane;
    }
    return (lane_bits & lanes) != 0 ? widened<Stored>(raw) : rest;
#endif
  }
}

template <class Stored>
PK_INLINE void store_stored(Stored* to, Vec<Lane<Stored>> vector) {
  if constexpr (kIsShort<Stored>) {
    const Shorts<Stored> raw = narrowed<Stored>(vector);
    std::memcpy(static_cast<void*>(to), &raw, sizeof raw);
  } else {
    store(to, vector);
  }
}

template <class Stored>
PK_INLINE void store_stored_lanes(Stored* to, LaneMask lanes, Vec<Lane<Stored>> vector) {
  if constexpr (kIsShort<Stored>) {
    if (lanes == kAllLanes<float>) return store_stored(to, vector);
    Stored all[kLanes<float>];
    store_stored(all, vector);
    for (; lanes; lanes &= lanes - 1) to[__builtin_ctz(lanes)] = all[__builtin_ctz(lanes)];
  } else {
    store_lanes(to, lanes, vector);
  }
}

}  // namespace pk::cpu::PK_ISA
