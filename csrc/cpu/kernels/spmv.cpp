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
  ScaleOut(const Scalar& beta, const Tensor& out) {
    Map map{out.dtype, {{Opcode::Constant, Scalar::of(0)}}};
    if (!beta.is_zero()) map.program = {{Opcode::Load, Scalar::of(0)}, {Opcode::Scale, beta}};
    map_ = prepare(map, {out}, out);
  }

  void run(char* const* pointers, char*, const Stream& stream) const override {
    char* const both[] = {pointers[1], pointers[1]};
    map_->run(both, nullptr, stream);
  }

  std::string kernel() const override { return map_->kernel(); }

 private:
  LaunchPtr map_;
};

}  // namespace

LaunchPtr prepare(const Spmv& spmv, const Tensors& inputs, const Tensor& out) {
  const Tensor& x = inputs[0];
  const bool is_structured = dynamic_cast<const Structured*>(spmv.matrix.get());
  if (!is_structured && !dynamic_cast<const HostCsr*>(spmv.matrix.get()))
    throw TypeError("spmv: A is on a GPU but x is on the CPU; move one so that they match");
  if (out.dtype == DType::Bool) throw TypeError("spmv: bool is not a type that it takes");
  if (spmv.epilogue.alpha.is_zero()) return std::make_unique<ScaleOut>(spmv.epilogue.beta, out);
  if (LaunchPtr generated = prepare_generated(backend(), spmv, x, out)) return generated;

  const auto prepare_kernel = is_structured ? prepare_structured : prepare_csr;
  const Vectors vectors(x, out);
  if (vectors.x_step == 1 || vectors.go_together()) return prepare_kernel(spmv, x, out);
  Tensor dense = Tensor::dense_vector(x.dtype, x.shape[0]);
  if (x.rank() == 2)
    dense.shape.push_back(x.shape[1]), dense.strides.push_back(x.shape[0] * size_of(x.dtype));
  return stage(backend(), spmv, inputs, out, {{0, dense}},
               [&](const Tensors& in, Outs outs) { return prepare_kernel(spmv, in[0], outs[0]); });
}

}  // namespace pk::cpu::PK_ISA
