#include "core/tensor.h"

#include <cstdlib>

namespace pk {

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '(';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis ? ", " : "") << dims[axis];
  return stream << (dims.size() == 1 ? ",)" : ")");
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

bool Tensor::is_contiguous() const {
  int64_t stride = size_of(dtype);
  for (int axis = rank() - 1; axis >= 0; stride *= shape[axis--])
    if (shape[axis] > 1 && strides[axis] != stride) return false;
  return true;
}

Axes Tensor::axes_by_stride() const {
  Axes axes = axes_from(0, rank());
  axes.sort([&](int a, int b) { return std::abs(strides[a]) > std::abs(strides[b]); });
  return axes;
}

Tensor Tensor::broadcast_to(const Dims& target) const {
  Tensor result = *this;
  result.shape = target;
  result.strides = {};
  for (int axis = rank() - target.size(); axis < rank(); ++axis)
    result.strides.push_back(axis < 0 || shape[axis] == 1 ? 0 : strides[axis]);
  return result;
}

Tensor Tensor::laid_out(DType type, const Axes& order, int64_t line_bytes) const {
  Tensor result{type, shape, strides};
  int64_t stride = size_of(type);
  for (int i = rank() - 1; i >= 0; --i) {
    const int axis = order[i];
    if (strides[axis] == 0) continue;
    result.strides[axis] = stride;
    if (shape[axis] > 1) stride = round_up(stride * shape[axis], line_bytes);
  }
  return result;
}

int64_t Tensor::span() const {
  if (elements() == 0) return 0;
  int64_t bytes = size_of(dtype);
  for (int axis = 0; axis < rank(); ++axis) bytes += (shape[axis] - 1) * std::abs(strides[axis]);
  return bytes;
}

void Tensor::note_address(int64_t address) {
  int64_t bits = address;
  for (int axis = 0; axis < rank(); ++axis)
    if (shape[axis] > 1) bits |= strides[axis];
  aligned = (bits & (size_of(dtype) - 1)) == 0;
  vector_aligned = address % kVectorAlignment == 0;
}

}  // namespace pk
