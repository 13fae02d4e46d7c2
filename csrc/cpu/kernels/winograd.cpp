// Prepares a convolution for Winograd's algorithm, on copies of the operands that it cannot read in place.
#include "core/errors.h"
#include "core/staging.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/winograd_filter_gradient.h"
#include "cpu/kernels/winograd_forward.h"

namespace pk::cpu::PK_ISA {

LaunchPtr prepare_winograd(const Conv& conv, const Tensors& inputs, Outs outs) {
  const auto tiling = choose_winograd(conv, inputs, outs[0], float32_format().registers);
  if (!tiling) return nullptr;
  if (conv.epilogue.tail.exists() && outs[0].step(1) != 1)
    throw Declined("the channels do not lie side by side");
  const bool for_filter = conv.kind == ConvKind::BackwardFilter;
  std::vector<StandIn> copies;
  for (int i = 0; i <= for_filter; ++i) {
    Tensor image = inputs[i];
    if (is_float_channels_last(image)) continue;
    image.strides[1] = 1;  // Or channels that are broadcast would stay so.
    copies.push_back({i, image.laid_out(DType::Float32, {0, 2, 3, 1})});
  }
  if (conv.epilogue.has_bias(inputs.size()) &&
      (inputs[2].dtype != DType::Float32 || !inputs[2].is_contiguous()))
    copies.push_back({2, Tensor::dense_vector(DType::Float32, inputs[2].elements())});
  const auto kernel = [&](const Tensors& in, Outs to) -> LaunchPtr {
    if (for_filter) return std::make_unique<WinogradFilterGradient>(conv, in, to[0], *tiling);
    return std::make_unique<WinogradLaunch>(conv, in, to[0], *tiling);
  };
  return copies.empty() ? kernel(inputs, outs) : stage(backend(), conv, inputs, outs, copies, kernel);
}

}  // namespace pk::cpu::PK_ISA
