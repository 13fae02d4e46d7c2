// The sums of one sparse row in some vectors that lie side by side, kept in registers. A strip whose width is
// no power of two is two halves that overlap, so any width takes one pass and no masks.
#pragma once

#include "cpu/kernels/sparse_rows.h"

namespace pk::cpu::PK_ISA {

template <class T, int Count>
struct LanesOf {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
  typedef T InMemory __attribute__((vector_size(Count * sizeof(T)), aligned(alignof(T))));
};
template <class T>
struct LanesOf<T, 1> {
  using Type = T;
  using InMemory = T;
};

// `Count` registers of `Each` lanes. Several hold any width from half of kMost to all of it.
template <class T, int Each, int Count>
struct ColumnStrip {
  using Sums = typename LanesOf<T, Each>::Type[Count];
  using InMemory = typename LanesOf<T, Each>::InMemory;
  static constexpr int kMost = Each * Count, kRegisters = Count, kBytes = kMost * sizeof(T);

  int64_t width;

  PK_INLINE static void clear(Sums& sums) {
    PK_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] = typename LanesOf<T, Each>::Type{};
  }

  PK_INLINE int64_t place(int i) const { return 2 * i < Count ? i * Each : width - (Count - i) * Each; }

  PK_INLINE void prefetch(const T* line) const {
    PK_UNROLL
    for (int i = 0; i < kMost; i += kPrefetchBytes / sizeof(T))
      __builtin_prefetch(line + (2 * i < kMost ? i : width - kMost + i));
    // Arrays are seldom aligned to a cache line, but they are to 16 bytes.
    if (kBytes > 16 || Count > 1) __builtin_prefetch(line + width - 1);
  }

  // Where each half starts. Kept apart, the two spare an addition for each entry.
  using Halves = std::array<const T*, 2>;
  PK_INLINE Halves halves_of(const T* x) const {
    const T* second = x + place(Count / 2);
    if (Count > 1) asm("" : "+r"(second));
    return {x, second};
  }

  PK_INLINE void add(Sums& sums, T value, const Halves& halves, int64_t offset) const {
    PK_UNROLL
    for (int i = 0; i < Count; ++i) {
      const T* const terms =
          2 * i < Count ? halves[0] + offset + i * Each : halves[1] + offset + (i - Count / 2) * Each;
      if constexpr (Each == 1) {
        sums[i] = plus(sums[i], times(value, *terms));
      } else if constexpr (Each == kLanes<T>) {
        sums[i] = multiply_add(splat(value), load(terms), sums[i]);
      } else {
        sums[i] += value * *reinterpret_cast<const InMemory*>(terms);
      }
    }
  }

  PK_INLINE void store(const Sums& sums, T* to) const {
    PK_UNROLL
    for (int i = 0; i < Count; ++i) *reinterpret_cast<InMemory*>(to + place(i)) = sums[i];
  }

  // Gives the epilogue the sums that `store` put at `from`, for out[0], out[step], ... One copy of this
  // serves all the kernels, which keeps them quick to compile.
  __attribute__((noinline)) static void finish(const RowEpilogue<T>& epilogue, const T* from, int64_t width,
                                               T* out, int64_t step, bool is_empty) {
    if constexpr (Each > 1) {
      if (step == 1 && !is_empty) {
        const ColumnStrip strip{width};
        Sums results;
        PK_UNROLL
        for (int i = 0; i < Count; ++i) {
          results[i] = epilogue.alpha * *reinterpret_cast<const InMemory*>(from + strip.place(i));
          if (epilogue.beta != T{})
            results[i] += epilogue.beta * *reinterpret_cast<const InMemory*>(out + strip.place(i));
        }
        return strip.store(results, out);
      }
    }
    for (int64_t i = 0; i < width; ++i) epilogue.finish(out[i * step], from[i], is_empty);
  }
};

template <class T>
constexpr int kWidestStrip = std::is_floating_point_v<T> ? 8 * kLanes<T> : 2;

// Calls function(strip) with the narrowest kind of strip that holds `width`, which is at most `Most`. For
// real floats it is at least 2.
template <class T, int Most = kWidestStrip<T>, class Function>
PK_INLINE void with_strip(int64_t width, const Function& function) {
  if constexpr (!std::is_floating_point_v<T>) {
    function(ColumnStrip<T, 1, 2>{width});
  } else {
    if constexpr (Most * sizeof(T) > 16) {
      if (width <= Most / 2) return with_strip<T, Most / 2>(width, function);
    }
    if constexpr (Most <= kLanes<T>) {
      if (width == Most) return function(ColumnStrip<T, Most, 1>{width});
    }
    constexpr int kEach = std::min(Most / 2, kLanes<T>);
    if constexpr (kEach > 1) function(ColumnStrip<T, kEach, Most / kEach>{width});
  }
}

}  // namespace pk::cpu::PK_ISA
