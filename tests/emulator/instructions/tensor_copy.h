// What TMA's loads, which signal an mbarrier, share with its stores.
#pragma once

#include "machine/warp.h"

namespace emulator {

BoxCopy box_copy_of(Warp& warp, const Instruction& instruction, int lane);
Handler tensor_load_handler();

}  // namespace emulator
