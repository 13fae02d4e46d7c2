// The CUDA back end: sends each operation to its kernels. The context must be current, both to prepare and to
// launch.
#pragma once

#include "core/launch.h"
#include "cuda/runtime/context.h"

namespace pk::cuda {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Context& context) : CudaBackend(context, context.preference()) {}
  CudaBackend(Context& context, KernelPreference preference)
      : context_(context), preference_(std::move(preference)) {}
  LaunchPtr prepare(const Operation& operation, const Tensors& inputs, Outs outs) const override;
  LaunchPtr prepare_moving_copy(const Tensor& from, const Tensor& to, const RoundSteps& steps) const override;

 private:
  Context& context_;
  KernelPreference preference_;
};

}  // namespace pk::cuda
