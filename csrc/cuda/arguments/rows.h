// The arguments of the kernels that fold or index rows.
#pragma once

#include "cuda/arguments/common.h"

namespace pk::cuda {

constexpr int kRowThreads = 256;

// How the terms of many folds are shared among threads. Each of `pieces` folds its own share.
struct Shares {
  int64_t results, terms, terms_per_piece;
  uint32_t pieces;
  uint8_t log_term_lanes;  // The threads that share one result.
  bool terms_are_inner;    // Whether neighbouring terms, rather than results, are near in memory.
};

// out = alpha * total / divisor + beta * out.
struct ReduceEnding {
  double divisor, alpha, beta;
  Combine combine;
  DType out_dtype;
};

// Each piece writes `piece_stride` after the one before.
struct ReduceArguments {
  const Halt* halt;
  const char* in;
  char* out;
  Shares shares;
  int64_t piece_stride;
  ReduceEnding ending;
  Shape kept, reduced;
  Strides in_kept, out_kept, in_reduced;
};

struct MomentsInput {
  const char* data;
  DType dtype;
  Strides kept, reduced;
};

// The first kernel leaves two doubles for each part of each result in `sums`, and the second finishes them.
struct MomentsArguments {
  const Halt* halt;
  char* sums;
  Shares shares, parts;  // For the first kernel, and for the second.
  int64_t terms;
  double share;  // Of one term in a mean.
  bool of_gradient;
  Shape kept, reduced;
  MomentsInput x, dy, centre;  // Without a gradient, the centre is x's first term.
  Strided out, second_out;
};

// An array as lines along one axis: where each starts, and the stride within one.
struct Lines {
  Strided starts;
  int64_t step;
};

constexpr int kMostRowLanes = 512;  // More would leave each too few registers.
constexpr int kHeldBytes = 64;      // What a thread holds of a row, in the type that it computes in.

// Where threads keep a row between their passes over it: see row.cuh.
enum class RowKind : uint8_t { Held, Cached, Streamed };

// How threads share the rows of softmax or a norm.
struct RowLayout {
  int64_t rows, length;
  uint8_t log_lanes;  // The threads that share one row.
  RowKind kind;
  bool is_shifted;    // Cached: the operands' rows may be aligned differently.
  int cached_chunks;  // Cached: those of one operand that a thread has room for.
  Shape shape;
};

// For the two cross-entropy kinds `second` holds the labels. The forward one writes only `loss`, and its
// `out` is the logits.
struct SoftmaxArguments {
  const Halt* halt;
  SoftmaxKind kind;
  bool labels_are_wide, smoothing_is_wide, loss_is_wide;
  const char* smoothing;  // Null if there is none.
  double divisor;         // Of the loss's gradient.
  RowLayout layout;
  Lines first, second, out, loss;  // Backward, `loss` is its gradient.
};

// Backward, a group of threads takes every `groups`-th row. `sums` gets rows that add up to the weight's
// gradient, and then as many for the bias's.
struct RowNormArguments {
  const Halt* halt;
  char* sums;
  int64_t groups, rows_of_sums;
  double epsilon, share;  // The share of one element in a mean.
  bool centres;
  DType out_dtype;  // Forward, a float32 x may give 16 bits.
  RowLayout layout;
  Lines x, weight, dy_or_bias, out;
};

constexpr int kScanBatch = 8;  // The neighbouring terms that a thread takes at once.

// Lines in several pieces take two launches. The first only leaves each piece's total in `totals`.
struct ScanArguments {
  const Halt* halt;
  char* totals;
  Shares shares;
  bool multiplies, only_totals;
  Shape shape;
  Lines in, out;
};

struct IndexList {
  int64_t count, padding_index;
  bool has_padding, is_wide;
  Shape shape;
  Strided items;
};

struct CheckIndicesArguments {
  Halt* halt;
  int64_t limit;
  uint32_t reason;
  int32_t step;
  bool wraps;
  IndexList indices;
};

}  // namespace pk::cuda
