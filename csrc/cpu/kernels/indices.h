// An int32 or int64 tensor of row numbers or labels, seen as one flat sequence.
#pragma once

#include <atomic>
#include <optional>

#include "core/errors.h"
#include "cpu/kernels/walk.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {

class Indices {
 public:
  Indices() = default;
  explicit Indices(const Tensor& tensor)
      : walk_(tensor, axes_from(0, tensor.rank())), is_wide_(tensor.dtype == DType::Int64) {}

  int64_t size() const { return walk_.size(); }

  int64_t at(const char* base, int64_t position) const {
    const char* item = base + walk_.offset(position);
    return is_wide_ ? *reinterpret_cast<const int64_t*>(item) : *reinterpret_cast<const int32_t*>(item);
  }

  // Called before anything is written, so that a bad index is never followed.
  void check(const char* base, const char* noun, int64_t limit, std::optional<int64_t> exempt = {},
             bool wraps = false) const {
    const int64_t least = wraps ? -limit : 0;
    if (is_wide_ ? is_run_within<int64_t>(base, least, limit) : is_run_within<int32_t>(base, least, limit))
      return;
    for (int64_t position = 0; position < size(); ++position) {
      const int64_t index = at(base, position);
      if ((index < least || index >= limit) && index != exempt)
        throw ValueError(out_of_range(noun, index, position, limit, wraps).c_str());
    }
  }

 private:
  // The usual case, in a loop that can be vectorised.
  template <class Index>
  bool is_run_within(const char* base, int64_t least, int64_t limit) const {
    if (!walk_.is_contiguous(sizeof(Index))) return false;
    const Index* const indices = reinterpret_cast<const Index*>(base);
    std::atomic<bool> is_within{true};
    parallel_ranges(size(), threads_worth(size()), [&](int64_t first, int64_t end) {
      int64_t outside = 0;
      for (int64_t i = first; i < end; ++i) outside |= (indices[i] < least) | (indices[i] >= limit);
      if (outside) is_within = false;
    });
    return is_within;
  }

  Walk walk_;
  bool is_wide_ = false;
};

}  // namespace pk::cpu::PK_ISA
