// The instructions of an elementwise expression, each as a plain vector loop.
#pragma once

#include "core/opcodes.h"
#include "core/operation.h"
#include "cpu/thread_pool.h"

namespace pk::cpu::PK_ISA {

constexpr int64_t kMapTileBytes = 2048;

// `to` may be an operand, but never overlaps one in part. `number` is the instruction's argument.
template <class T>
using StepFunction = void (*)(int64_t count, T* to, const T* a, const T* b, const T* c, T number);

// Which operand is one value, to be used for every element.
enum class Single { Neither, First, Second };

// Load copies its operand. Null if the opcode has no form for that Single.
template <class T>
StepFunction<T> step_function(Opcode opcode, Single single = Single::Neither);

inline int map_threads(const Map& map, int64_t bytes) {
  return threads_worth(bytes / 32.0 * (map.program.size() + 1));
}

}  // namespace pk::cpu::PK_ISA
