// A sparse matrix's indices. Their width is known only at run time, which costs a predicate and saves two
// thirds of the kernels.
#pragma once

#include "cuda/arguments/sparse.h"
#include "cuda/primitives/numbers.cuh"

namespace pk::cuda {

PK_DEVICE int64_t item(const IntegerArray& array, int64_t i) {
  return array.item_bytes == 8   ? __ldg(reinterpret_cast<const int64_t*>(array.data) + i)
         : array.item_bytes == 4 ? __ldg(reinterpret_cast<const int32_t*>(array.data) + i)
                                 : __ldg(reinterpret_cast<const uint16_t*>(array.data) + i);
}

PK_DEVICE void set_item(const IntegerArray& array, int64_t i, int64_t value) {
  if (array.item_bytes == 8) {
    reinterpret_cast<int64_t*>(array.data)[i] = value;
  } else {
    reinterpret_cast<int32_t*>(array.data)[i] = static_cast<int32_t>(value);
  }
}

// The merge path lists each row's entries and then its end. This gives the number of rows that have ended
// within its first `items`, where row_end(r) is the number of entries up to the end of row r.
template <class Index, class RowEnd>
PK_DEVICE Index rows_ended(Index items, Index rows, const RowEnd& row_end) {
  Index low = 0, high = min(items, rows);
  while (low < high) {
    const Index middle = (low + high) / 2;
    row_end(middle) + middle < items ? low = middle + 1 : high = middle;
  }
  return low;
}

}  // namespace pk::cuda
