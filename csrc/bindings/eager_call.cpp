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
  return std::holds_alternative<Matmul>(operation) ? matmul[index] : index ? "values" : "x";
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

void call_several(const BoundOperation& bound, const py::dict& named) {
  const char* op = name_of(bound.operation);
  std::vector<Array> operands;
  for (const auto& [name, array] : named) {
    const char* argument = PyUnicode_AsUTF8(name.ptr());
    operands.push_back(take_array(as_array(array, op, argument), op, argument));
  }
  std::vector<const Array*> arrays;
  std::vector<char*> pointers;
  for (const Array& operand : operands) arrays.push_back(&operand), pointers.push_back(operand.data);
  const auto [inputs, outs] = inputs_and_outs(bound.operation, arrays);
  run_without_gil(op, *prepare(cpu::backend(), bound.operation, inputs, outs), pointers.data());
}

py::array view_memory(py::handle owner, uintptr_t address, const py::dtype& dtype,
                      std::vector<py::ssize_t> shape, std::vector<py::ssize_t> steps, int64_t stride_unit) {
  for (py::ssize_t& step : steps) step *= stride_unit;
  return py::array(dtype, std::move(shape), std::move(steps), reinterpret_cast<void*>(address), owner);
}

}  // namespace

std::pair<Tensors, Tensors> inputs_and_outs(const Operation& operation,
                                            const std::vector<const Array*>& arrays) {
  const size_t first_out = arrays.size() - result_count(operation);
  Tensors inputs, outs;
  for (size_t i = 0; i < arrays.size(); ++i) {
    Tensor& tensor = (i < first_out ? inputs : outs).emplace_back(arrays[i]->tensor);
    tensor.overlap = Overlap::None;
    for (size_t j = std::max(i + 1, first_out); j < arrays.size(); ++j) {
      const Overlap overlap =
          overlap_of(tensor, arrays[i]->address(), arrays[j]->tensor, arrays[j]->address());
      if (overlap == Overlap::None) continue;
      if (i >= first_out)
        throw ValueError(name_of(operation), ": ", result_name(operation, i - first_out), " and ",
                         result_name(operation, j - first_out), " overlap, but both are written");
      tensor.overlap = j == first_out ? overlap : Overlap::Partial;
    }
  }
  return {std::move(inputs), std::move(outs)};
}

bool gives_channels_last(const Operation& operation, const Tensors& inputs) {
  return std::holds_alternative<Conv>(operation) &&
         (is_channels_last(inputs[0]) || is_channels_last(inputs[1]));
}

void bind_eager_call(py::module_& module) {
  module.def("call", &call);
  module.def("call_several", &call_several);
  module.def("view_memory", &view_memory);
}

}  // namespace pk::bindings
