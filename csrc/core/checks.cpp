#include "core/checks.h"

#include <cmath>
#include <limits>

#include "core/errors.h"

namespace pk {
namespace {

// Keeps every product of a geometry value and a size far inside 64 bits.
constexpr int64_t kMaxGeometry = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxPhases = 1 << 12;  // A data gradient prepares a contraction for each.

void check_same_type(const char* op, const char* name, DType dtype, const char* other_name, DType other) {
  if (dtype != other)
    throw TypeError(op, ": ", name, " is ", dtype, " but ", other_name, " is ", other,
                    "; convert one so that they match");
}

void check_types(const char* op, const Tensors& inputs, const char* first, const char* second,
                 const Epilogue& epilogue, bool takes_int8) {
  const DType dtype = inputs.at(0).dtype;
  check_same_type(op, first, dtype, second, inputs.at(1).dtype);
  if (!is_float(dtype) && !(takes_int8 && dtype == DType::Int8))
    throw TypeError(op, ": ", first, " and ", second, " are ", dtype, ", but must be ",
                    takes_int8 ? "int8, " : "", "float16, bfloat16, float32 or float64");
  if (epilogue.has_scale && (dtype != DType::Int8 || inputs.size() < 3))
    throw TypeError(op, ": only int8 operands take a scale");
  const DType wide = epilogue.has_scale ? DType::Float32 : wide_type(dtype);
  for (size_t i = 2; i < inputs.size(); ++i) {
    if (inputs[i].dtype == wide) continue;
    if (is_float(dtype)) check_same_type(op, first, dtype, "bias", inputs[i].dtype);
    if (!is_float(dtype))
      throw TypeError(op, ": ", i == epilogue.bias_input() ? "bias" : "scale", " is ", inputs[i].dtype,
                      ", but with int8 operands it must be ", wide);
  }
  if (wide == DType::Int32 && epilogue.activation == Activation::Gelu)
    throw TypeError(op, ": activation is 'gelu', but int8 operands give int32, which takes only 'relu'");
}

void check_bias(const char* op, const Tensors& inputs, int64_t count, const char* unit) {
  for (size_t i = 2; i < inputs.size(); ++i)
    if (inputs[i].shape != Dims{count})
      throw ValueError(op, ": bias is ", inputs[i].shape, ", but must be ", Dims{count}, ": one value per ",
                       unit);
}

Result check_matmul(const Matmul& matmul, const Tensors& inputs) {
  check_types("matmul", inputs, "a", "b", matmul.epilogue, true);
  const Dims &a = inputs[0].shape, &b = inputs[1].shape;
  if (a.empty() || b.empty())
    throw ValueError("matmul: a is ", a, " and b is ", b, ", but each needs at least one dimension");
  const int64_t b_rows = b[std::max(0, b.size() - 2)];
  if (a.back() != b_rows)
    throw ValueError("matmul: a is ", a, " and b is ", b, ", but a's ", a.back(), " columns must match b's ",
                     b_rows, " rows");
  Dims shape;
  for (int from_end = std::max(a.size(), b.size()); from_end > 2; --from_end) {
    const int64_t in_a = from_end <= a.size() ? a[a.size() - from_end] : 1;
    const int64_t in_b = from_end <= b.size() ? b[b.size() - from_end] : 1;
    if (in_a != in_b && in_a != 1 && in_b != 1)
      throw ValueError("matmul: a is ", a, " and b is ", b, ", whose batch sizes ", in_a, " and ", in_b,
                       " do not broadcast");
    shape.push_back(in_a == 1 ? in_b : in_a);
  }
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b.back());
  check_bias("matmul", inputs, b.size() > 1 ? b.back() : 1, "column");
  return {inputs[0].dtype, shape};
}

struct Named {
  const char* name;
  const Dims& shape;
};

std::ostream& operator<<(std::ostream& stream, const Named& array) {
  return stream << array.name << " is " << array.shape;
}

std::string describe(const Pair& pair) {
  return pair[0] == pair[1] ? text(pair[0]) : text(Dims{pair[0], pair[1]});
}

void check_geometry(const Conv& conv) {
  const auto check_range = [&](const char* name, const Pair& pair, int64_t least) {
    if (std::min(pair[0], pair[1]) < least || std::max(pair[0], pair[1]) > kMaxGeometry)
      throw ValueError(name_of(conv.kind), ": ", name, " is ", describe(pair), ", but must be from ", least,
                       " to ", kMaxGeometry);
  };
  check_range("stride", conv.stride, 1);
  check_range("padding", conv.padding, 0);
  check_range("dilation", conv.dilation, 1);
  check_range("groups", {conv.groups, conv.groups}, 1);
}

void check_four_dimensions(const char* op, const Named& array, const char* meaning) {
  if (array.shape.size() != 4) throw ValueError(op, ": ", array, ", but needs the four dimensions ", meaning);
  for (int64_t size : array.shape)
    if (size < 0) throw ValueError(op, ": ", array, ", but no size may be negative");
}

// The shape of the forward convolution of x and w.
Dims convolved_shape(const Conv& conv, const Named& x, const Named& w) {
  const char* op = name_of(conv.kind);
  check_four_dimensions(op, x, "(batch, channels, height, width)");
  check_four_dimensions(op, w, "(out channels, channels / groups, height, width)");
  if (x.shape[1] % conv.groups != 0 || x.shape[1] / conv.groups != w.shape[1])
    throw ValueError(op, ": ", x, " and ", w, ", but the image's ", x.shape[1],
                     " channels must be the filter's ", w.shape[1], " times groups=", conv.groups);
  if (w.shape[0] % conv.groups != 0)
    throw ValueError(op, ": ", w, ", but its ", w.shape[0],
                     " filters must be a multiple of groups=", conv.groups);
  Dims shape{x.shape[0], w.shape[0]};
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t size = x.shape[2 + axis], taps = w.shape[2 + axis];
    if (taps > kMaxGeometry) throw ValueError(op, ": ", w, ", but a side may be at most ", kMaxGeometry);
    const int64_t room = size + 2 * conv.padding[axis] - (conv.dilation[axis] * (taps - 1) + 1);
    if (room < 0 && size > 0)
      throw ValueError(op, ": ", x, " and ", w, ", but with dilation ", describe(conv.dilation),
                       " and padding ", describe(conv.padding), " the filter is larger than the image");
    shape.push_back(room < 0 ? 0 : room / conv.stride[axis] + 1);
  }
  return shape;
}

Result check_conv(const Conv& conv, const Tensors& inputs, const Tensor* out) {
  const char* op = name_of(conv.kind);
  check_geometry(conv);
  if (conv.kind == ConvKind::Forward) {
    check_types(op, inputs, "x", "w", conv.epilogue, true);
    if (inputs[0].dtype == DType::Int8 && conv.engine == Engine::Cudnn)
      throw TypeError(op, ": x and w are int8, which engine='cudnn' does not take; use engine='native'");
    const Dims shape = convolved_shape(conv, {"x", inputs[0].shape}, {"w", inputs[1].shape});
    check_bias(op, inputs, shape[1], "output channel");
    return {inputs[0].dtype, shape};
  }
  const bool for_data = conv.kind == ConvKind::BackwardData;
  const char* shape_argument = for_data ? "input_shape" : "filter_shape";
  check_types(op, inputs, "dy", for_data ? "w" : "x", conv.epilogue, false);
  if (!conv.result_shape && !out) throw ValueError(op, ": give out or ", shape_argument);
  const Named result{conv.result_shape ? shape_argument : "out",
                     conv.result_shape ? *conv.result_shape : out->shape};
  const Named x = for_data ? result : Named{"x", inputs[1].shape};
  const Named w = for_data ? Named{"w", inputs[1].shape} : result;
  const Dims needed = convolved_shape(conv, x, w);
  if (for_data && std::min(conv.stride[0], x.shape[2]) * std::min(conv.stride[1], x.shape[3]) > kMaxPhases)
    throw ValueError(op, ": stride is ", describe(conv.stride),
                     ", but the limit for the product of its two sides is ", kMaxPhases);
  if (needed != inputs[0].shape)
    throw ValueError(op, ": ", x, " and ", w, ", which with stride ", describe(conv.stride), ", padding ",
                     describe(conv.padding), " and dilation ", describe(conv.dilation), " need dy of ",
                     needed, ", but dy is ", inputs[0].shape);
  return {inputs[0].dtype, result.shape};
}

Result check_spmv(const Spmv& spmv, const Tensors& inputs) {
  const Sparse& matrix = *spmv.matrix;
  const Dims size{matrix.rows(), matrix.columns()}, entries{matrix.entries()};
  if (inputs.size() != spmv.operands())
    throw ValueError("spmv: it takes ", spmv.operands(), " inputs, not ", inputs.size());
  const Tensor& x = inputs[spmv.kind == SpmvKind::ValuesGradient];
  check_same_type("spmv", "A", matrix.dtype(), "x", x.dtype);
  if (x.rank() < 1 || x.rank() > 2 || x.shape[0] != matrix.columns())
    throw ValueError("spmv: A is ", size, ", so x must be (", matrix.columns(), ",) or (", matrix.columns(),
                     ", k), but x is ", x.shape);
  Dims shape = x.shape;
  shape[0] = matrix.rows();
  if (spmv.kind == SpmvKind::Given) {
    check_same_type("spmv", "A", matrix.dtype(), "values", inputs[1].dtype);
    if (inputs[1].shape != entries)
      throw ValueError("spmv: A has ", matrix.entries(), " stored entries, so values must be ", entries,
                       ", but values is ", inputs[1].shape);
  }
  if (spmv.kind != SpmvKind::ValuesGradient) return {x.dtype, shape};
  check_same_type("spmv", "A", matrix.dtype(), "dy", inputs[0].dtype);
  if (!is_float(x.dtype)) throw TypeError("spmv: values of ", x.dtype, " have no gradient");
  if (inputs[0].shape != shape)
    throw ValueError("spmv: dy is ", inputs[0].shape, ", but the product is ", shape);
  return {x.dtype, entries};
}

// 16-bit operands may keep their float32 sums, and scaled sums may be quantized again.
DType result_type(const char* op, DType operands, const Epilogue& epilogue, const Tensor* out) {
  const DType usual = epilogue.has_scale ? DType::Float32 : operands == DType::Int8 ? DType::Int32 : operands;
  const DType other =
      epilogue.has_scale ? (epilogue.beta.is_zero() ? DType::Int8 : usual) : wide_type(operands);
  const DType wanted = epilogue.out_dtype.value_or(out ? out->dtype : usual);
  if (wanted == usual || wanted == other) return wanted;
  throw TypeError(op, ": ", epilogue.out_dtype ? "out_dtype" : "out", " is ", wanted, ", but ", operands,
                  " operands give ", usual, is_narrow(operands) ? " or float32" : "");
}

bool takes(const Reduce& reduce, DType dtype) {
  const bool is_sum = reduce.kind == ReduceKind::Sum || reduce.kind == ReduceKind::Mean;
  if (reduce.alpha != 1 || reduce.beta != 0) return is_float(dtype) && is_sum;
  return is_float(dtype) || (is_integer(dtype) && reduce.kind != ReduceKind::Mean) ||
         (is_sum || reduce.kind == ReduceKind::Prod ? is_complex(dtype) : dtype == DType::Bool);
}

bool takes(const Operation& operation, DType dtype) {
  const bool is_real = is_float(dtype) || is_integer(dtype);
  return std::visit(
      Overloaded{
          [&](const Reduce& reduce) { return takes(reduce, dtype); },
          [&](const TakeRows& take) { return is_float(dtype) || !take.backward; },
          [&](const Scatter& scatter) {
            const bool is_arithmetic = scatter.combine == Combine::Add || scatter.combine == Combine::Mul;
            return is_real || scatter.combine == Combine::Assign || (is_arithmetic && is_complex(dtype));
          },
          [&](const Scan&) { return is_real || is_complex(dtype); },
          [&](const Sort&) { return !is_complex(dtype); },
          [&](const ArgExtreme&) { return dtype == DType::Int64; }, [](const Gather&) { return true; },
          [](const RoundCopy&) { return true; }, [&](const DropoutMask&) { return dtype == DType::Bool; },
          [&](const auto&) { return is_float(dtype); }},
      operation);
}

bool overflows(double value, DType dtype) {
  const float single = dtype == DType::Float64 || dtype == DType::Complex128 ? 0 : static_cast<float>(value);
  const float stored = dtype == DType::Float16    ? Float16::nearest(single).widened()
                       : dtype == DType::BFloat16 ? BFloat16::nearest(single).widened()
                                                  : single;
  return std::isfinite(value) && std::isinf(stored);
}

}  // namespace

void check_scalar(const char* op, const char* argument, const Scalar& scalar, DType dtype) {
  if (scalar.imag != 0 && !is_complex(dtype))
    throw TypeError(op, ": ", argument, " is complex, but the data is ", dtype, "; convert the data first");
  if (is_float(dtype) || is_complex(dtype)) {
    for (double part : {scalar.real, scalar.imag})
      if (overflows(part, dtype))
        throw ValueError(op, ": ", argument, " is ", part, ", which does not fit ", dtype);
    return;
  }
  const int64_t most = dtype == DType::Bool    ? 1
                       : dtype == DType::Int8  ? INT8_MAX
                       : dtype == DType::Int32 ? INT32_MAX
                                               : INT64_MAX;
  const int64_t least = dtype == DType::Bool ? 0 : -most - 1;
  if (!scalar.is_whole || scalar.whole < least || scalar.whole > most)
    throw ValueError(op, ": ", argument, " is ", scalar.real, ", but must be a whole number that fits ",
                     dtype, scalar.is_whole ? "" : "; convert the data to a floating type first");
}

Result check_call(const Operation& operation, const Tensors& inputs, const Tensor* out) {
  Result result = std::visit(Overloaded{[&](const Matmul& matmul) { return check_matmul(matmul, inputs); },
                                        [&](const Conv& conv) { return check_conv(conv, inputs, out); },
                                        [&](const Spmv& spmv) { return check_spmv(spmv, inputs); },
                                        [](const auto&) -> Result {
                                          throw std::logic_error("only the scheduler has this op's rule");
                                        }},
                             operation);
  const char* op = name_of(operation);
  const Epilogue& epilogue = *epilogue_of(operation);
  const DType factors = epilogue.has_scale ? DType::Float32 : wide_type(result.dtype);
  check_scalar(op, "alpha", epilogue.alpha, factors);
  check_scalar(op, "beta", epilogue.beta, factors);
  result.dtype = result_type(op, result.dtype, epilogue, out);
  if (!out) {
    if (!epilogue.beta.is_zero()) throw ValueError(op, ": beta is not 0, so give the out that it scales");
    return result;
  }
  check_same_type(op, "the result", result.dtype, "out", out->dtype);
  if (out->shape != result.shape)
    throw ValueError(op, ": out is ", out->shape, ", but the result is ", result.shape);
  return result;
}

void check_operands(const Operation& operation, const Tensors& inputs, const Tensor& out) {
  if (const Epilogue* epilogue = epilogue_of(operation)) {
    const size_t later = epilogue->has_residual + epilogue->tail.inputs();
    later ? check_call(operation, Tensors(inputs.begin(), inputs.end() - later), &out)
          : check_call(operation, inputs, &out);
    if (epilogue->has_residual && (inputs.back().shape != out.shape || inputs.back().dtype != out.dtype))
      throw ValueError(name_of(operation), ": the residual must have out's shape and type");
  } else if (const Map* map = std::get_if<Map>(&operation)) {
    check_map(*map, inputs);
  } else if (!takes(operation, out.dtype)) {
    throw TypeError(name_of(operation), ": it does not take ", out.dtype);
  }
}

}  // namespace pk
