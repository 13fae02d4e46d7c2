// The instructions of an elementwise expression. The enumeration, the checks, Python's table and each back
// end's dispatch all follow from this list, so a row that either back end has no arithmetic for does not
// compile.
#pragma once

#include <cstdint>
#include <type_traits>

namespace pk {

// What one launch of the map kernel takes on a GPU, where launch time grows with the argument's size. The
// host cuts longer expressions into several.
constexpr int kMaxMapInputs = 6;
constexpr int kMaxMapInstructions = 32;

// The types that an opcode takes, as a bit each for integers, real floats and complex numbers.
enum class Domain : uint8_t { Integers = 1, Floats = 2, Reals = 3, Complexes = 4, Inexact = 6, Numbers = 7 };

constexpr bool includes(Domain domain, Domain kind) {
  return static_cast<int>(domain) & static_cast<int>(kind);
}

// What `fuse` needs to know. It may compute a Cheap opcode twice. A Step is discontinuous, so the last bit of
// its operand must not change. A Test is a Step that gives 1 or 0.
enum class Trait : uint8_t { None, Cheap, Step, Test };

// Each row has the enumerator, its name in Python, the number of values that it takes, its Domain and its
// Trait. An instruction replaces those values, on top of the stack, by one.
#define PK_EACH_OPCODE(X)                                 \
  X(Load, "load", 0, Numbers, Cheap)                      \
  X(Constant, "constant", 0, Numbers, Cheap)              \
  X(Scale, "scale", 1, Numbers, Cheap)                    \
  X(Square, "square", 1, Numbers, Cheap)                  \
  X(Abs, "abs", 1, Numbers, Cheap)                        \
  X(Sign, "sign", 1, Reals, Step)                         \
  X(Floor, "floor", 1, Floats, Step)                      \
  X(Ceil, "ceil", 1, Floats, Step)                        \
  X(Trunc, "trunc", 1, Floats, Step)                      \
  X(Round, "round", 1, Floats, Step)                      \
  X(Quantize, "quantize", 1, Floats, Step)                \
  X(Sqrt, "sqrt", 1, Floats, None)                        \
  X(Exp, "exp", 1, Floats, None)                          \
  X(Exp2, "exp2", 1, Floats, None)                        \
  X(Expm1, "expm1", 1, Floats, None)                      \
  X(Log, "log", 1, Floats, None)                          \
  X(Log2, "log2", 1, Floats, None)                        \
  X(Log10, "log10", 1, Floats, None)                      \
  X(Log1p, "log1p", 1, Floats, None)                      \
  X(Sin, "sin", 1, Floats, None)                          \
  X(Cos, "cos", 1, Floats, None)                          \
  X(Tan, "tan", 1, Floats, None)                          \
  X(Asin, "asin", 1, Floats, None)                        \
  X(Acos, "acos", 1, Floats, None)                        \
  X(Atan, "atan", 1, Floats, None)                        \
  X(Sinh, "sinh", 1, Floats, None)                        \
  X(Cosh, "cosh", 1, Floats, None)                        \
  X(Tanh, "tanh", 1, Floats, None)                        \
  X(Asinh, "asinh", 1, Floats, None)                      \
  X(Acosh, "acosh", 1, Floats, None)                      \
  X(Atanh, "atanh", 1, Floats, None)                      \
  X(Erf, "erf", 1, Floats, None)                          \
  X(Erfc, "erfc", 1, Floats, None)                        \
  X(Lgamma, "lgamma", 1, Floats, None)                    \
  X(Relu, "relu", 1, Floats, Cheap)                       \
  X(Sigmoid, "sigmoid", 1, Floats, None)                  \
  X(Softplus, "softplus", 1, Floats, None)                \
  X(Gelu, "gelu", 1, Floats, None)                        \
  X(Conj, "conj", 1, Complexes, Cheap)                    \
  X(Imag, "imag", 1, Complexes, Cheap)                    \
  X(IsFinite, "isfinite", 1, Numbers, Test)               \
  X(IsInf, "isinf", 1, Inexact, Test)                     \
  X(Add, "add", 2, Numbers, Cheap)                        \
  X(Sub, "sub", 2, Numbers, Cheap)                        \
  X(Mul, "mul", 2, Numbers, Cheap)                        \
  X(Div, "div", 2, Inexact, None)                         \
  X(TruncDivide, "trunc_divide", 2, Integers, Step)       \
  X(FloorDivide, "floor_divide", 2, Reals, Step)          \
  X(Remainder, "remainder", 2, Reals, Step)               \
  X(Fmod, "fmod", 2, Reals, Step)                         \
  X(Pow, "pow", 2, Reals, None)                           \
  X(Atan2, "atan2", 2, Floats, None)                      \
  X(Hypot, "hypot", 2, Floats, None)                      \
  X(CopySign, "copysign", 2, Floats, Step)                \
  X(FromParts, "complex", 2, Complexes, Cheap)            \
  X(Maximum, "maximum", 2, Reals, None)                   \
  X(Minimum, "minimum", 2, Reals, None)                   \
  X(Equal, "equal", 2, Numbers, Test)                     \
  X(NotEqual, "not_equal", 2, Numbers, Test)              \
  X(Less, "less", 2, Reals, Test)                         \
  X(LessEqual, "less_equal", 2, Reals, Test)              \
  X(And, "bitwise_and", 2, Integers, Cheap)               \
  X(Or, "bitwise_or", 2, Integers, Cheap)                 \
  X(Xor, "bitwise_xor", 2, Integers, Cheap)               \
  X(ShiftLeft, "bitwise_left_shift", 2, Integers, None)   \
  X(ShiftRight, "bitwise_right_shift", 2, Integers, None) \
  X(ReluBackward, "relu_backward", 2, Floats, Step)       \
  X(TanhBackward, "tanh_backward", 2, Floats, None)       \
  X(SigmoidBackward, "sigmoid_backward", 2, Floats, None) \
  X(GeluBackward, "gelu_backward", 2, Floats, None)       \
  X(Where, "where", 3, Numbers, None)

#define PK_ENUMERATOR(code, ...) code,
enum class Opcode : uint8_t { PK_EACH_OPCODE(PK_ENUMERATOR) };

struct OpcodeRow {
  const char *name, *enumerator;
  int arity;
  Domain domain;
  Trait trait;
};

#define PK_ROW(code, name, arity, domain, trait) {name, #code, arity, Domain::domain, Trait::trait},
inline constexpr OpcodeRow kOpcodes[] = {PK_EACH_OPCODE(PK_ROW)};

constexpr const OpcodeRow& row_of(Opcode opcode) { return kOpcodes[static_cast<int>(opcode)]; }
constexpr int arity_of(Opcode opcode) { return row_of(opcode).arity; }

// A type for each opcode, such as op::Sqrt. A back end overloads its arithmetic on these.
template <Opcode Code, int Arity, Domain Types, Trait Kind>
struct OpcodeTag {
  static constexpr Trait kTrait = Kind;
  static constexpr int kArity = Arity;
  template <class T>
  static constexpr bool kTakes = includes(Types, std::is_integral_v<T>         ? Domain::Integers
                                                 : std::is_floating_point_v<T> ? Domain::Floats
                                                                               : Domain::Complexes);
};

namespace op {
#define PK_TAG(code, name, arity, domain, trait) \
  using code = OpcodeTag<Opcode::code, arity, Domain::domain, Trait::trait>;
PK_EACH_OPCODE(PK_TAG)
}  // namespace op

#undef PK_ENUMERATOR
#undef PK_ROW
#undef PK_TAG

}  // namespace pk
