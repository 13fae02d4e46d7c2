// Some axes of a tensor, seen as one flat sequence. The map, reduction and row kernels fetch and store
// their tiles through this, so they take any strides and any alignment.
#pragma once

#include "core/tensor.h"
#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/stored.h"

namespace pk::cpu::PK_ISA {

// The two are apart. A call to memcpy would take longer than a short copy does.
PK_INLINE void copy_bytes(char* to, const char* from, int64_t bytes) {
  if (bytes == 8) {
    std::memcpy(to, from, 8);
  } else if (bytes == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, bytes);
  }
}

class Walk {
 public:
  Walk() = default;

  // `axes` are outermost first.
  Walk(const Tensor& tensor, const Axes& axes) : dtype_(tensor.dtype) {
    for (int axis : axes) {
      const int64_t size = tensor.shape[axis], stride = tensor.strides[axis];
      size_ *= size;
      if (size == 1) continue;
      if (!sizes_.empty() && strides_.back() == stride * size) {
        sizes_.back() *= size;
        strides_.back() = stride;
      } else {
        sizes_.push_back(size);
        strides_.push_back(stride);
      }
    }
    if (sizes_.empty()) sizes_ = {1}, strides_ = {size_of(tensor.dtype)};
  }

  int64_t size() const { return size_; }

  bool is_contiguous(int64_t element_bytes) const {
    return sizes_.size() == 1 && strides_[0] == element_bytes;
  }

  // The count after which the same elements come again.
  int64_t period() const { return strides_[0] == 0 && size_ > 0 ? size_ / sizes_[0] : size_; }

  // In bytes.
  int64_t offset(int64_t index) const {
    int64_t offset = 0;
#pragma GCC unroll 1
    for (int i = sizes_.size() - 1; i > 0; index /= sizes_[i--]) offset += index % sizes_[i] * strides_[i];
    return offset + index * strides_[0];
  }

  // Where these elements are, if they lie one after another. Otherwise null.
  template <class T>
  T* contiguous(char* base, int64_t first, int64_t count) const {
    if (strides_.back() != sizeof(T) || size_of(dtype_) != sizeof(T)) return nullptr;
    if (sizes_.size() > 1 && first % sizes_.back() + count > sizes_.back()) return nullptr;
    return reinterpret_cast<T*>(base + offset(first));
  }

  template <class Stored, class T>
  void read(const char* base, int64_t first, int64_t count, T* to) const {
    for_each_run(first, count, [&](int64_t offset, int64_t stride, int64_t done, int64_t run) {
      int64_t i = 0;
      if constexpr (kIsNarrow<Stored> && std::is_same_v<T, float>) {
        for (; stride == sizeof(Stored) && i + kLanes<T> <= run; i += kLanes<T>)
          store(to + done + i, load_stored(reinterpret_cast<const Stored*>(base + offset) + i));
      }
      const auto copy = [&, rest = i](auto step) {
        T* const target = to + done;
        for (int64_t i = rest; i < run; ++i) {
          Stored value;
          std::memcpy(&value, base + offset + i * step, sizeof value);
          target[i] = convert<T>(value);
        }
      };
      stride == sizeof(Stored) ? copy(Fixed<sizeof(Stored)>{})
      : stride == 0            ? copy(Fixed<0>{})
                               : copy(stride);
    });
  }

  template <class Stored, class T>
  void write(char* base, int64_t first, int64_t count, const T* from) const {
    for_each_run(first, count, [&](int64_t offset, int64_t stride, int64_t done, int64_t run) {
      char* const target = base + offset;
      const T* const source = from + done;
      int64_t rest = 0;
      if constexpr (kIsShort<Stored> && !std::is_same_v<Stored, Bool> && std::is_same_v<T, float>) {
        for (; stride == sizeof(Stored) && rest + kLanes<T> <= run; rest += kLanes<T>)
          store_stored(reinterpret_cast<Stored*>(target) + rest, load(source + rest));
      }
      const auto copy = [=](auto step) {
        for (int64_t i = rest; i < run; ++i) {
          const Stored value = convert<Stored>(source[i]);
          std::memcpy(target + i * step, &value, sizeof value);
        }
      };
      stride == sizeof(Stored) ? copy(Fixed<sizeof(Stored)>{}) : copy(stride);
    });
  }

  // For these two the tensor is of type T, or of a 16-bit type if T is float.
  template <class T>
  void read_wide(const char* base, int64_t first, int64_t count, T* to) const;
  template <class T>
  void write_wide(char* base, int64_t first, int64_t count, const T* from) const;

  // The elements where they are, or else copied to `spare`. The tensor must be aligned.
  template <class T>
  const T* fetch(char* base, int64_t first, int64_t count, T* spare) const {
    if (const T* in_place = contiguous<T>(base, first, count)) return in_place;
    read_wide(base, first, count, spare);
    return spare;
  }

 private:
  template <int64_t Bytes>
  using Fixed = std::integral_constant<int64_t, Bytes>;

  // These two are kept out of line. GCC unrolls their loops kMaxRank times, which in every caller doubles
  // the time to compile.
  __attribute__((noinline)) int64_t locate(int64_t element, int64_t* index) const {
    int64_t offset = 0;
    for (int i = sizes_.size() - 1; i > 0; element /= sizes_[i--])
      offset += (index[i] = element % sizes_[i]) * strides_[i];
    return offset + (index[0] = element) * strides_[0];
  }

  // Steps past the end of `axis`, and gives the change of offset.
  __attribute__((noinline)) int64_t carry(int axis, int64_t* index) const {
    int64_t change = 0;
    do {
      change += strides_[axis - 1] - index[axis] * strides_[axis];
      index[axis--] = 0;
    } while (++index[axis] == sizes_[axis]);
    return change;
  }

  template <class Visit>
  void for_each_run(int64_t first, int64_t count, const Visit& visit) const {
    const int inner = sizes_.size() - 1;
    int64_t index[kMaxRank], offset = inner ? locate(first, index) : first * strides_[0];
    for (int64_t done = 0, start = inner ? index[inner] : first;; start = 0) {
      const int64_t run = std::min(count - done, sizes_[inner] - start);
      visit(offset, strides_[inner], done, run);
      if ((done += run) == count) return;
      offset += strides_[inner - 1] - start * strides_[inner];
      if (++index[inner - 1] == sizes_[inner - 1]) offset += carry(inner - 1, index);
    }
  }

  Dims sizes_, strides_;
  int64_t size_ = 1;
  DType dtype_ = DType::Float32;
};

template <class T>
void Walk::read_wide(const char* base, int64_t first, int64_t count, T* to) const {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype_ == DType::Float16) return read<Float16>(base, first, count, to);
    if (dtype_ == DType::BFloat16) return read<BFloat16>(base, first, count, to);
  }
  read<T>(base, first, count, to);
}

template <class T>
void Walk::write_wide(char* base, int64_t first, int64_t count, const T* from) const {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype_ == DType::Float16) return write<Float16>(base, first, count, from);
    if (dtype_ == DType::BFloat16) return write<BFloat16>(base, first, count, from);
  }
  write<T>(base, first, count, from);
}

// Many kernels use these, and they are slow to compile, so walk.cpp has the only copies.
#define PK_EXTERN_WIDE_WALKS(T)                                                  \
  extern template void Walk::read_wide(const char*, int64_t, int64_t, T*) const; \
  extern template void Walk::write_wide(char*, int64_t, int64_t, const T*) const;
PK_EACH_INEXACT_TYPE(PK_EXTERN_WIDE_WALKS)
PK_EXTERN_WIDE_WALKS(int32_t)
PK_EXTERN_WIDE_WALKS(int64_t)

}  // namespace pk::cpu::PK_ISA
