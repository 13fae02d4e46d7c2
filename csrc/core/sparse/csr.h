// A sparse matrix in compressed rows, on the host.
#pragma once

#include "core/large_vector.h"
#include "core/sparse/sparse.h"

namespace pk {

void check_csr_sizes(int64_t rows, int64_t row_starts, int64_t indices, int64_t values);

// Int32 wherever that is enough, since a product is bound by the bytes that it reads.
inline DType csr_index_dtype(const Sparse& matrix) {
  return std::max(matrix.columns(), matrix.entries()) <= INT32_MAX ? DType::Int32 : DType::Int64;
}

class HostCsr final : public Sparse {
 public:
  // Copies the arrays: `row_starts` has rows + 1 items, the other two have `entries`. A pattern has no
  // values.
  HostCsr(int64_t rows, int64_t columns, DType dtype, int64_t entries, const int64_t* row_starts,
          const int64_t* indices, const void* values);

  DType index_dtype() const { return csr_index_dtype(*this); }
  const void* row_starts() const { return row_starts_.data(); }
  const void* indices() const { return indices_.data(); }
  const void* values() const { return values_.data(); }
  // The values in wide_type(dtype()).
  const void* wide_values() const { return is_narrow(dtype()) ? widened_.data() : values(); }

  // Calls function(row_starts, indices) with pointers of the index type.
  template <class Function>
  decltype(auto) with_indices(const Function& function) const {
    if (index_dtype() == DType::Int32)
      return function(static_cast<const int32_t*>(row_starts()), static_cast<const int32_t*>(indices()));
    return function(static_cast<const int64_t*>(row_starts()), static_cast<const int64_t*>(indices()));
  }
  int64_t longest_row() const;
  // Whether many entries' columns are beside no recent one, as random columns are, and those of a grid or a
  // well-numbered mesh are not. It is judged from a few runs of entries.
  bool is_scattered() const { return is_scattered_; }

  std::shared_ptr<const HostCsr> to_csr() const override {
    return std::static_pointer_cast<const HostCsr>(shared_from_this());
  }
  int64_t bytes() const override;
  std::string form() const override { return "compressed rows"; }

 private:
  bool is_scattered_;
  LargeVector<float> widened_;
  LargeVector<char> row_starts_, indices_, values_;
};

// Whether `count` values of `size` bytes all have the same bits.
bool all_alike(const void* values, int64_t count, int64_t size);

}  // namespace pk
