// The arguments of the sparse kernels.
#pragma once

#include "core/sparse/piece.h"
#include "cuda/arguments/common.h"

namespace pk::cuda {

constexpr int kSparseThreads = 128;
// Odd, so that threads which step through their own items in shared memory fall in different banks.
constexpr int kMergeItemsPerThread = 7;
constexpr int kMergeTileItems = kSparseThreads * kMergeItemsPerThread;

struct IntegerArray {
  char* data;
  uint8_t item_bytes;  // Those of two bytes are unsigned.
};

struct SpmvArguments {
  const Halt* halt;
  IntegerArray row_starts, indices;
  char *values, *out;
  const char* x;
  char* tile_sums;      // Two for each merge tile and vector: its first row's, and its last's.
  int64_t* tile_rows;   // The row in which each merge tile starts.
  const Piece* pieces;  // Of a structured matrix, whose `indices` and `values` are as they describe.
  const uint16_t* row_numbers;
  int64_t rows, entries, tiles, x_step, out_step;
  int64_t vectors, x_vector_step, out_vector_step;
  Divisor<uint64_t> seam_vectors;
  Number alpha, beta;
  uint8_t log_row_lanes;
  bool shares_value;  // Whether there is one value for all entries.
  bool out_is_wide;   // Whether out is of the sums' type, rather than the matrix's.
};

constexpr int kVectorsPerLane = 4;
constexpr int kMostBlockThreads = 256;

// A team of 1 << log_team lanes covers a group of vectors.
struct SpmvBlockArguments : SpmvArguments {
  Divisor<uint32_t> groups;
  int most_entries;  // Those that shared memory has room for.
  uint8_t log_team;
  bool has_seams;                 // If not, a row belongs wholly to the tile in which it ends.
  bool x_in_words, out_in_words;  // Whether a lane's vectors are neighbours that move together.
};

// out has a value for each entry, and log_row_lanes gives the lanes of each.
struct SpmvGradientArguments : SpmvArguments {
  const char* dy;
  int64_t dy_step, dy_vector_step;
};

struct GeneratedArguments {
  const Halt* halt;
  const char* x;
  char* sums;
};

struct CsrSummary {
  unsigned long long longest_row, faults;
};

// Checks a caller's indices while it copies them.
struct CsrIntakeArguments {
  IntegerArray given_starts, given_indices, row_starts, indices;
  int64_t rows, columns, entries;
  CsrSummary* summary;
};

struct CsrTileArguments {
  IntegerArray row_starts;
  int64_t* tile_rows;
  int64_t rows, tiles;
};

}  // namespace pk::cuda
