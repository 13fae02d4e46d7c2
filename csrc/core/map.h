// An elementwise expression.
#pragma once

#include <vector>

#include "core/tensor.h"

namespace pk {

enum class Opcode : uint8_t;  // In opcodes.h, which few files then need.

struct Instruction {
  Opcode opcode;
  Scalar argument;  // Load's input, Constant's value or Scale's factor.
};

constexpr int kMaxStackDepth = 8;

// An expression in postfix order, computed in wide_type(dtype) for each element and converted to out's type.
// Inputs are of `dtype` or bool, of a 16-bit type if that is float32, or of its parts' type if it is complex.
// They broadcast to out's shape.
struct Map {
  DType dtype;
  std::vector<Instruction> program;

  static Map copy_of(DType dtype);
  static Map filled(DType dtype, Scalar value);
  bool is_plain_copy(const Tensors& inputs, const Tensor& out) const;
};

void check_map(const Map& map, const Tensors& inputs);

}  // namespace pk
