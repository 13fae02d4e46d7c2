// The launch of a staged expression on the CPU.
#pragma once

#include "core/launch.h"
#include "core/staged_map.h"

namespace pk::cpu {

// Runs the units from `first` to `end`, and gives their sum if it has one. `length` is that of a row.
using StagedFunction = double (*)(char* const* pointers, int64_t first, int64_t end, int64_t length);

// `owner` keeps the machine code in memory.
LaunchPtr prepare_staged(const StagedMap& map, StagedFunction function, std::shared_ptr<void> owner,
                         int64_t length, double cycles);

}  // namespace pk::cpu
