// What the scheduler needs: shape rules, the overlap test, packing, prepared launches and their script.
#include <chrono>

#include "bindings/bindings.h"
#include "core/checks.h"
#include "core/errors.h"
#include "core/overlap.h"
#include "core/planning/packing.h"
#include "cpu/machine.h"
#include "cpu/player.h"

namespace pk::bindings {
namespace {

constexpr auto kSignalInterval = std::chrono::milliseconds(50);

Operand make_operand(const py::dtype& dtype, py::handle shape, py::handle strides, int64_t buffer,
                     int64_t offset) {
  Tensor tensor{take_dtype(dtype, "program", "a view"), take_dims(shape, "program", "a view"),
                take_dims(strides, "program", "a view")};
  for (int64_t& stride : tensor.strides) stride *= size_of(tensor.dtype);
  tensor.note_address(offset * size_of(tensor.dtype));
  return {tensor, buffer, offset * size_of(tensor.dtype)};
}

py::tuple result_of(const BoundOperation& bound, const std::vector<Operand>& operands, const Operand* out) {
  Tensors inputs;
  for (const Operand& operand : operands) inputs.push_back(operand.tensor);
  const Result result = check_call(bound.operation, inputs, out ? &out->tensor : nullptr);
  return py::make_tuple(to_tuple(result.shape), numpy_dtype(result.dtype));
}

using BlockList = std::vector<std::tuple<int64_t, int64_t, int64_t>>;

std::vector<Block> take_blocks(const BlockList& list) {
  std::vector<Block> blocks;
  for (const auto& [start, end, size] : list) blocks.push_back({start, end, size});
  return blocks;
}

using AddressPair = std::pair<int, int64_t>;

Address take_address(const AddressPair& pair) { return {pair.first, pair.second}; }

void play(const Script& script, const std::vector<py::array>& arrays) {
  if (static_cast<int>(arrays.size()) < script.blocks_needed()) throw ValueError("run: too few blocks");
  std::vector<char*> blocks;
  blocks.reserve(arrays.size());
  for (const py::array& array : arrays) blocks.push_back(static_cast<char*>(const_cast<void*>(array.data())));
  const WithoutGil without_gil;
  cpu::play(script, blocks.data(), signal_poll());
}

void pack_weights(const Launch& launch, const py::array& weights, py::array packed) {
  const WeightPacker* packer = launch.packer();
  if (!packer || packed.nbytes() != packer->packed_bytes()) throw ValueError("pack: the sizes do not match");
  packer->pack(static_cast<const char*>(weights.data()), static_cast<char*>(packed.mutable_data()));
}

void bind_script(py::module_& module) {
  py::class_<Script>(module, "Script")
      .def(py::init<>())
      .def("add_call",
           [](Script& script, std::shared_ptr<Launch> launch, const std::vector<AddressPair>& operands,
              const AddressPair& workspace, std::string label) {
             std::vector<Address> addresses;
             for (const AddressPair& operand : operands) addresses.push_back(take_address(operand));
             script.add_call(
                 {std::move(launch), std::move(addresses), take_address(workspace), std::move(label)});
           })
      .def("begin_loop", [](Script& script, int64_t rounds,
                            const AddressPair& count) { script.begin_loop(rounds, take_address(count)); })
      .def("add_exit",
           [](Script& script, const AddressPair& condition) { script.add_exit(take_address(condition)); })
      .def("end_loop",
           [](Script& script, const std::optional<std::tuple<AddressPair, py::dtype, double>>& stop) {
             std::optional<StopRule> rule;
             if (stop) {
               const auto& [address, dtype, below] = *stop;
               rule = {take_address(address), take_dtype(dtype, "until", "the view"), below};
             }
             script.end_loop(rule);
           })
      .def("play", &play);
}

}  // namespace

std::shared_ptr<Launch> prepare_operands(const Backend& backend, const Operation& operation,
                                         const std::vector<Operand>& operands,
                                         const std::vector<Operand>& outs) {
  Tensors inputs, results;
  for (const Operand& out : outs) results.push_back(out.tensor);
  for (const Operand& operand : operands) {
    Overlap overlap = operand.overlap_with(outs.at(0));
    for (size_t i = 1; i < outs.size(); ++i)
      if (operand.overlap_with(outs[i]) != Overlap::None) overlap = Overlap::Partial;
    inputs.emplace_back(operand.tensor).overlap = overlap;
  }
  return prepare(backend, operation, inputs, results);
}

Poll signal_poll() {
  return [last_look = std::chrono::steady_clock::now()]() mutable {
    if (std::chrono::steady_clock::now() - last_look < kSignalInterval) return;
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    });
    last_look = std::chrono::steady_clock::now();
  };
}

void bind_planning(py::module_& module) {
  py::class_<Operand>(module, "Operand")
      .def(py::init(&make_operand))
      .def("overlaps", [](const Operand& a, const Operand& b) { return a.overlap_with(b) != Overlap::None; });
  py::class_<Launch, std::shared_ptr<Launch>>(module, "Launch")
      .def_property_readonly("workspace_bytes", &Launch::workspace_bytes)
      .def_property_readonly("kernel", &Launch::kernel)
      .def_property_readonly(
          "packed_bytes",
          [](const Launch& launch) { return launch.packer() ? launch.packer()->packed_bytes() : 0; })
      .def_property_readonly(
          "moved_bytes",
          [](const Launch& launch) { return launch.packer() ? launch.packer()->moved_bytes() : 0; })
      .def("pack", &pack_weights);
  module.def("result_of", &result_of);
  module.def("prepare", [](const BoundOperation& bound, const std::vector<Operand>& operands,
                           const std::vector<Operand>& outs) {
    return prepare_operands(cpu::backend(), bound.operation, operands, outs);
  });
  module.def("arrays_overlap", [](const py::array& first, const py::array& second) {
    const Array a = take_array(first, "run", "an array"), b = take_array(second, "run", "an array");
    return overlap_of(a.tensor, a.address(), b.tensor, b.address()) != Overlap::None;
  });
  module.def("overlaps_itself", [](const py::array& array) {
    return overlaps_itself(take_array(array, "run", "an array").tensor);
  });
  module.def("peak_bytes", [](const BlockList& blocks) { return peak_bytes(take_blocks(blocks)); });
  module.def("pack_blocks", [](const BlockList& blocks, int64_t alignment, int64_t capacity, int64_t steps) {
    const WithoutGil without_gil;
    Packing packing = pack_blocks(take_blocks(blocks), {alignment, capacity, steps}, signal_poll());
    return std::tuple(std::move(packing.offsets), packing.height, packing.bound);
  });
  bind_script(module);
}

}  // namespace pk::bindings
