// Turns an element's bits into an unsigned key, so that one sort of integers serves every type and order.
// Host code and GPU kernels share it.
#pragma once

#include "core/codes.h"

namespace pk {

class SortKey {
 public:
  SortKey() = default;
  constexpr SortKey(DType dtype, int64_t bytes, bool descending, bool nan_comes_first)
      : sign_(uint64_t{1} << (8 * bytes - 1)),
        infinity_(infinity_of(dtype)),
        flip_(descending ? 2 * sign_ - 1 : 0),
        nan_(nan_comes_first ? 0 : 2 * sign_ - 1),
        is_bool_(dtype == DType::Bool) {}

  // The element is in the low bits. The two zeros have one key, and so has every NaN.
  template <class Key>
  constexpr Key operator()(Key bits) const {
    const Key sign = sign_, flip = flip_, magnitude = bits & (sign - 1);
    if (!infinity_) return (is_bool_ ? Key{bits != 0} : bits ^ sign) ^ flip;
    const Key ascending = bits & sign ? sign - magnitude : sign + magnitude;
    return magnitude > static_cast<Key>(infinity_) ? static_cast<Key>(nan_) : ascending ^ flip;
  }

 private:
  static constexpr uint64_t infinity_of(DType dtype) {
    return dtype == DType::Float16    ? 0x7c00
           : dtype == DType::BFloat16 ? 0x7f80
           : dtype == DType::Float32  ? 0x7f800000
           : dtype == DType::Float64  ? 0x7ff0000000000000
                                      : 0;
  }

  uint64_t sign_, infinity_, flip_, nan_;
  bool is_bool_;
};

// An element's key and where it was. No two are equal, so any sort of them is a stable sort of the keys.
template <class Key>
struct alignas(2 * sizeof(Key)) SortItem {
  Key position, key;

  constexpr bool operator<(const SortItem& other) const {
    if constexpr (sizeof(Key) == 4) {
      return (uint64_t{key} << 32 | position) < (uint64_t{other.key} << 32 | other.position);
    } else {
      return (key < other.key) | ((key == other.key) & (position < other.position));
    }
  }
};

}  // namespace pk
