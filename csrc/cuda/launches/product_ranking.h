// The ways to run a whole matmul or convolution: which operands to copy first, and a kernel for each phase.
#pragma once

#include "core/staging.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/product_choice.h"

namespace pk::cuda {

struct Way {
  std::vector<StandIn> copies;
  ProductSetting setting;
  std::shared_ptr<const std::vector<Contraction>> phases;  // Of the problem with the copies in place.
  std::vector<ProductChoice> kernels;
  double cycles;
};

Way choose_way(Context& context, const KernelPreference& preference, const Operation& operation,
               const Tensors& inputs, const Tensor& out);

}  // namespace pk::cuda
