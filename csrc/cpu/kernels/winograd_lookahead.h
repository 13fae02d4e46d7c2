// What the transforms will read and write next. They do too little arithmetic to hide a wait for memory, so
// it is fetched during the products before them, in even shares.
#pragma once

#include "cpu/kernels/gemm_prefetch.h"

namespace pk::cpu::PK_ISA {

class Lookahead {
 public:
  void clear() { count_ = next_ = bytes_ = 0; }

  // What there is no room for is left out.
  void add(const void* first, int64_t bytes) {
    const char* const start = static_cast<const char*>(first);
    if (count_ > 0 && spans_[count_ - 1].end == start) {
      spans_[count_ - 1].end += bytes;
    } else if (count_ < kMostSpans) {
      spans_[count_++] = {start, start + bytes};
    }
    bytes_ += bytes;
  }

  void cut_into(int64_t shares) { share_ = round_up(ceil_div(bytes_, shares), kCacheLine); }

  void give_share(Prefetcher& prefetcher) {
    prefetcher.clear();
    for (int64_t left = share_, given = 0; left > 0 && next_ < count_ && given < kSpansAShare; ++given) {
      Span& span = spans_[next_];
      const int64_t bytes = std::min<int64_t>(left, span.end - span.start);
      prefetcher.add(span.start, bytes);
      left -= bytes, next_ += (span.start += bytes) == span.end;
    }
  }

 private:
  static constexpr int64_t kMostSpans = 2048;
  static constexpr int64_t kSpansAShare =
      2 * kMaxTileRows;  // A Prefetcher has room for the rows of a and out.

  struct Span {
    const char *start, *end;
  };

  Span spans_[kMostSpans];
  int64_t count_ = 0, next_ = 0, bytes_ = 0, share_ = 0;
};

}  // namespace pk::cpu::PK_ISA
