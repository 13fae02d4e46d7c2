#include "core/map.h"

#include "core/errors.h"
#include "core/opcodes.h"

namespace pk {
namespace {

bool takes(Opcode opcode, DType dtype) {
  return includes(row_of(opcode).domain, is_float(dtype)     ? Domain::Floats
                                         : is_complex(dtype) ? Domain::Complexes
                                                             : Domain::Integers);
}

bool can_load(DType dtype, DType input) {
  if (input == dtype || input == DType::Bool) return true;
  if (is_complex(dtype)) return input == (dtype == DType::Complex64 ? DType::Float32 : DType::Float64);
  return is_narrow(input) && dtype == DType::Float32;
}

}  // namespace

Map Map::copy_of(DType dtype) { return {dtype, {{Opcode::Load, Scalar::of(0)}}}; }

Map Map::filled(DType dtype, Scalar value) { return {dtype, {{Opcode::Constant, value}}}; }

bool Map::is_plain_copy(const Tensors& inputs, const Tensor& out) const {
  return program.size() == 1 && program[0].opcode == Opcode::Load && inputs.size() == 1 &&
         inputs[0].dtype == out.dtype;
}

void check_map(const Map& map, const Tensors& inputs) {
  int depth = 0;
  for (const Instruction& instruction : map.program) {
    const int64_t input = instruction.argument.whole;
    const bool known_input = input >= 0 && input < static_cast<int64_t>(inputs.size());
    depth -= arity_of(instruction.opcode);
    if (depth < 0 || ++depth > kMaxStackDepth || (instruction.opcode == Opcode::Load && !known_input))
      throw ValueError("map: the expression is malformed or too deep");
    if (!takes(instruction.opcode, map.dtype))
      throw TypeError("map: an instruction does not take ", map.dtype);
  }
  if (depth != 1) throw ValueError("map: the expression must leave one value, not ", depth);
  for (const Tensor& input : inputs)
    if (!can_load(map.dtype, input.dtype))
      throw TypeError("map: an input is ", input.dtype, " but the expression is ", map.dtype);
}

}  // namespace pk
