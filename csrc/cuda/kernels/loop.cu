// Counts a loop's rounds and tests its exits and its `until`, in one thread. When a test passes it halts the
// plan, so that all of the loop that is already in the stream does nothing. The loop's end lifts that halt.
// It also sets a fault aside at the start of a captured run.
#include "cuda/arguments/loop.h"
#include "cuda/primitives/memory.cuh"

namespace pk::cuda {

PK_KERNEL(loop_step, 1, LoopArguments) {
  Halt* const halt = arguments.halt;
  if (arguments.phase == LoopPhase::Resume) {
    if (is_halted(halt)) halt->unreported = halt->reason, halt->reason = Halt::kRunning;
    return;
  }
  if (arguments.phase == LoopPhase::End && halt->reason == arguments.reason) halt->reason = Halt::kRunning;
  if (arguments.phase == LoopPhase::End || is_halted(halt)) return;
  if (arguments.phase == LoopPhase::Exit) {
    if (*arguments.value) halt->reason = arguments.reason;
    return;
  }
  *arguments.count = arguments.phase == LoopPhase::Begin ? 0 : *arguments.count + 1;
  if (!arguments.value) return;
  with_type(arguments.dtype, [&](auto zero) {
    if (!(convert<double>(load<decltype(zero)>(arguments.value)) >= arguments.below))
      halt->reason = arguments.reason;
  });
}

}  // namespace pk::cuda
