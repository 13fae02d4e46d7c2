#include "core/staging.h"

#include "core/errors.h"

namespace pk {
namespace {

class StagedLaunch final : public Launch {
 public:
  StagedLaunch(const Backend& backend, const Operation& operation, Tensors inputs, Tensors outs,
               const std::vector<StandIn>& stand_ins, const Preparer& prepare_kernel)
      : operand_count_(inputs.size() + outs.size()) {
    for (const auto& [operand, copy] : stand_ins) {
      const bool is_out = operand >= static_cast<int>(inputs.size());
      Tensor& tensor = is_out ? outs[operand - inputs.size()] : inputs[operand];
      Stage stage{operand, kernel_offset_, nullptr, nullptr};
      if (!is_out || reads_out(operation)) stage.copy_in = prepare_copy(backend, tensor, copy);
      if (is_out) stage.copy_out = prepare_copy(backend, copy, tensor);
      if (is_out)
        for (Tensor& input : inputs) input.overlap = Overlap::None;
      kernel_offset_ += round_up(copy.span(), kWorkspaceAlignment);
      stages_.push_back(std::move(stage));
      tensor = copy;
    }
    kernel_ = prepare_kernel(inputs, outs);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    run_with_residual(pointers, nullptr, workspace, stream);
  }

  void run_with_residual(char* const* pointers, const char* residual, char* workspace,
                         const Stream& stream) const override {
    PointerList staged(operand_count_);
    std::copy_n(pointers, operand_count_, staged.data());
    for (const Stage& stage : stages_) {
      staged[stage.operand] = workspace + stage.offset;
      char* const pair[] = {pointers[stage.operand], workspace + stage.offset};
      if (stage.copy_in) stage.copy_in->run(pair, nullptr, stream);
    }
    residual ? kernel_->run_with_residual(staged.data(), residual, workspace + kernel_offset_, stream)
             : kernel_->run(staged.data(), workspace + kernel_offset_, stream);
    for (const Stage& stage : stages_) {
      char* const pair[] = {workspace + stage.offset, pointers[stage.operand]};
      if (stage.copy_out) stage.copy_out->run(pair, nullptr, stream);
    }
  }

  int64_t workspace_bytes() const override { return kernel_offset_ + kernel_->workspace_bytes(); }
  bool takes_residual() const override {
    const auto is_of_input = [](const Stage& stage) { return !stage.copy_out; };
    return kernel_->takes_residual() && std::all_of(stages_.begin(), stages_.end(), is_of_input);
  }
  bool joins_graphs() const override { return kernel_->joins_graphs(); }
  const WeightPacker* packer() const override { return kernel_->packer(); }
  bool checks_indices() const override { return kernel_->checks_indices(); }

  std::string kernel() const override {
    std::string description = kernel_->kernel();
    for (const Stage& stage : stages_)
      description += stage.copy_out ? ", out copied" : text(", input ", stage.operand, " copied");
    return description;
  }

 private:
  struct Stage {
    int operand;
    int64_t offset;
    LaunchPtr copy_in, copy_out;
  };

  static LaunchPtr prepare_copy(const Backend& backend, Tensor from, Tensor to) {
    for (int axis = 0; axis < to.rank(); ++axis)
      if (to.strides[axis] == 0) from.shape[axis] = to.shape[axis] = std::min<int64_t>(1, to.shape[axis]);
    from.overlap = to.overlap = Overlap::None;
    return backend.prepare(Map::copy_of(from.dtype), {from}, to);
  }

  size_t operand_count_;
  int64_t kernel_offset_ = 0;
  std::vector<Stage> stages_;
  LaunchPtr kernel_;
};

}  // namespace

LaunchPtr stage(const Backend& backend, const Operation& operation, Tensors inputs, Outs outs,
                const std::vector<StandIn>& stand_ins, const Preparer& prepare_kernel) {
  return std::make_unique<StagedLaunch>(backend, operation, std::move(inputs),
                                        Tensors(outs.begin(), outs.end()), stand_ins, prepare_kernel);
}

std::vector<StandIn> widened(const Tensors& inputs, const Tensor& out) {
  std::vector<StandIn> stand_ins;
  for (size_t i = 0; i <= inputs.size(); ++i) {
    const Tensor& tensor = i < inputs.size() ? inputs[i] : out;
    if (is_narrow(tensor.dtype)) stand_ins.push_back({static_cast<int>(i), tensor.compacted(DType::Float32)});
  }
  return stand_ins;
}

}  // namespace pk
