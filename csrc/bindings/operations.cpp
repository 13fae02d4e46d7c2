// Builds Operations from Python's arguments.
#include "bindings/bindings.h"
#include "core/attention.h"
#include "core/checks.h"
#include "core/errors.h"
#include "core/sparse/generated.h"

namespace pk::bindings {
namespace {

template <class Enum, size_t Count>
Enum named(const std::string& name, const char* const (&names)[Count]) {
  for (size_t i = 0; i < Count; ++i)
    if (name == names[i]) return static_cast<Enum>(i);
  throw ValueError("unknown name '", name, "'");
}

Epilogue take_epilogue(const char* op, py::handle alpha, py::handle beta, py::handle activation,
                       py::handle out_dtype, py::handle tf32) {
  Epilogue epilogue{take_scalar(alpha, op, "alpha"), take_scalar(beta, op, "beta")};
  if (!out_dtype.is_none()) epilogue.out_dtype = take_dtype(out_dtype.cast<py::dtype>(), op, "out_dtype");
  epilogue.tf32 = py::bool_(py::reinterpret_borrow<py::object>(tf32));
  if (activation.is_none()) return epilogue;
  const std::string name = py::isinstance<py::str>(activation) ? activation.cast<std::string>() : "";
  if (name != "relu" && name != "gelu")
    throw ValueError(op, ": activation is ", shown(activation), ", but must be None, 'relu' or 'gelu'");
  epilogue.activation = name == "relu" ? Activation::Relu : Activation::Gelu;
  return epilogue;
}

Pair take_pair(py::handle value, const char* op, const char* argument) {
  if (PyUnicode_Check(value.ptr()))
    throw TypeError(op, ": ", argument, " is ", shown(value), ", but must be an int or a pair");
  if (!PySequence_Check(value.ptr())) {
    const int64_t both = take_integer(value, op, argument);
    return {both, both};
  }
  const Dims dims = take_dims(value, op, argument);
  if (dims.size() != 2) throw ValueError(op, ": ", argument, " is ", dims, ", but must be an int or a pair");
  return {dims[0], dims[1]};
}

BoundOperation make_conv(const std::string& name, py::handle stride, py::handle padding, py::handle dilation,
                         py::handle groups, py::handle result_shape, py::handle alpha, py::handle beta,
                         py::handle activation, py::handle out_dtype, py::handle tf32,
                         const std::string& engine) {
  const auto kind = named<ConvKind>(name, {"conv2d", "conv2d_backward_data", "conv2d_backward_filter"});
  const char* op = name_of(kind);
  std::optional<Dims> shape;
  if (!result_shape.is_none())
    shape = take_dims(result_shape, op, kind == ConvKind::BackwardData ? "input_shape" : "filter_shape");
  return {Conv{kind, take_pair(stride, op, "stride"), take_pair(padding, op, "padding"),
               take_pair(dilation, op, "dilation"), take_integer(groups, op, "groups"), shape,
               take_epilogue(op, alpha, beta, activation, out_dtype, tf32),
               named<Engine>(engine, {"native", "cudnn", "winograd"})}};
}

Epilogue& dense_epilogue(BoundOperation& bound) {
  Conv* conv = std::get_if<Conv>(&bound.operation);
  return conv ? conv->epilogue : std::get<Matmul>(bound.operation).epilogue;
}

BoundOperation with_scale(BoundOperation bound, double out_scale) {
  dense_epilogue(bound).has_scale = true, dense_epilogue(bound).out_scale = out_scale;
  return bound;
}

BoundOperation with_residual(BoundOperation bound) {
  dense_epilogue(bound).has_residual = true;
  return bound;
}

BoundOperation with_tail(BoundOperation bound, const std::string& gradient_of, const std::string& sums) {
  Spmv* spmv = std::get_if<Spmv>(&bound.operation);
  (spmv ? spmv->epilogue : dense_epilogue(bound)).tail = {
      named<Activation>(gradient_of, {"", "relu", "gelu"}),
      named<Sums>(sums, {"", "moments", "centred", "dot"})};
  return bound;
}

BoundOperation with_packing(BoundOperation bound) {
  Conv* conv = std::get_if<Conv>(&bound.operation);
  (conv ? conv->may_pack_weights : std::get<Matmul>(bound.operation).may_pack_weights) = true;
  return bound;
}

BoundOperation with_winograd_tile(BoundOperation bound, int tile) {
  std::get<Conv>(bound.operation).winograd_tile = tile;
  return bound;
}

BoundOperation make_max_pool(bool backward, const Pair& window, const Pair& stride, const Pair& padding,
                             const Pair& dilation) {
  const auto side = [&](int i) { return Sliding{window[i], stride[i], padding[i], dilation[i]}; };
  return {MaxPool{backward, {side(0), side(1)}}};
}

double take_real(py::handle number, const char* op, const char* argument) {
  const Scalar scalar = take_scalar(number, op, argument);
  if (scalar.imag != 0) throw TypeError(op, ": ", argument, " is ", shown(number), ", but must be real");
  return scalar.real;
}

BoundOperation make_attention(const std::string& name, py::handle causal, bool has_mask, bool has_lse,
                              py::handle scale, py::handle dropout, const std::array<py::object, 3>& betas) {
  const auto kind =
      named<AttentionKind>(name, {"attention", "attention_backward", "attention_mask_backward"});
  const char* op = name_of(kind);
  py::detail::make_caster<bool> flag;  // NumPy's bool too, but not a mask that was given in its place.
  if (!flag.load(causal, PyLong_Check(causal.ptr())))
    throw TypeError(op, ": causal is ", shown(causal), ", but must be True or False");
  Attention attention{kind, flag, has_mask, has_lse, std::nullopt, take_real(dropout, op, "dropout"), {}};
  if (!scale.is_none()) attention.scale = take_real(scale, op, "scale");
  for (size_t i = 0; i < betas.size(); ++i) attention.beta[i] = take_real(betas[i], op, "beta");
  return {attention};
}

py::list results_of(const BoundOperation& bound, const std::vector<std::pair<py::object, py::dtype>>& given) {
  const char* op = name_of(bound.operation);
  Tensors inputs;
  for (const auto& [shape, dtype] : given)
    inputs.push_back({take_dtype(dtype, op, "an operand"), take_dims(shape, op, "an operand"), {}});
  py::list results;
  for (const Result& result : attention_results(std::get<Attention>(bound.operation), inputs))
    results.append(py::make_tuple(to_tuple(result.shape), numpy_dtype(result.dtype)));
  return results;
}

}  // namespace

void bind_operations(py::module_& module) {
  py::class_<BoundOperation>(module, "Operation")
      .def("with_residual", &with_residual)
      .def("with_tail", &with_tail)
      .def("with_packing", &with_packing)
      .def("with_winograd_tile", &with_winograd_tile)
      .def("with_scale", &with_scale);

  module.def("matmul", [](py::handle alpha, py::handle beta, py::handle activation, py::handle out_dtype,
                          py::handle tf32) {
    return BoundOperation{Matmul{take_epilogue("matmul", alpha, beta, activation, out_dtype, tf32)}};
  });
  module.def("conv", &make_conv);
  module.def("spmv", [](std::shared_ptr<Sparse> matrix, std::shared_ptr<GeneratedCode> code, py::handle alpha,
                        py::handle beta) {
    return BoundOperation{Spmv{std::move(matrix),
                               take_epilogue("spmv", alpha, beta, py::none(), py::none(), Py_False),
                               std::move(code)}};
  });
  module.def("spmv_on_pattern",
             [](std::shared_ptr<Sparse> pattern, bool gradient, py::handle alpha, py::handle beta) {
               return BoundOperation{Spmv{
                   std::move(pattern), take_epilogue("spmv", alpha, beta, py::none(), py::none(), Py_False),
                   nullptr, gradient ? SpmvKind::ValuesGradient : SpmvKind::Given}};
             });
  module.def(
      "reduce",
      [](const std::string& name, double alpha, double beta) {
        return BoundOperation{
            Reduce{named<ReduceKind>(name, {"sum", "mean", "max", "min", "prod"}), alpha, beta}};
      },
      py::arg("name"), py::arg("alpha") = 1.0, py::arg("beta") = 0.0);
  module.def("moments", [] { return BoundOperation{Moments{}}; });
  module.def("max_pool", &make_max_pool);
  module.def("uniform", [] { return BoundOperation{Uniform{}}; });
  module.def("dropout_mask", [](double chance) { return BoundOperation{DropoutMask{chance}}; });
  module.def("attention", &make_attention);
  module.def("results_of", &results_of);
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  module.def("softmax", [](const std::string& name) {
    return BoundOperation{
        Softmax{named<SoftmaxKind>(name, {"log_softmax", "log_softmax_backward", "cross_entropy",
                                          "cross_entropy_backward", "softmax", "softmax_backward"})}};
  });
  module.def("row_norm", [](bool centres, bool backward, double epsilon) {
    return BoundOperation{RowNorm{centres, backward, epsilon}};
  });
  module.def("scan", [](int axis, bool multiplies) { return BoundOperation{Scan{axis, multiplies}}; });
  module.def("sort", [](int axis, bool descending) { return BoundOperation{Sort{axis, descending}}; });
  module.def("arg_extreme", [](int axis, bool largest) { return BoundOperation{ArgExtreme{axis, largest}}; });
  module.def("gather", [](int axis, bool wraps) { return BoundOperation{Gather{axis, wraps}}; });
  module.def("scatter", [](int axis, bool wraps, const std::string& combine) {
    return BoundOperation{
        Scatter{axis, wraps, named<Combine>(combine, {"assign", "add", "max", "min", "mul"})}};
  });
  module.def(
      "take_rows",
      [](bool backward, std::optional<int64_t> padding_index, double beta) {
        return BoundOperation{TakeRows{backward, padding_index, beta}};
      },
      py::arg("backward"), py::arg("padding_index"), py::arg("beta") = 0.0);
  module.def("round_copy", [](bool writes) { return BoundOperation{RoundCopy{writes}}; });
  module.def("reserve", [] { return BoundOperation{Reserve{}}; });
  module.attr("MAX_ROUND_AXES") = kMaxRoundAxes;
  module.def("check_scalar",
             [](const char* op, const char* argument, py::handle value, const py::dtype& dtype) {
               check_scalar(op, argument, take_scalar(value, op, argument), take_dtype(dtype, op, "dtype"));
             });
}

}  // namespace pk::bindings
