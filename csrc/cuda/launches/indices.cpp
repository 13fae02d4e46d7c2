// gather, take_rows and its gradient, and the check that comes before any kernel that follows indices.
#include "cuda/arguments/rows.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {
namespace {

// `positions` has the indices' strides first.
IndexList list_of(const Nest& positions, DType dtype, std::optional<int64_t> padding) {
  return {positions.size(),      padding.value_or(0), padding.has_value(),
          dtype == DType::Int64, positions.shape(),   {nullptr, positions.strides(0)}};
}

class CheckedLaunch final : public Launch {
 public:
  CheckedLaunch(Context& context, const CheckIndicesArguments& arguments, LaunchPtr then)
      : arguments_(arguments),
        kernel_(context, "indices", "check_indices", ceil_div(arguments.indices.count, kRowThreads),
                kRowThreads),
        then_(std::move(then)) {}

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    CheckIndicesArguments arguments = arguments_;
    arguments.indices.items.data = pointers[1];
    arguments.step = stream.step;
    kernel_.launch(arguments, stream);
    then_->run(pointers, workspace, stream);
  }

  int64_t workspace_bytes() const override { return then_->workspace_bytes(); }
  bool checks_indices() const override { return true; }
  std::string kernel() const override { return then_->kernel(); }

 private:
  CheckIndicesArguments arguments_;
  Kernel kernel_;
  LaunchPtr then_;
};

LaunchPtr prepare_unchecked(Context& context, const TakeRows& take, const Tensors& inputs,
                            const Tensor& out) {
  if (out.elements() == 0) return std::make_unique<NothingToDo>();
  return take.backward ? prepare_adding_rows(context, take, inputs, out)
                       : prepare_gather(context, take, inputs[0], inputs[1], out);
}

}  // namespace

LaunchPtr after_checking_indices(Context& context, uint32_t reason, const Tensor& indices, int64_t limit,
                                 std::optional<int64_t> exempt, LaunchPtr then, bool wraps) {
  const Nest positions(indices.shape, axes_from(0, indices.rank()), {indices.strides});
  const CheckIndicesArguments arguments{nullptr, limit, reason,
                                        0,       wraps, list_of(positions, indices.dtype, exempt)};
  return std::make_unique<CheckedLaunch>(context, arguments, std::move(then));
}

LaunchPtr prepare(Context& context, const Gather& gather, const Tensors& inputs, const Tensor& out) {
  LaunchPtr copy = out.elements() ? prepare_gather(context, gather, inputs[0], inputs[1], out)
                                  : std::make_unique<NothingToDo>();
  return after_checking_indices(context, Halt::kBadIndex, inputs[1], inputs[0].shape[gather.axis], {},
                                std::move(copy), gather.wraps);
}

LaunchPtr prepare(Context& context, const TakeRows& take, const Tensors& inputs, const Tensor& out) {
  return after_checking_indices(context, Halt::kBadIndex, inputs[1],
                                (take.backward ? out : inputs[0]).shape[0], take.padding_index,
                                prepare_unchecked(context, take, inputs, out));
}

}  // namespace pk::cuda
