// The launch of the softmax kernel. Cross-entropy leaves each row's loss in the workspace, and takes their
// mean.
#include "cuda/launches/launches.h"
#include "cuda/launches/rows.h"

namespace pk::cuda {
namespace {

bool has_labels(SoftmaxKind kind) {
  return kind == SoftmaxKind::CrossEntropy || kind == SoftmaxKind::CrossEntropyBackward;
}

class SoftmaxLaunch final : public Launch {
 public:
  SoftmaxLaunch(Context& context, SoftmaxKind kind, const Tensors& inputs, const Tensor& out)
      : out_index_(inputs.size()) {
    const Tensor &first = inputs[0], &second = inputs[inputs.size() > 1];
    const Tensor losses{DType::Float64, {first.shape[0]}, {sizeof(double)}};
    const Tensor& written = kind == SoftmaxKind::CrossEntropy ? losses : out;
    const RowPlan plan({first, second, written}, threads_to_fill(context.multiprocessors()) / 8);
    arguments_ = {nullptr,       nullptr,       kind,          second.dtype == DType::Int64,
                  plan.layout(), plan.lines(0), plan.lines(1), plan.lines(2)};
    kernel_.emplace(context, "softmax", text("softmax_", first.dtype), plan.blocks(), plan.threads());
    if (kind != SoftmaxKind::CrossEntropy) return;
    mean_ = prepare(context, Reduce{ReduceKind::Mean}, {losses}, Tensor{out.dtype, {1}, {0}});
    loss_bytes_ = round_up(losses.span(), kWorkspaceAlignment);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    SoftmaxArguments arguments = arguments_;
    arguments.first.starts.data = pointers[0];
    arguments.second.starts.data = pointers[1];
    arguments.dloss = pointers[out_index_ - 1];
    arguments.out.starts.data = mean_ ? workspace : pointers[out_index_];
    kernel_->launch(arguments, stream);
    char* const pair[] = {workspace, pointers[out_index_]};
    if (mean_) mean_->run(pair, workspace + loss_bytes_, stream);
  }

  int64_t workspace_bytes() const override { return mean_ ? loss_bytes_ + mean_->workspace_bytes() : 0; }
  std::string kernel() const override { return kernel_->name(); }

 private:
  SoftmaxArguments arguments_{};
  std::optional<Kernel> kernel_;
  LaunchPtr mean_;
  size_t out_index_;
  int64_t loss_bytes_ = 0;
};

}  // namespace

LaunchPtr prepare(Context& context, const Softmax& softmax, const Tensors& inputs, const Tensor& out) {
  if (!has_labels(softmax.kind) && out.elements() == 0) return std::make_unique<NothingToDo>();
  LaunchPtr launch = std::make_unique<SoftmaxLaunch>(context, softmax.kind, inputs, out);
  if (!has_labels(softmax.kind)) return launch;
  return after_checking_indices(context, Halt::kBadLabel, inputs[1], inputs[0].shape.back(), {},
                                std::move(launch));
}

}  // namespace pk::cuda
