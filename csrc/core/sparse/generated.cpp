#include "core/sparse/generated.h"

#include "core/opcodes.h"

#include <cmath>

#include "core/staging.h"

namespace pk {
namespace {

// The sums go to the workspace, and a map takes them to out.
class FinishedLaunch final : public Launch {
 public:
  FinishedLaunch(const Backend& backend, const Spmv& spmv, Tensor out)
      : code_(spmv.code->prepare()), bytes_(out.elements() * size_of(out.dtype)) {
    const Epilogue& epilogue = spmv.epilogue;
    Map map = Map::copy_of(out.dtype);
    Tensors inputs{Tensor::dense_vector(out.dtype, out.shape[0])};
    if (!epilogue.alpha.is_one()) map.program.push_back({Opcode::Scale, epilogue.alpha});
    if (!epilogue.beta.is_zero()) {
      inputs.emplace_back(out).overlap = Overlap::Identical;
      map.program.push_back({Opcode::Load, Scalar::of(1)});
      if (!epilogue.beta.is_one()) map.program.push_back({Opcode::Scale, epilogue.beta});
      map.program.push_back({Opcode::Add, {}});
    }
    finish_ = backend.prepare(map, inputs, out);
  }

  void run(char* const* pointers, char* workspace, const Stream& stream) const override {
    char* const chain[] = {pointers[0], workspace, pointers[1], pointers[1]};
    code_->run(chain, nullptr, stream);
    finish_->run(chain + 1, nullptr, stream);
  }

  int64_t workspace_bytes() const override { return bytes_; }
  std::string kernel() const override { return code_->kernel() + ", then " + finish_->kernel(); }

 private:
  LaunchPtr code_, finish_;
  int64_t bytes_;
};

}  // namespace

LaunchPtr prepare_generated(const Backend& backend, const Spmv& spmv, const Tensor& x, const Tensor& out) {
  const Epilogue& epilogue = spmv.epilogue;
  // A block shares each index among its vectors. A zero alpha reads nothing, and an infinite one must spare
  // the empty rows.
  if (!spmv.code || x.rank() != 1 || x.elements() == 0 || epilogue.alpha.is_zero() ||
      !std::isfinite(epilogue.alpha.real) || !std::isfinite(epilogue.alpha.imag))
    return nullptr;
  const DType wide = wide_type(x.dtype);
  std::vector<StandIn> stand_ins;
  if (x.dtype != wide || !x.is_contiguous()) stand_ins.push_back({0, Tensor::dense_vector(wide, x.shape[0])});
  if (out.dtype != wide) stand_ins.push_back({1, Tensor::dense_vector(wide, out.shape[0])});
  const auto prepare_kernel = [&](const Tensors&, Outs outs) -> LaunchPtr {
    const Tensor& to = outs[0];
    if (epilogue.alpha.is_one() && epilogue.beta.is_zero() && to.is_contiguous()) return spmv.code->prepare();
    return std::make_unique<FinishedLaunch>(backend, spmv, to);
  };
  return stand_ins.empty() ? prepare_kernel({}, out)
                           : stage(backend, spmv, {x}, out, stand_ins, prepare_kernel);
}

}  // namespace pk
