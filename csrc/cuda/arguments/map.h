// The arguments of the map kernel.
#pragma once

#include "core/opcodes.h"
#include "cuda/arguments/common.h"

namespace pk::cuda {

constexpr int kMapThreads = 256;

struct MapOperand {
  Strided rows;
  int64_t step;  // Along a row.
  DType dtype;
  bool in_chunks;  // Whether a thread's elements can be moved as one aligned word.
};

struct MapInstruction {
  Opcode opcode;
  uint8_t input;
  Number argument;
};

struct MapArguments {
  const Halt* halt;
  int64_t chunks, row_length;
  Divisor<uint64_t> chunks_per_row;
  int instruction_count;
  Shape rows;
  MapOperand out, inputs[kMaxMapInputs];
  MapInstruction program[kMaxMapInstructions];
};

}  // namespace pk::cuda
