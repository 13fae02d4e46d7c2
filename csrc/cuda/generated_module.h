// Code that was generated for a sparse matrix, as PTX that the driver compiles. Its kernel is
// `spmv_generated`, takes GeneratedArguments, and runs in blocks of one warp.
#pragma once

#include "core/sparse/generated.h"
#include "cuda/device_sparse.h"

namespace pk::cuda {

class GeneratedModule final : public GeneratedCode {
 public:
  // The matrix's context must be current.
  GeneratedModule(const DeviceSparse& matrix, const std::string& ptx, int64_t blocks);
  ~GeneratedModule() override;

  LaunchPtr prepare() const override;

 private:
  std::shared_ptr<Memory> matrix_memory_;  // Each eager product takes a turn on it.
  CUmodule module_;
  CUfunction function_;
  int64_t blocks_;
};

}  // namespace pk::cuda
