// An eager call: describe the arrays, prepare unless this operation was lately prepared for them, and launch.
#include <cstdlib>

#include "bindings/bindings.h"
#include "core/checks.h"
#include "core/errors.h"
#include "core/launch.h"
#include "core/overlap.h"
#include "cpu/machine.h"
#include "cpu/thread_pool.h"

namespace pk::bindings {
namespace {

constexpr int kMaxInputs = 3;

const char* input_name(const Operation& operation, size_t index) {
  constexpr const char* matmul[] = {"a", "b", "bias"};
  constexpr const char* convs[][kMaxInputs] = {{"x", "w", "bias"}, {"dy", "w", "bias"}, {"dy", "x", "bias"}};
  if (const Conv* conv = std::get_if<Conv>(&operation)) return convs[static_cast<int>(conv->kind)][index];
  return std::holds_alternative<Matmul>(operation) ? matmul[index] : "x";
}

bool is_channels_last(const Tensor& image) {
  const auto outside_channels = [&](int axis) {
    return image.shape[axis] > 1 && std::abs(image.strides[axis]) > std::abs(image.strides[1]);
  };
  return image.shape[1] > 1 && (outside_channels(2) || outside_channels(3));
}

Tensors copies_of(const Tensor* const* tensors, int count) {
  Tensors copies;
  copies.reserve(count);
  for (int i = 0; i < count; ++i) copies.push_back(*tensors[i]);
  return copies;
}

py::array new_result(const Operation& operation, const Tensors& inputs) {
  const Result result = check_call(operation, inputs, nullptr);
  const Dims& size = result.shape;
  if (!gives_channels_last(operation, inputs)) return new_array(numpy_dtype(result.dtype), size);
  return new_array(numpy_dtype(result.dtype), {size[0], size[2], size[3], size[1]})
      .attr("transpose")(0, 3, 1, 2);
}

py::array as_array(py::handle object, const char* op, const char* argument) {
  if (!py::isinstance<py::array>(object)) throw TypeError(op, ": ", argument, " is no array");
  return py::reinterpret_borrow<py::array>(object);
}

void run_without_gil(const char* op, const Launch& launch, char* const* pointers) {
  const WithoutGil without_gil;
  const int64_t bytes = round_up(launch.workspace_bytes(), kWorkspaceAlignment);
  const std::unique_ptr<void, void (*)(void*)> workspace(
      bytes ? std::aligned_alloc(kWorkspaceAlignment, bytes) : nullptr, std::free);
  if (bytes && !workspace) throw MemoryError(op, ": could not allocate ", bytes, " bytes of workspace");
  launch.run(pointers, static_cast<char*>(workspace.get()), {});
}

py::array call(const BoundOperation& bound, const py::tuple& arrays, py::handle given_out) {
  const Operation& operation = bound.operation;
  const char* op = name_of(operation);
  const int count = static_cast<int>(arrays.size());
  if (!epilogue_of(operation) || count > kMaxInputs) throw ValueError(op, ": not an eager call");
  Array operands[kMaxInputs + 1];
  const Tensor* tensors[kMaxInputs + 1];
  char* pointers[kMaxInputs + 1];
  const auto take = [&](int i, const py::array& array, const char* argument) {
    operands[i] = take_array(array, op, argument);
    tensors[i] = &operands[i].tensor, pointers[i] = operands[i].data;
  };
  for (int i = 0; i < count; ++i)
    take(i, as_array(PyTuple_GET_ITEM(arrays.ptr(), i), op, input_name(operation, i)),
         input_name(operation, i));
  const py::array result =
      given_out.is_none() ? new_result(operation, copies_of(tensors, count)) : as_array(given_out, op, "out");
  if (!result.writeable()) throw ValueError(op, ": out is read-only");
  take(count, result, "out");
  const Array& out = operands[count];
  for (int i = 0; i < count && !given_out.is_none(); ++i)
    operands[i].tensor.overlap = overlap_of(*tensors[i], operands[i].address(), out.tensor, out.address());

  const RecentLaunches::Key key{&cpu::backend(), cpu::thread_count(), count + 1, tensors};
  std::shared_ptr<const Launch> launch = bound.recent.find(key);
  if (!launch)
    bound.recent.add(key, launch = prepare(cpu::backend(), operation, copies_of(tensors, count), out.tensor));

  run_without_gil(op, *launch, pointers);
  return result;
}

py::array view_memory(py::handle owner, uintptr_t address, const py::dtype& dtype,
                      std::vector<py::ssize_t> shape, std::vector<py::ssize_t> steps, int64_t stride_unit) {
  for (py::ssize_t& step : steps) step *= stride_unit;
  return py::array(dtype, std::move(shape), std::move(steps), reinterpret_cast<void*>(address), owner);
}

}  // namespace

bool gives_channels_last(const Operation& operation, const Tensors& inputs) {
  return std::holds_alternative<Conv>(operation) &&
         (is_channels_last(inputs[0]) || is_channels_last(inputs[1]));
}

void bind_eager_call(py::module_& module) {
  module.def("call", &call);
  module.def("view_memory", &view_memory);
}

}  // namespace pk::bindings
