// What this processor has: cores, cache and instruction sets.
#pragma once

#include <string>
#include <vector>

#include "core/launch.h"

namespace pk::cpu {

// The cores that this process may run on.
int usable_cores();

// The second-level cache of one core.
int64_t l2_cache_bytes();

// Instructions that not every processor with AVX-512 or NEON has.
bool multiplies_bfloat16_pairs();
bool multiplies_int8_quads();

// The instruction sets that were built and that this processor runs, best first.
std::vector<std::string> usable_isas();

// The one in use: the best, unless PYKERNELS_ISA or `select_isa` names another.
std::string current_isa();
void select_isa(const std::string& name);

const Backend& backend();

// The lines of LLVM IR that give %$result from %$a, %$b and %$c, with the bits that the interpreter gives.
// kernels/symbol.h says how to fill them in. They may use %spare_x and %spare_y, which hold a vector each.
std::string llvm_of(Opcode opcode, DType dtype);

}  // namespace pk::cpu
