// The launch of the softmax kernel. Cross-entropy leaves each row's loss in the workspace, and takes their
// mean.
#include "cuda/arguments/rows.h"
#include "cuda/launches/launches.h"
#include "cuda/launches/nest.h"

namespace pk::cuda {
namespace {

constexpr int64_t kLongestRowForWarp = 1024;

bool has_labels(SoftmaxKind kind) {
  return kind == SoftmaxKind::CrossEntropy || kind == SoftmaxKind::CrossEntropyBackward;
}

class SoftmaxLaunch final : public Launch {
 public:
  SoftmaxLaunch(Context& context, SoftmaxKind kind, const Tensors& inputs, const Tensor& out)
      : out_index_(inputs.size()) {
    const Tensor &first = inputs[0], &second = inputs[kind == SoftmaxKind::Log ? 0 : 1];
    const Tensor losses{DType::Float64, {first.shape[0]}, {sizeof(double)}};
    const Tensor& written = kind == SoftmaxKind::CrossEntropy ? losses : out;
    const Nest rows(first.shape, axes_from(0, first.rank() - 1),
                    {first.strides, second.strides, written.strides});
    arguments_.rows = rows.size(), arguments_.row_length = first.shape.back();
    arguments_.kind = kind;
    arguments_.block_per_row = arguments_.row_length > kLongestRowForWarp;
    arguments_.labels_are_wide = second.dtype == DType::Int64;
    arguments_.shape = rows.shape();
    arguments_.first = {{nullptr, rows.strides(0)}, first.strides.back()};
    arguments_.second = {{nullptr, rows.strides(1)}, second.strides.back()};
    arguments_.out = {{nullptr, rows.strides(2)}, written.strides.back()};
    kernel_.emplace(context, "softmax", std::string("softmax_") + name_of(first.dtype),
                    ceil_div(rows.size(), arguments_.block_per_row ? 1 : kRowThreads / kWarp), kRowThreads);
    if (kind != SoftmaxKind::CrossEntropy) return;
    mean_ = prepare(context, Reduce{ReduceKind::Mean}, {losses}, Tensor{out.dtype, {1}, {0}});
    loss_bytes_ = round_up(losses.span(), kWorkspaceAlignment);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    SoftmaxArguments arguments = arguments_;
    arguments.first.rows.data = pointers[0];
    arguments.second.rows.data = pointers[1];
    arguments.dloss = pointers[out_index_ - 1];
    arguments.out.rows.data = mean_ ? workspace : pointers[out_index_];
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
  LaunchPtr launch = std::make_unique<SoftmaxLaunch>(context, softmax.kind, inputs, out);
  if (!has_labels(softmax.kind)) return launch;
  return after_checking_indices(context, Halt::kBadLabel, inputs[1], inputs[0].shape.back(), {},
                                std::move(launch));
}

}  // namespace pk::cuda
