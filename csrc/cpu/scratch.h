// Each thread's own memory for packed tiles and tables. Its size follows the cache and not the problem,
// so it is kept from call to call rather than planned as workspace.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace pk::cpu {

// At least `bytes`, aligned to a page, and valid until this thread's next call.
char* thread_scratch(int64_t bytes);

// Cuts arrays from one block. With no block it only adds up their sizes.
class BumpAllocator {
 public:
  explicit BumpAllocator(char* block = nullptr) : block_(block) {}

  template <class T>
  T* take(int64_t count) {
    T* array = block_ ? reinterpret_cast<T*>(block_ + used_) : nullptr;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), 64);
    return array;
  }
  int64_t used() const { return used_; }

 private:
  char* block_;
  int64_t used_ = 0;
};

}  // namespace pk::cpu
