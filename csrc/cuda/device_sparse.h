// Sparse matrices in a GPU's memory. The context must be current to build one, which waits for the copy, so
// that any stream may then use it.
#pragma once

#include "core/sparse/structured.h"
#include "cuda/arguments/sparse.h"
#include "cuda/runtime/memory.h"

namespace pk::cuda {

class DeviceSparse : public Sparse {
 public:
  Context& context() const { return memory_->stream_order().context(); }
  // An eager product must take a turn. A plan keeps the matrix until its own last run has ended.
  const std::shared_ptr<Memory>& memory() const { return memory_; }
  int64_t bytes() const override { return bytes_; }
  // The matrix's part of them.
  const SpmvArguments& arguments() const { return arguments_; }

 protected:
  using Sparse::Sparse;

  // One block, with an aligned part of each size.
  std::vector<char*> allocate(Context& context, const std::vector<int64_t>& sizes, CUstream stream);

  SpmvArguments arguments_{};

 private:
  std::shared_ptr<Memory> memory_;
  int64_t bytes_ = 0;
};

// Contiguous arrays on the device, whose indices have not been checked.
struct DeviceRows {
  int64_t rows, columns, entries;
  DType dtype;
  IntegerArray row_starts, indices;
  const char* values;
  bool shares_value = false;
};

class DeviceCsr final : public DeviceSparse {
 public:
  // If it is to be `compact`, indices that fit take 16 bits, and a value that all entries share is kept once.
  // A pattern keeps only the first value.
  DeviceCsr(Context& context, const HostCsr& host, bool compact, bool is_pattern = false);
  DeviceCsr(Context& context, const DeviceRows& given, CUstream stream);

  int64_t longest_row() const { return longest_row_; }
  std::shared_ptr<const HostCsr> to_csr() const override;
  std::string form() const override;

 private:
  void allocate_arrays(Context& context, uint8_t index_bytes, bool shares_value, CUstream stream);
  void find_tiles(CUstream stream);

  int64_t longest_row_;
};

// It has no long rows.
class DeviceStructured final : public DeviceSparse {
 public:
  DeviceStructured(Context& context, std::shared_ptr<const Structured> host);

  int64_t pieces() const { return host_->pieces.size(); }
  std::shared_ptr<const HostCsr> to_csr() const override { return host_->to_csr(); }
  // Compressed rows, whose kernels read given values in whole lines.
  std::shared_ptr<const Sparse> pattern() const override;
  std::string form() const override { return host_->form(); }

 private:
  std::shared_ptr<const Structured> host_;
};

std::shared_ptr<const DeviceSparse> in_fastest_form(Context& context, const HostCsr& host);

}  // namespace pk::cuda
