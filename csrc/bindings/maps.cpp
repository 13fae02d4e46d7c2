// Elementwise expressions, and their opcodes.
#include "bindings/bindings.h"
#include "core/errors.h"
#include "core/opcodes.h"
#include "cpu/machine.h"
#include "cpu/staged_map.h"

namespace pk::bindings {
namespace {

Opcode opcode_named(const std::string& name) {
  for (const OpcodeRow& row : kOpcodes)
    if (name == row.name) return static_cast<Opcode>(&row - kOpcodes);
  throw ValueError("map: there is no opcode '", name, "'");
}

void bind_opcodes(py::module_& module) {
  py::class_<OpcodeRow>(module, "Opcode")
      .def_readonly("enumerator", &OpcodeRow::enumerator)
      .def_readonly("arity", &OpcodeRow::arity)
      .def_property_readonly("is_cheap", [](const OpcodeRow& row) { return row.trait == Trait::Cheap; })
      .def_property_readonly("is_step", [](const OpcodeRow& row) { return row.trait >= Trait::Step; })
      .def_property_readonly("is_test", [](const OpcodeRow& row) { return row.trait == Trait::Test; });
  py::dict opcodes;
  for (OpcodeRow row : kOpcodes) opcodes[row.name] = row;
  module.attr("OPCODES") = opcodes;
}

BoundOperation make_map(const py::dtype& dtype,
                        const std::vector<std::pair<std::string, py::object>>& program) {
  Map map{take_dtype(dtype, "map", "dtype"), {}};
  for (const auto& [name, argument] : program)
    map.program.push_back({opcode_named(name), take_scalar(argument, "map", "an argument")});
  return {map};
}

StagedMap make_staged_map(int operands, int64_t units,
                          const std::optional<std::pair<py::dtype, double>>& sum) {
  if (operands > kMaxStagedOperands) throw ValueError("map: a staged one has too many operands");
  if (!sum) return {operands, units, {}};
  return {operands, units, StagedMap::Sum{take_dtype(sum->first, "map", "the sum"), sum->second}};
}

std::shared_ptr<Launch> prepare_staged(const StagedMap& map, uintptr_t address, py::object owner,
                                       int64_t length, double cycles) {
  return cpu::prepare_staged(map, reinterpret_cast<cpu::StagedFunction>(address),
                             kept_alive(std::move(owner)), length, cycles);
}

}  // namespace

void bind_maps(py::module_& module) {
  module.def("map", &make_map);
  bind_opcodes(module);
  module.def("llvm_of", [](const std::string& opcode, const py::dtype& dtype) {
    return cpu::llvm_of(opcode_named(opcode), take_dtype(dtype, "map", "dtype"));
  });
  py::class_<StagedMap>(module, "StagedMap").def(py::init(&make_staged_map));
  module.def("prepare_staged", &prepare_staged);
  module.attr("MAX_STAGED_OPERANDS") = kMaxStagedOperands;
  module.attr("MAP_LIMITS") = py::make_tuple(kMaxMapInputs, kMaxMapInstructions, kMaxStackDepth);
}

}  // namespace pk::bindings
