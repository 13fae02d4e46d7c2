// The CUDA back end: sends each operation to its kernels. The context must be current, both to prepare and to
// launch.
#pragma once

#include "core/launch.h"
#include "cuda/runtime/context.h"

namespace pk::cuda {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Context& context) : CudaBackend(context, context.wish()) {}
  CudaBackend(Context& context, Wish wish) : context_(context), wish_(std::move(wish)) {}
  LaunchPtr prepare(const Operation& operation, const Tensors& inputs, const Tensor& out) const override;
  LaunchPtr prepare_moving_copy(const Tensor& from, const Tensor& to, const RoundSteps& steps) const override;

 private:
  Context& context_;
  Wish wish_;
};

}  // namespace pk::cuda
