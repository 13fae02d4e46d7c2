// What a call computes, apart from its arrays. Every back end implements each of these.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "core/map.h"
#include "core/sliding.h"
#include "core/sparse/sparse.h"
#include "core/tensor.h"

namespace pk {

enum class Sums : uint8_t { None, Moments, Centred, Dot };

// What follows a product in training, and is done while its result is at hand. A back end may throw Declined.
//   The activation's gradient: out is multiplied by the slope at z.
//   Moments of out as it is stored, or its centred sums against x and a mean, for each channel. They are two
//   more results, and are contiguous, as the mean is.
// z, x and the mean follow the bias. z and x have out's shape, type and strides.
// A sparse product has one tail of its own: a second result, which is out's dot product with a last input.
struct Tail {
  Activation gradient_of = Activation::None;
  Sums sums = Sums::None;

  bool has_gradient() const { return gradient_of != Activation::None; }
  bool has_sums() const { return sums != Sums::None; }
  bool exists() const { return has_gradient() || has_sums(); }
  size_t inputs() const { return has_gradient() + 2 * (sums == Sums::Centred) + (sums == Sums::Dot); }
};

// out = activation(alpha * result + beta * out + bias). The bias, if any, follows the operands.
struct Epilogue {
  Scalar alpha = Scalar::of(1), beta = Scalar::of(0);
  Activation activation = Activation::None;
  std::optional<DType> out_dtype = std::nullopt;
  bool tf32 = false;
  // Beta scales a last input, of out's shape and type, rather than out. A back end is not given that input.
  bool has_residual = false;
  // For int8 operands. A third input, before the bias, scales each channel's sums to float32, and the rest is
  // done in that type. If out is int8, it gets the result times out_scale, as Opcode::Quantize rounds it.
  bool has_scale = false;
  double out_scale = 1;
  Tail tail = {};

  size_t bias_input() const { return has_scale ? 3 : 2; }
  // These take the count of a back end's inputs.
  bool has_bias(size_t inputs) const { return z_input(inputs) > bias_input(); }
  size_t z_input(size_t inputs) const { return inputs - tail.inputs(); }
  size_t x_input(size_t inputs) const { return inputs - 2; }
  size_t mean_input(size_t inputs) const { return inputs - 1; }
};

struct Matmul {  // Inputs: a, b.
  Epilogue epilogue;
  bool may_pack_weights = false;  // See Launch::packer.
};

enum class ConvKind : uint8_t { Forward, BackwardData, BackwardFilter };
// Winograd only allows that algorithm. Where it does not apply or pay, the native kernel runs.
enum class Engine : uint8_t { Native, Cudnn, Winograd };
using Pair = std::array<int64_t, 2>;

struct Conv {  // Inputs: x, w (forward); dy, w (data gradient); dy, x (filter gradient).
  ConvKind kind;
  Pair stride, padding, dilation;
  int64_t groups;
  std::optional<Dims> result_shape;  // A gradient's shape does not follow from its inputs.
  Epilogue epilogue;
  Engine engine = Engine::Native;
  // The result must not reach out once the plan has halted. Our own kernels see to that in any case.
  bool guard_out = false;
  bool may_pack_weights = false;  // See Launch::packer.
  int winograd_tile = 0;          // With 2 or 4, tests reach that tile on work that is too small to repay it.
};

class GeneratedCode;

enum class SpmvKind : uint8_t { Stored, Given, ValuesGradient };

// x and dy are vectors, or one vector a column.
//   Stored:          x gives the product, with the matrix's own values.
//   Given:           x and a value for each entry, in the order of compressed rows, give the product.
//   ValuesGradient:  dy and x give, for each entry (i, j), the dot product of dy[i] and x[j].
struct Spmv {
  std::shared_ptr<const Sparse> matrix;  // Unless its values are used, this is what Sparse::pattern gave.
  Epilogue epilogue;
  std::shared_ptr<const GeneratedCode> code;  // Compiled for this matrix, on its device. It may be null.
  SpmvKind kind = SpmvKind::Stored;

  size_t operands() const { return kind == SpmvKind::Stored ? 1 : 2; }
  size_t out_at() const { return operands() + epilogue.tail.inputs(); }  // Among a launch's pointers.
};

struct Reduce {  // out has the input's rank, and size 1 on the reduced axes. It is float32 or in's type.
  ReduceKind kind;
  double alpha = 1, beta = 0;  // Only for a sum or mean of real floats.
};

// Two results of one shape, which are sums over the axes on which that has size 1. They are float64 if the
// inputs are, and else float32.
//   Of x:               the mean and the biased variance.
//   Of x, dy and mean:  the sums of dy and of dy * (x - mean), which normalization's gradient needs.
struct Moments {};

// The largest element of each window of x, which is NCHW. Backward it also takes dy, and adds each element of
// that to where the largest was. The first of equals counts, and NaN is the largest.
struct MaxPool {
  bool backward;
  std::array<Sliding, 2> sides;
};

struct Uniform {};  // Fills a float32 vector from [0, 1), as a function of an int64 key.

// Bools that are false with this chance, as a function of an int64 key. Attention's dropout has the same
// ones.
struct DropoutMask {
  double chance;
};

enum class AttentionKind : uint8_t { Forward, Backward, MaskBackward };

// softmax(scale * q k' + mask) v. There is a key, for DropoutMask's bools, if dropout is not 0.
//   Forward:       q, k, v, mask and key give y and lse.
//   Backward:      dy, q, k, v, y, lse, mask and key give the gradients of q, k and v.
//   MaskBackward:  the same give that of a float mask, summed over the axes on which it has size 1.
struct Attention {
  AttentionKind kind;
  bool causal, has_mask, has_lse;
  std::optional<double> scale;
  double dropout;
  std::array<double, 3> beta;  // One for each gradient.

  size_t mask_input() const { return kind == AttentionKind::Forward ? 3 : 6; }
};

struct Softmax {  // Along the last axis.
  SoftmaxKind kind;
};

// Layer norm along the last axis, or RMS norm if it does not centre. Only layer norm has a bias.
//   Forward:   x, weight and bias give y.
//   Backward:  dy, x and weight give the gradients of x, weight and bias. It finds x's statistics again.
struct RowNorm {
  bool centres, backward;
  double epsilon;
};

struct Scan {  // Running sums or products.
  int axis;
  bool multiplies;
};

// Two results: as many of the first values as they have room for, and their int64 positions. It is stable,
// and NaN is the largest.
struct Sort {
  int axis;
  bool descending;
};

struct ArgExtreme {  // The int64 position of the first NaN, or else of the first largest or smallest.
  int axis;
  bool largest;
};

// Inputs: x, and indices into `axis`, which broadcast along the others. With `wraps`, -1 is the last.
struct Gather {
  int axis;
  bool wraps;
};

// Inputs: x, indices as Gather has them, and values that broadcast likewise. Out is x with the values
// combined into it, in the indices' order. A 16-bit result is rounded once.
struct Scatter {
  int axis;
  bool wraps;
  Combine combine;
};

struct TakeRows {  // Inputs: a, indices. Backward, dy and indices, and it sums dy's rows into out.
  bool backward;
  std::optional<int64_t> padding_index;
  double beta = 0;  // Only backward.
};

// Copies the part of a table that belongs to this round of some loops. The table has a leading axis for each
// loop, and the last inputs are their counts, which never reach the length of that axis.
struct RoundCopy {  // Inputs: the table. If it writes, then the part too, and out is the table afterwards.
  bool writes;
};

struct Reserve {};  // Leaves out as it is, for later writes to fill.

using Operation =
    std::variant<Matmul, Conv, Spmv, Map, Reduce, Softmax, TakeRows, RoundCopy, Reserve, Moments, MaxPool,
                 Uniform, RowNorm, Scan, Sort, ArgExtreme, Gather, Scatter, DropoutMask, Attention>;

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

inline const char* name_of(ConvKind kind) {
  return kind == ConvKind::Forward        ? "conv2d"
         : kind == ConvKind::BackwardData ? "conv2d_backward_data"
                                          : "conv2d_backward_filter";
}

inline const char* name_of(AttentionKind kind) {
  return kind == AttentionKind::Forward    ? "attention"
         : kind == AttentionKind::Backward ? "attention_backward"
                                           : "attention_mask_backward";
}

inline const char* name_of(const Operation& operation) {
  if (const Attention* attention = std::get_if<Attention>(&operation)) return name_of(attention->kind);
  if (const Conv* conv = std::get_if<Conv>(&operation)) return name_of(conv->kind);
  constexpr const char* names[] = {"matmul",     "conv2d",    "spmv",       "map",     "reduce",
                                   "softmax",    "take_rows", "loop.index", "reserve", "moments",
                                   "max_pool2d", "uniform",   "norm",       "scan",    "sort",
                                   "argmax",     "gather",    "scatter",    "dropout"};
  return names[operation.index()];
}

// As an eager call's arguments name it.
inline const char* result_name(const Operation& operation, size_t index) {
  constexpr const char* gradients[] = {"out[0]", "out[1]", "out[2]"};
  const Attention* attention = std::get_if<Attention>(&operation);
  if (attention && attention->kind == AttentionKind::Backward) return gradients[index];
  return attention && index == 1 ? "lse" : "out";
}

template <class Op, class... Ops>
constexpr bool kIsOneOf = (std::is_same_v<Op, Ops> || ...);

// Their kernels are given every result, rather than the one.
template <class Op>
constexpr bool kMayHaveSeveralResults = kIsOneOf<Op, Spmv, Moments, RowNorm, Sort, Attention>;

// They may have indices to check, or other results to write, when out is empty.
template <class Op>
constexpr bool kRunsWhenEmpty = kIsOneOf<Op, Softmax, TakeRows, Gather, Scatter, RowNorm, Attention>;

// Null for the operations that have none.
inline const Epilogue* epilogue_of(const Operation& operation) {
  return std::visit(
      Overloaded{[](const Matmul& op) { return &op.epilogue; }, [](const Conv& op) { return &op.epilogue; },
                 [](const Spmv& op) { return &op.epilogue; },
                 [](const auto&) -> const Epilogue* { return nullptr; }},
      operation);
}

inline Tail tail_of(const Operation& operation) {
  const Epilogue* epilogue = epilogue_of(operation);
  return epilogue ? epilogue->tail : Tail{};
}

inline size_t result_count(const Operation& operation) {
  if (const Attention* op = std::get_if<Attention>(&operation))
    return op->kind == AttentionKind::Forward ? 1 + op->has_lse : op->kind == AttentionKind::Backward ? 3 : 1;
  if (tail_of(operation).has_sums()) return tail_of(operation).sums == Sums::Dot ? 2 : 3;
  if (const RowNorm* norm = std::get_if<RowNorm>(&operation)) return norm->backward ? 2 + norm->centres : 1;
  return std::holds_alternative<Moments>(operation) || std::holds_alternative<Sort>(operation) ? 2 : 1;
}

inline bool has_residual(const Operation& operation) {
  const Epilogue* epilogue = epilogue_of(operation);
  return epilogue && epilogue->has_residual;
}

inline bool reads_out(const Operation& operation) {
  if (const Attention* op = std::get_if<Attention>(&operation)) return op->beta != std::array<double, 3>{};
  if (const TakeRows* take = std::get_if<TakeRows>(&operation)) return take->beta != 0;
  const Reduce* reduce = std::get_if<Reduce>(&operation);
  const Epilogue* epilogue = epilogue_of(operation);
  return reduce ? reduce->beta != 0 : epilogue && !epilogue->beta.is_zero();
}

}  // namespace pk
