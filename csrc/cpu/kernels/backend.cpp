// The CPU back end for one instruction set: sends each operation to its kernel.
#include "core/errors.h"
#include "core/staging.h"
#include "core/tail.h"
#include "cpu/kernels/kernels.h"

namespace pk::cpu::PK_ISA {
namespace {

class CpuBackend final : public Backend {
 public:
  LaunchPtr prepare(const Operation& operation, const Tensors& inputs, Outs outs) const override {
    const Tensor& out = outs[0];
    const Conv* conv = std::get_if<Conv>(&operation);
    if (conv && conv->engine == Engine::Cudnn)
      throw ValueError(name_of(operation),
                       ": engine is 'cudnn', which needs a GPU, but the work is on the CPU");
    // It reads its 16-bit operands many times, so it works on float32 copies.
    if (std::holds_alternative<Spmv>(operation) && is_narrow(inputs[0].dtype)) {
      return stage(*this, operation, inputs, out, widened(inputs, out),
                   [&](const Tensors& wide, Outs to) { return prepare(operation, wide, to); });
    }
    return std::visit(
        [&](const auto& op) -> LaunchPtr {
          using Op = std::decay_t<decltype(op)>;
          if (!kRunsWhenEmpty<Op> && out.elements() == 0) return std::make_unique<NothingToDo>();
          if constexpr (std::is_same_v<Op, Matmul> || std::is_same_v<Op, Conv>) {
            if (op.epilogue.tail.has_sums() && out.step(channel_axis(operation, out)) != 1)
              throw Declined("the channels do not lie side by side");
          }
          if constexpr (std::is_same_v<Op, Matmul>) {
            if (LaunchPtr dot = prepare_dot(op, inputs, out)) return dot;
          }
          if (conv && conv->engine == Engine::Winograd) {
            if (LaunchPtr winograd = prepare_winograd(*conv, inputs, outs)) return winograd;
          }
          if constexpr (std::is_same_v<Op, RoundCopy> || std::is_same_v<Op, Reserve>) {
            throw std::logic_error("a back end is not given this operation");
          } else if constexpr (std::is_same_v<Op, Matmul> || std::is_same_v<Op, Conv>) {
            return prepare_gemm(lower(op, inputs, out), inputs, outs);
          } else if constexpr (kMayHaveSeveralResults<Op>) {
            return PK_ISA::prepare(op, inputs, outs);
          } else {
            return PK_ISA::prepare(op, inputs, out);
          }
        },
        operation);
  }

  LaunchPtr prepare_moving_copy(const Tensor& from, const Tensor& to,
                                const RoundSteps& steps) const override {
    return PK_ISA::prepare_moving_copy(from, to, steps);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend& instance = *new CpuBackend;  // A daemon thread may outlast static destructors.
  return instance;
}

}  // namespace pk::cpu::PK_ISA
