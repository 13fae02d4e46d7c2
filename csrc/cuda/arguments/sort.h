// The arguments of the sort and argmax kernels, and of the scatter that follows a sort of its indices.
#pragma once

#include "core/sort_key.h"
#include "cuda/arguments/rows.h"

namespace pk::cuda {

constexpr int kSortThreads = 512;
constexpr int kLogSortTile = 11;  // So many of the widest items fill 32 KiB of shared memory.

// What a checked index into an axis of `size` means. A negative one counts from the end, and padding is
// `size`.
struct IndexRule {
  int64_t size, padding;
  bool has_padding;

  constexpr int64_t operator()(int64_t index) const {
    return has_padding && index == padding ? size : index < 0 ? index + size : index;
  }
};

struct KeyedInput {
  Lines lines;
  SortKey key;
  int bytes;          // Of an element.
  IndexRule indices;  // If its size is not 0, the elements are indices, and this gives their keys.
};

// Sorted runs in the workspace. Each covers 1 << log_length of a line's elements, and keeps its first `kept`
// items, since no more can reach the result. A line's runs follow one another, and only its last can be
// short.
struct Runs {
  char* items;
  int log_length;
  Divisor<uint64_t> count, kept, line_items;
};

// A kernel that leaves one run a line writes the results, and not `to`.
struct SortArguments {
  const Halt* halt;
  int64_t lines, length;
  Runs from, to;
  Shape shape;
  KeyedInput in;
  Lines values, positions;
};

// Lines in several pieces take two launches. The first leaves each piece's best item in `items`.
struct ArgExtremeArguments {
  const Halt* halt;
  char* items;
  bool reads_items;
  Shares shares;
  Shape shape;
  KeyedInput in;
  Strided out;
};

// A thread has one word of one entry of the sorted indices. Entries are counted in elements.
struct ScatterArguments {
  const Halt* halt;
  const char* indices;
  const int64_t* positions;  // Null if a line has one index, which needs no sort.
  int64_t threads, count;
  IndexRule rule;
  int64_t out_step, value_step, entry_step;  // Along the indexed axis.
  int word_bytes;
  bool indices_are_wide;
  Combine combine;
  Shape shape;
  Strided out, values;
  Strides entries, ranks;
};

}  // namespace pk::cuda
