// Gives blocks offsets in one arena, so that blocks alive at the same time share no bytes.
#pragma once

#include <cstdint>
#include <vector>

#include "core/script.h"

namespace pk {

struct Block {
  int64_t start, end;  // Half-open.
  int64_t size;
};

struct PackOptions {
  int64_t alignment = 1;
  int64_t capacity = INT64_MAX;
  int64_t capacity_steps = 0;  // Spent only if the usual effort leaves the packing above `capacity`.
};

struct Packing {
  std::vector<int64_t> offsets;
  int64_t height = 0;
  int64_t bound = 0;  // It is proved that no packing is lower.
};

// The most bytes alive at once, which no packing can beat.
int64_t peak_bytes(const std::vector<Block>& blocks);

// The lowest packing found, which may exceed the capacity. The same arguments give the same result on any
// machine. The sizes, each with one alignment added, must sum to at most 2^62.
Packing pack_blocks(const std::vector<Block>& blocks, const PackOptions& options, const Poll& poll);

}  // namespace pk
