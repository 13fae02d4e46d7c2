#include "core/tail.h"

#include "core/checks.h"
#include "core/errors.h"

namespace pk {
namespace {

bool lies_as(const Tensor& tensor, const Tensor& out) {
  if (tensor.dtype != out.dtype || tensor.shape != out.shape) return false;
  for (int axis = 0; axis < out.rank(); ++axis)
    if (out.shape[axis] > 1 && tensor.strides[axis] != out.strides[axis]) return false;
  return tensor.aligned && tensor.vector_aligned >= out.vector_aligned;
}

void check_dot(const Spmv& spmv, const Tensors& inputs, Outs outs) {
  const Tensor &out = outs[0], &dot = outs[1];
  const DType dtype = inputs[0].dtype;
  if (spmv.kind == SpmvKind::ValuesGradient || out.rank() != 1)
    throw Declined("it is no product of a vector");
  if (dtype != DType::Float32 && dtype != DType::Float64) throw Declined("it is not in float32 or float64");
  if (spmv.code) throw Declined("the matrix has generated code");
  if (spmv.epilogue.alpha.is_zero() || out.elements() == 0) throw Declined("there is nothing to multiply");
  const auto is_plain = [&](const Tensor& each) {
    return each.dtype == dtype && each.is_contiguous() && each.aligned;
  };
  for (const Tensor& input : inputs)
    if (!is_plain(input) || input.overlap != Overlap::None)
      throw Declined("an operand is not contiguous, or overlaps the result");
  if (!is_plain(out) || !is_plain(dot) || inputs.back().shape != out.shape || dot.elements() != 1)
    throw Declined("the results are not a contiguous vector and one number of its type");
}

}  // namespace

void check_tail(const Operation& operation, const Tensors& inputs, Outs outs) {
  const Epilogue& epilogue = *epilogue_of(operation);
  const Tail& tail = epilogue.tail;
  const Tensor& out = outs[0];
  const Spmv* spmv = std::get_if<Spmv>(&operation);
  if (inputs.size() < (spmv ? spmv->operands() : 2) + epilogue.has_residual + tail.inputs())
    throw ValueError(name_of(operation), ": ", inputs.size(), " inputs are too few for its tail");
  check_operands(operation, inputs, out);
  if (spmv ? tail.sums != Sums::Dot || tail.has_gradient() : tail.sums == Sums::Dot)
    throw Declined("this product has no such tail");
  if (spmv) return check_dot(*spmv, inputs, outs);

  const Conv* conv = std::get_if<Conv>(&operation);
  if (conv && conv->engine == Engine::Cudnn) throw Declined("cuDNN has no such epilogue");
  if (conv && conv->kind == ConvKind::BackwardFilter) throw Declined("a filter gradient has no channels");
  if (!is_float(inputs[0].dtype)) throw Declined("the operands are not floating");
  if (inputs[1].rank() < 2 || out.elements() == 0) throw Declined("the result has no channels");
  if (tail.has_gradient() && epilogue.activation != Activation::None)
    throw Declined("the product already has an activation");
  if (!out.aligned) throw Declined("the result is misaligned");

  const size_t count = inputs.size() - epilogue.has_residual;
  for (size_t i = epilogue.z_input(count); i < count; ++i) {
    if (inputs[i].overlap != Overlap::None) throw Declined("an operand overlaps the result");
    const bool is_mean = tail.sums == Sums::Centred && i == epilogue.mean_input(count);
    if (!is_mean && !lies_as(inputs[i], out))
      throw Declined("an operand differs from the result in type or layout");
  }
  const auto check_per_channel = [&](const Tensor& tensor) {
    if (tensor.dtype != wide_type(out.dtype) || !tensor.is_contiguous() || !tensor.aligned ||
        tensor.elements() != out.shape[channel_axis(operation, out)])
      throw Declined("the sums are not a contiguous value for each channel");
  };
  if (tail.sums == Sums::Centred) check_per_channel(inputs[epilogue.mean_input(count)]);
  if (!tail.has_sums()) return;
  check_per_channel(outs[1]), check_per_channel(outs[2]);
}

}  // namespace pk
