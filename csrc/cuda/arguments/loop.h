// The arguments of the kernel that steers a plan's loops.
#pragma once

#include "cuda/arguments/common.h"

namespace pk::cuda {

enum class LoopPhase : uint8_t { Begin, Exit, EndRound, End, Resume };

struct LoopArguments {
  Halt* halt;  // Null if nothing in the plan can stop early.
  int64_t* count;
  const char* value;  // The bool of an exit, or what `until` tests at the end of a round. Otherwise null.
  double below;
  uint32_t reason;
  LoopPhase phase;
  DType dtype;
};

}  // namespace pk::cuda
