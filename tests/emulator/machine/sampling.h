// The counts of a whole grid, from a few of its blocks.
#pragma once

#include <functional>

#include "machine/counters.h"

namespace emulator {

// Runs the block of that number, and gives its counts alone.
using BlockCounter = std::function<std::vector<InstructionTraffic>(uint64_t number)>;

std::vector<InstructionTraffic> sample_grid(uint64_t blocks, const BlockCounter& count_block);

}  // namespace emulator
