#include "cuda/backend.h"

#include "core/errors.h"
#include "cuda/launches/launches.h"

namespace pk::cuda {

LaunchPtr CudaBackend::prepare(const Operation& operation, const Tensors& inputs, Outs outs) const {
  const Tensor& out = outs[0];
  if (const Conv* conv = std::get_if<Conv>(&operation); conv && conv->engine == Engine::Winograd)
    throw ValueError(
        name_of(operation),
        ": engine is 'winograd', which only the CPU has, but the work is on a GPU; use engine='auto'");
  return std::visit(
      [&](const auto& op) -> LaunchPtr {
        using Op = std::decay_t<decltype(op)>;
        if (!kRunsWhenEmpty<Op> && out.elements() == 0) return std::make_unique<NothingToDo>();
        if constexpr (std::is_same_v<Op, RoundCopy> || std::is_same_v<Op, Reserve>) {
          throw std::logic_error("a back end is not given this operation");
        } else if constexpr (std::is_same_v<Op, Conv>) {
          if (op.engine == Engine::Cudnn) return prepare_cudnn(context_, op, inputs, out);
          return prepare_convolution(context_, preference_, op, inputs, outs);
        } else if constexpr (std::is_same_v<Op, Matmul>) {
          return prepare_product(context_, preference_, operation, inputs, outs);
        } else if constexpr (kMayHaveSeveralResults<Op>) {
          return cuda::prepare(context_, op, inputs, outs);
        } else {
          return cuda::prepare(context_, op, inputs, out);
        }
      },
      operation);
}

LaunchPtr CudaBackend::prepare_moving_copy(const Tensor& from, const Tensor& to,
                                           const RoundSteps& steps) const {
  return cuda::prepare_moving_copy(context_, from, to, steps);
}

}  // namespace pk::cuda
