// Brings the next tile's rows towards the cache a few lines at a time, between panels. The processor's own
// prefetcher does not follow several short rows. Packing reads long runs, and gains nothing from this.
#pragma once

#include "core/tensor.h"
#include "cpu/kernels/vector.h"

namespace pk::cpu::PK_ISA {

class Prefetcher {
 public:
  // `rows` runs of `length` elements, `step` apart, over the next `panels` panels.
  template <class T>
  void aim(const T* first, int64_t rows, int64_t step, int64_t length, int64_t panels) {
    if (length <= 0) return;
    if (step <= length && step >= 0) length += (rows - 1) * step, rows = 1;
    at_ = row_ = reinterpret_cast<const char*>(first);
    step_ = step * sizeof(T), bytes_ = length * sizeof(T) + kLine - 1, rows_left_ = rows;
    lines_a_panel_ =
        std::min<uint32_t>(kMostAtOnce, (rows * (bytes_ / kLine + 1)) / static_cast<float>(panels) + 1);
  }

  PK_INLINE void advance() {
    if (rows_left_ == 0) return;
    const char *at = at_, *end = row_ + bytes_;
    for (int64_t left = lines_a_panel_; left > 0; --left) {
      __builtin_prefetch(at, 0, 2);
      if ((at += kLine) < end) continue;
      if (--rows_left_ == 0) return;
      at = row_ += step_, end = at + bytes_;
    }
    at_ = at;
  }

 private:
  static constexpr int64_t kLine = 64;
  static constexpr int64_t kMostAtOnce =
      48;  // More would wait for one another, and the multipliers with them.

  const char *row_, *at_;
  int64_t step_, bytes_, rows_left_ = 0, lines_a_panel_;
};

}  // namespace pk::cpu::PK_ISA
