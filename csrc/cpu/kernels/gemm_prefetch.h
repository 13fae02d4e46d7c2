// Brings the next tile's rows towards the cache while this one is multiplied. The inner loop asks for two
// lines every few steps: many lines that are asked for together wait for one another, and the multipliers
// with them.
#pragma once

#include <algorithm>

#include "cpu/kernels/vector.h"
#include "cpu/tiling.h"

namespace pk::cpu::PK_ISA {

constexpr int64_t kCacheLine = 64;
// About 24 cycles, which is as fast as memory gives one core a line.
constexpr int kStepsALine = 8 / kTileVectors;
// With fewer, the loop's own instructions show whenever another thread shares the core.
constexpr int kLinesAtOnce = 2;

constexpr int kMostBlockSpans = 2;  // Of a NextBlock, in one tile.

// Runs of bytes, which a cursor walks in order.
class Prefetcher {
 public:
  struct Span {
    const char *at, *end;
    int64_t step;
  };

  // A value, so that the inner loop can keep it in registers.
  struct Cursor {
    Span span;
    const Span* next;

    PK_INLINE void advance() {
      for (int line = 0; line < kLinesAtOnce; ++line) __builtin_prefetch(span.at + line * kCacheLine, 0, 2);
      if (__builtin_expect((span.at += span.step) >= span.end, 0)) span = *next++;
    }
  };

  Prefetcher() { clear(), start(1, 0); }
  Prefetcher(const Prefetcher&) = delete;

  int64_t lines() const { return lines_; }
  void clear() { count_ = lines_ = 0; }

  void add(const char* first, int64_t length) {
    constexpr int64_t step = kLinesAtOnce * kCacheLine;
    if (length <= 0) return;
    const char* const end = first + length;
    const char* const at = reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(first) & -kCacheLine);
    spans_[count_++] = {at, end, step};
    lines_ += (end - at + step - 1) / step * kLinesAtOnce;
  }

  // `rows` runs of `length` bytes, `step` apart.
  void add(const char* first, int64_t length, int64_t rows, int64_t step) {
    if (step <= length && step >= 0) return add(first, length + (rows - 1) * step);
    for (int64_t row = 0; row < rows; ++row) add(first + row * step, length);
  }

  // The inner loop will take `lines_inside` lines in each of `panels` panels. The rest go between them.
  void start(int64_t panels, int64_t lines_inside) {
    const char* const here = reinterpret_cast<const char*>(this);
    spans_[count_] = {here, here + 1, 0};  // The cursor stays on this one.
    cursor = {spans_[0], spans_ + 1};
    lines_between_ =
        lines_ <= panels * lines_inside
            ? 0
            : std::min<int64_t>(kMostAtOnce, lines_ / static_cast<float>(panels) + 1 - lines_inside);
  }

  PK_INLINE void advance_between_panels() {
    for (int64_t left = lines_between_; left > 0 && cursor.span.step != 0; left -= kLinesAtOnce)
      cursor.advance();
  }

  Cursor cursor;

 private:
  static constexpr int kMostSpans =
      2 * kMaxTileRows + 2 * kMostBlockSpans;  // Rows of a and of out, and two next blocks.
  static constexpr int64_t kMostAtOnce = 48;

  Span spans_[kMostSpans + 1];
  int64_t count_, lines_, lines_between_;
};

// What has not yet been asked for of the next block of an operand: `runs` runs of bytes, `step` apart.
class NextBlock {
 public:
  NextBlock() = default;
  NextBlock(const char* start, int64_t length, int64_t runs = 1, int64_t step = 0)
      : start_(start), length_(length), runs_(runs), step_(step) {}

  // Returns how many of `bytes` are left.
  int64_t hand_over(Prefetcher& ahead, int64_t bytes) {
    for (int span = 0; span < kMostBlockSpans && runs_ > 0 && bytes > 0; ++span) {
      const int64_t taken = std::min(bytes, length_ - done_);
      ahead.add(start_ + done_, taken);
      bytes -= taken;
      if ((done_ += taken) == length_) done_ = 0, start_ += step_, --runs_;
    }
    return bytes;
  }

 private:
  const char* start_ = nullptr;
  int64_t length_ = 0, runs_ = 0, step_ = 0, done_ = 0;
};

}  // namespace pk::cpu::PK_ISA
