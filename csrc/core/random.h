// Random numbers as a function of a key and an index, so that every device gives the same ones, and gives
// them again when a value is recomputed. The generator is SplitMix64, whose state is a counter.
#pragma once

#include <cstdint>

namespace pk {

constexpr uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// From [0, 1). The key is scrambled first, so that neighbouring keys start far apart.
constexpr float uniform_at(int64_t key, int64_t index) {
  const uint64_t bits = scrambled(scrambled(key) + static_cast<uint64_t>(index + 1) * 0x9e3779b97f4a7c15);
  return static_cast<float>(static_cast<int32_t>(bits >> 40)) * 0x1p-24f;
}

}  // namespace pk
