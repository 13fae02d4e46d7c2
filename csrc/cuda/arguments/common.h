// The parts of kernel arguments that many kernels share. The host fills these in, and the device reads them.
// Strides are in bytes.
#pragma once

#include <cstdint>

#include "core/codes.h"

namespace pk::cuda {

constexpr int kWarp = 32;
constexpr int kChunkBytes = 16;  // The widest load or store that one thread can make.

// Division as a multiply and a shift, for dividends whose top bit is clear.
template <class Word>
struct Divisor {
  Word value, magic;
  uint32_t shift;
};

// Turns a flat index into an offset in each of several arrays. Levels are innermost first.
struct Shape {
  int rank;
  Divisor<uint64_t> sizes[kMaxRank];
};

struct Strides {
  int64_t of_level[kMaxRank];
};

struct Strided {
  char* data;
  Strides strides;
};

// A value of any element type, as its bytes.
struct alignas(8) Number {
  char bytes[16];
};

// While `reason` is not kRunning, the kernels of a plan return at once. That is how a bad index, or the end
// of a loop, stops work that is already in the stream.
struct Halt {
  enum : uint32_t { kRunning, kBadIndex, kBadLabel, kLoopEnded };  // A loop adds its depth to kLoopEnded.

  uint32_t reason;
  uint32_t unreported;  // A fault that a later launch of a caller's graph has gone on from.
  int32_t step;
  bool wraps;  // The range starts at -limit.
  int64_t index, position, limit;
};

}  // namespace pk::cuda
