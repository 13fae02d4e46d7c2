// Elementwise expressions, and their opcodes.
#include "bindings/bindings.h"
#include "core/errors.h"
#include "core/opcodes.h"

namespace pk::bindings {
namespace {

Opcode opcode_named(const std::string& name) {
  for (const OpcodeRow& row : kOpcodes)
    if (name == row.name) return static_cast<Opcode>(&row - kOpcodes);
  throw ValueError("map: there is no opcode '", name, "'");
}

void bind_opcodes(py::module_& module) {
  py::class_<OpcodeRow>(module, "Opcode")
      .def_readonly("arity", &OpcodeRow::arity)
      .def_property_readonly("is_cheap", [](const OpcodeRow& row) { return row.trait == Trait::Cheap; })
      .def_property_readonly("is_step", [](const OpcodeRow& row) { return row.trait == Trait::Step; });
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

}  // namespace

void bind_maps(py::module_& module) {
  module.def("map", &make_map);
  bind_opcodes(module);
  module.attr("MAP_LIMITS") = py::make_tuple(kMaxMapInputs, kMaxMapInstructions, kMaxStackDepth);
}

}  // namespace pk::bindings
