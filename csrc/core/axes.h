// What the kernels that work along one axis share.
#pragma once

#include "core/errors.h"
#include "core/tensor.h"

namespace pk {

// The tensor's other axes, outermost first. Each place along them starts one line along `axis`.
inline Axes axes_beside(const Tensor& tensor, int axis) {
  Axes others;
  for (int other : tensor.axes_by_stride())
    if (other != axis) others.push_back(other);
  return others;
}

// Whether the elements of a line are nearer one another than any two lines are.
inline bool is_innermost(const Tensor& tensor, int axis) {
  for (int other = 0; other < tensor.rank(); ++other)
    if (tensor.shape[other] > 1 && std::abs(tensor.strides[other]) < std::abs(tensor.strides[axis]))
      return false;
  return true;
}

// The dimensions, with that of `axis` replaced.
inline Dims with_entry(Dims dims, int axis, int64_t entry) {
  dims[axis] = entry;
  return dims;
}

// A sort keeps positions in 32 bits.
inline void check_sortable(int64_t length) {
  if (length >= UINT32_MAX)
    throw ValueError("sort: the axis has ", length, " elements, but the most is ", UINT32_MAX - 1);
}

}  // namespace pk
