// The small vector type that every kernel is written over. This folder is compiled once for each
// instruction set, into the namespace PK_ISA; only this file knows which one it is.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(PK_AVX512) || defined(PK_AVX2)
#include <immintrin.h>
#elif defined(PK_NEON)
#include <arm_neon.h>
#endif

#define PK_INLINE inline __attribute__((always_inline))
#define PK_UNROLL _Pragma("GCC unroll 16")

namespace pk::cpu::PK_ISA {

// A tile is as wide as leaves room for six rows of sums, in 32 registers or in 16.
#if defined(PK_AVX512)
constexpr int kVectorBytes = 64, kTileVectors = 4;
#elif defined(PK_AVX2)
constexpr int kVectorBytes = 32, kTileVectors = 2;
#elif defined(PK_NEON)
constexpr int kVectorBytes = 16, kTileVectors = 4;
#else
constexpr int kVectorBytes = 16, kTileVectors = 2;
#endif

#if defined(PK_GENERIC)
constexpr bool kIsGeneric = true;
#else
constexpr bool kIsGeneric = false;
#endif

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::Type;
template <class T>
using IntVec = Vec<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

using LaneMask = uint32_t;  // Bit i is lane i.
constexpr LaneMask first_lanes(int count) { return (LaneMask{1} << count) - 1; }
template <class T>
constexpr LaneMask kAllLanes = first_lanes(kLanes<T>);

template <class T>
PK_INLINE Vec<T> load(const T* from) {
  Vec<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
PK_INLINE void store(T* to, Vec<T> vector) {
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(alignof(T))));
  *reinterpret_cast<Unaligned*>(to) = vector;  // Unlike memcpy, this cannot alias a pointer or a count.
}

template <class T>
PK_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Subtracting, unlike adding, keeps the sign of a zero.
}

// For a value that only carries bits, which arithmetic might change.
template <class T>
PK_INLINE Vec<T> splat_bits(const T& value) {
  std::conditional_t<sizeof(T) == 4, int32_t, int64_t> bits;
  std::memcpy(&bits, &value, sizeof bits);
  return (Vec<T>)(IntVec<T>{} + bits);
}

// NaN gives 0.
template <class T>
PK_INLINE Vec<T> clamped(Vec<T> x, T least, T most) {
  x = x == x ? x : Vec<T>{};
  x = x < least ? splat(least) : x;
  return x > most ? splat(most) : x;
}

// a * b + c, in one rounding where the instruction set can.
// load_lanes and store_lanes touch no memory in the other lanes; load_lanes takes those from `rest`.
#if defined(PK_AVX512)

PK_INLINE Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm512_fmadd_ps(a, b, c);
}
PK_INLINE Vec<double> multiply_add(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}
PK_INLINE Vec<float> load_lanes(const float* from, LaneMask lanes, Vec<float> rest = Vec<float>{}) {
  return _mm512_mask_loadu_ps(rest, static_cast<__mmask16>(lanes), from);
}
PK_INLINE Vec<double> load_lanes(const double* from, LaneMask lanes, Vec<double> rest = Vec<double>{}) {
  return _mm512_mask_loadu_pd(rest, static_cast<__mmask8>(lanes), from);
}
PK_INLINE void store_lanes(float* to, LaneMask lanes, Vec<float> vector) {
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>(lanes), vector);
}
PK_INLINE void store_lanes(double* to, LaneMask lanes, Vec<double> vector) {
  _mm512_mask_storeu_pd(to, static_cast<__mmask8>(lanes), vector);
}

#else

#if defined(PK_AVX2)
PK_INLINE Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}
PK_INLINE Vec<double> multiply_add(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}
PK_INLINE Vec<float> load_lanes(const float* from, LaneMask lanes, Vec<float> rest = Vec<float>{}) {
  const auto wanted = (IntVec<float>{1, 2, 4, 8, 16, 32, 64, 128} & static_cast<int32_t>(lanes)) != 0;
  return wanted ? Vec<float>(_mm256_maskload_ps(from, (__m256i)wanted)) : rest;
}
PK_INLINE Vec<double> load_lanes(const double* from, LaneMask lanes, Vec<double> rest = Vec<double>{}) {
  const auto wanted = (IntVec<double>{1, 2, 4, 8} & static_cast<int64_t>(lanes)) != 0;
  return wanted ? Vec<double>(_mm256_maskload_pd(from, (__m256i)wanted)) : rest;
}
#else
#if defined(PK_NEON)
PK_INLINE Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) { return vfmaq_f32(c, a, b); }
PK_INLINE Vec<double> multiply_add(Vec<double> a, Vec<double> b, Vec<double> c) { return vfmaq_f64(c, a, b); }
#else
template <class V>
PK_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}
#endif
template <class T>
PK_INLINE Vec<T> load_lanes(const T* from, LaneMask lanes, Vec<T> rest = Vec<T>{}) {
  if (lanes == kAllLanes<T>) return load(from);
  for (int lane = 0; lane < kLanes<T>; ++lane)
    if (lanes >> lane & 1) rest[lane] = from[lane];
  return rest;
}
#endif

// AVX2 has a masked store, but on AMD it is slower than this.
template <class T>
PK_INLINE void store_lanes(T* to, LaneMask lanes, Vec<T> vector) {
  if (lanes == kAllLanes<T>) return store(to, vector);
  for (; lanes; lanes &= lanes - 1) to[__builtin_ctz(lanes)] = vector[__builtin_ctz(lanes)];
}

#endif

// The lanes of a and then b, picked by index.
template <class T, int... Index>
PK_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, IntVec<T>{Index...});
#endif
}

template <class T, int Distance, int... Lane>
PK_INLINE void swap_blocks(Vec<T>& upper, Vec<T>& lower, std::integer_sequence<int, Lane...>) {
  const Vec<T> a = upper, b = lower;
  upper = shuffle<T, (Lane & Distance ? kLanes<T> + Lane - Distance : Lane)...>(a, b);
  lower = shuffle<T, (Lane & Distance ? kLanes<T> + Lane : Lane + Distance)...>(a, b);
}

// Transposes a square of vectors, by swapping its off-diagonal blocks at each scale.
template <class T, int Distance = kLanes<T> / 2>
PK_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  PK_UNROLL
  for (int row = 0; row < kLanes<T>; ++row)
    if (!(row & Distance))
      swap_blocks<T, Distance>(rows[row], rows[row | Distance], std::make_integer_sequence<int, kLanes<T>>{});
  if constexpr (Distance > 1) transpose<T, Distance / 2>(rows);
}

template <class T, int Distance, int... Lane>
PK_INLINE Vec<T> add_partner_lanes(Vec<T> vector, std::integer_sequence<int, Lane...>) {
  return vector + shuffle<T, (Lane ^ Distance)...>(vector, vector);
}

template <class T, int Distance = kLanes<T> / 2>
PK_INLINE T sum_lanes(Vec<T> vector) {
  if constexpr (Distance == 0) {
    return vector[0];
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
    return sum_lanes<T, Distance / 2>(add_partner_lanes<T, Distance>(vector, lanes));
  }
}

}  // namespace pk::cpu::PK_ISA
