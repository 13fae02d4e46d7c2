// Each kernel's `prepare`. The operands are as Backend::prepare describes them, and out is not empty.
#pragma once

#include "core/contraction.h"
#include "core/launch.h"

namespace pk::cpu::PK_ISA {

const Backend& backend();

LaunchPtr prepare_gemm(std::vector<Contraction> problems, const Tensors& inputs, Outs outs);
// Null if the algorithm does not apply, or would be no faster.
LaunchPtr prepare_winograd(const Conv& conv, const Tensors& inputs, Outs outs);
// Null unless it is a product of two contiguous float32 or float64 vectors, with no bias or activation.
LaunchPtr prepare_dot(const Matmul& matmul, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const Spmv& spmv, const Tensors& inputs, Outs outs);
// For these three alpha is not zero. x has a unit step along one of its axes, and any values are contiguous.
LaunchPtr prepare_csr(const Spmv& spmv, const Tensor& x, const Tensor& out);
LaunchPtr prepare_structured(const Spmv& spmv, const Tensor& x, const Tensor& out);
// In dy and x, the elements of a row are neighbours.
LaunchPtr prepare_values_gradient(const Spmv& spmv, const Tensor& dy, const Tensor& x, const Tensor& out);
LaunchPtr prepare(const Map& map, const Tensors& inputs, const Tensor& out);
// Null unless every operand is of the map's own type, and lies as out does or has one element.
LaunchPtr prepare_flat(const Map& map, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare_moving_copy(const Tensor& from, const Tensor& to, const RoundSteps& steps);
LaunchPtr prepare(const Reduce& reduce, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const Moments& moments, const Tensors& inputs, Outs outs);
LaunchPtr prepare(const MaxPool& pool, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const Uniform& uniform, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const Scan& scan, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const Sort& sort, const Tensors& inputs, Outs outs);
LaunchPtr prepare(const ArgExtreme& extreme, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const DropoutMask& dropout, const Tensors& inputs, const Tensor& out);
// These also take an empty out: see kRunsWhenEmpty.
LaunchPtr prepare(const Attention& attention, const Tensors& inputs, Outs outs);
LaunchPtr prepare(const RowNorm& norm, const Tensors& inputs, Outs outs);
LaunchPtr prepare(const Gather& gather, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const Scatter& scatter, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const Softmax& softmax, const Tensors& inputs, const Tensor& out);
LaunchPtr prepare(const TakeRows& take, const Tensors& inputs, const Tensor& out);

}  // namespace pk::cpu::PK_ISA
