// Sends a sparse product to the code that was generated for its matrix, or to the kernel for its form.
#include "core/errors.h"
#include "core/opcodes.h"
#include "core/sparse/generated.h"
#include "core/sparse/structured.h"
#include "core/staging.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/sparse_rows.h"

namespace pk::cpu::PK_ISA {
namespace {

// With a zero alpha, only beta is left.
class ScaleOut final : public Launch {
 public:
  ScaleOut(const Spmv& spmv, const Tensor& out) : out_at_(spmv.out_at()) {
    const Scalar& beta = spmv.epilogue.beta;
    Map map{out.dtype, {{Opcode::Constant, Scalar::of(0)}}};
    if (!beta.is_zero()) map.program = {{Opcode::Load, Scalar::of(0)}, {Opcode::Scale, beta}};
    map_ = prepare(map, {out}, out);
  }

  void run(char* const* pointers, char*, const Stream& stream) const override {
    char* const both[] = {pointers[out_at_], pointers[out_at_]};
    map_->run(both, nullptr, stream);
  }

  std::string kernel() const override { return map_->kernel(); }

 private:
  size_t out_at_;
  LaunchPtr map_;
};

// Dense copies of the inputs that the kernels cannot read where they lie.
std::vector<StandIn> stand_ins_for(const Spmv& spmv, const Tensors& inputs, const Tensor& out) {
  std::vector<StandIn> stand_ins;
  if (spmv.kind == SpmvKind::ValuesGradient) {
    for (int i = 0; i < 2; ++i) {
      Tensor block = inputs[i];
      if (block.rank() == 1 || block.shape[1] < 2 || block.step(1) == 1) continue;
      block.strides[1] = size_of(block.dtype);  // It is written out even if it was broadcast.
      stand_ins.push_back({i, block.laid_out(block.dtype, {0, 1})});
    }
    return stand_ins;
  }
  const Tensor& x = inputs[0];
  if (const Vectors vectors(x, out); vectors.x_step != 1 && !vectors.go_together()) {
    Tensor dense = Tensor::dense_vector(x.dtype, x.shape[0]);
    if (x.rank() == 2)
      dense.shape.push_back(x.shape[1]), dense.strides.push_back(x.shape[0] * size_of(x.dtype));
    stand_ins.push_back({0, dense});
  }
  if (spmv.kind == SpmvKind::Given && !inputs[1].is_contiguous())
    stand_ins.push_back({1, Tensor::dense_vector(x.dtype, inputs[1].shape[0])});
  return stand_ins;
}

}  // namespace

LaunchPtr prepare(const Spmv& spmv, const Tensors& inputs, Outs outs) {
  const Tensor& out = outs[0];
  const auto* structured = dynamic_cast<const Structured*>(spmv.matrix.get());
  if (!structured && !dynamic_cast<const HostCsr*>(spmv.matrix.get()))
    throw TypeError("spmv: A is on a GPU but x is on the CPU; move one so that they match");
  if (out.dtype == DType::Bool) throw TypeError("spmv: bool is not a type that it takes");
  if (spmv.epilogue.alpha.is_zero()) return std::make_unique<ScaleOut>(spmv, out);
  // With a block each index serves many terms, and it matters more that rows are taken in order.
  if (structured && structured->is_pattern &&
      (spmv.kind == SpmvKind::ValuesGradient || Vectors(inputs[0], out).go_together())) {
    Spmv on_rows = spmv;
    on_rows.matrix = structured->pattern_rows();
    return prepare(on_rows, inputs, outs);
  }
  if (LaunchPtr generated = prepare_generated(backend(), spmv, inputs[0], out)) return generated;

  const auto prepare_kernel = [&](const Tensors& in, Outs to) {
    if (spmv.kind == SpmvKind::ValuesGradient) return prepare_values_gradient(spmv, in[0], in[1], to[0]);
    return (structured ? prepare_structured : prepare_csr)(spmv, in[0], to[0]);
  };
  const std::vector<StandIn> stand_ins = stand_ins_for(spmv, inputs, out);
  return stand_ins.empty() ? prepare_kernel(inputs, outs)
                           : stage(backend(), spmv, inputs, outs, stand_ins, prepare_kernel);
}

}  // namespace pk::cpu::PK_ISA
