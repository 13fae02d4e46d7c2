// A kernel as the interpreter runs it: flat code, with device functions inlined.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "ptx/types.h"

namespace emulator {

constexpr int kWarpSize = 32;
using Mask = uint32_t;  // One bit for each lane of a warp, or for each warp of a block.
constexpr Mask kAllLanes = ~Mask(0);

// Runs the statement that follows for each set bit, lowest first.
#define FOR_EACH_BIT(index, mask) \
  for (Mask rest_ = (mask), index; rest_ && (index = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

// A byte offset into a warp's register file, where a register's 32 lanes lie side by side. Constants and
// special registers have slots too, so that an instruction has one kind of operand.
using Slot = uint32_t;

// A predicate is one Mask. Types of up to 32 bits take 32 bits a lane.
enum class Width : uint8_t { predicate, narrow, wide };

constexpr Width width_of(Type type) {
  return type == Type::pred ? Width::predicate : size_of(type) == 8 ? Width::wide : Width::narrow;
}

// Shared addresses start above zero, so that a null one faults.
constexpr uint32_t kSharedBase = 1024;

// Where a state space starts among generic addresses. Global and constant addresses are generic as they are.
constexpr uint64_t kWindowBytes = uint64_t(1) << 32;
constexpr uint64_t window_of(Space space) {
  return space >= Space::shared ? (uint64_t(1) << 53) + uint64_t(space) * 2 * kWindowBytes : 0;
}

struct Address {
  int64_t offset = 0;
  Slot base = 0;
  Width base_width = Width::wide;
  Space space = Space::generic;
  bool synchronizes = false;  // volatile, or with memory-ordering semantics
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp& warp, const Instruction& instruction, Mask lanes);

constexpr Slot kAlwaysTrue = 0;

struct Instruction {
  enum class Flow : uint8_t { next, jump, stop };  // A jump's operands are the indices of its targets.

  Handler execute = nullptr;
  std::vector<Slot> operands;  // Destinations come first.
  Slot guard = kAlwaysTrue;
  Mask guard_inversion = 0;
  uint32_t option = 0;  // Its meaning is the handler's own.
  Flow flow = Flow::next;
  bool starts_block = false;
  bool ends_statement = false;  // A PTX instruction may decode to several of these, and counts at its last.
  bool tests_mbarrier = false;
  uint16_t loop_depth = 0;
  uint32_t rank = 0;  // Of a warp's divergent paths, the one at the lowest rank runs first.
  Handler wrapped = nullptr;
  std::array<Address, 2> addresses;
};

struct SourceLine {
  int number;
  std::string_view opcode, text;

  std::string tidy_text() const;
};

struct ConstantSlot {
  Slot slot;
  Width width;
  uint64_t bits;
};

struct SpecialSlot {
  Slot slot;
  uint32_t (*value)(const Warp& warp, int lane);
};

struct ParameterPlace {
  uint32_t offset, bytes;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<SourceLine> sources;  // One for each instruction.
  std::vector<ConstantSlot> constants;
  std::vector<SpecialSlot> specials;
  std::vector<ParameterPlace> parameters;
  uint32_t parameter_bytes = 0, register_bytes = 0, local_bytes = 0, static_shared_bytes = 0;
  uint32_t registers_at_launch = 0;  // For each thread, or 0 if there are no launch bounds.
  bool has_wgmma = false;
};

// Fills in each instruction's `starts_block`, `rank` and `loop_depth`.
void analyze_control_flow(std::vector<Instruction>& code);

}  // namespace emulator
