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

// The types that an opcode takes: all numbers, real and complex floats, or only real floats.
enum class Domain : uint8_t { Numbers, Inexact, Floats };

// What `fuse` needs to know. It may compute a Cheap opcode twice. A Step is discontinuous, so the last bit of
// its operand must not change.
enum class Trait : uint8_t { None, Cheap, Step };

// Each row has the enumerator, its name in Python, the number of values that it takes, its Domain and its
// Trait. An instruction replaces those values, on top of the stack, by one.
#define PK_EACH_OPCODE(X)                                 \
  X(Load, "load", 0, Numbers, Cheap)                      \
  X(Constant, "constant", 0, Numbers, Cheap)              \
  X(Scale, "scale", 1, Numbers, Cheap)                    \
  X(Square, "square", 1, Numbers, Cheap)                  \
  X(Sqrt, "sqrt", 1, Floats, None)                        \
  X(Exp, "exp", 1, Floats, None)                          \
  X(Log, "log", 1, Floats, None)                          \
  X(Sin, "sin", 1, Floats, None)                          \
  X(Cos, "cos", 1, Floats, None)                          \
  X(IsFinite, "isfinite", 1, Numbers, Step)               \
  X(Relu, "relu", 1, Floats, Cheap)                       \
  X(Tanh, "tanh", 1, Floats, None)                        \
  X(Sigmoid, "sigmoid", 1, Floats, None)                  \
  X(Gelu, "gelu", 1, Floats, None)                        \
  X(Quantize, "quantize", 1, Floats, Step)                \
  X(Add, "add", 2, Numbers, Cheap)                        \
  X(Sub, "sub", 2, Numbers, Cheap)                        \
  X(Mul, "mul", 2, Numbers, Cheap)                        \
  X(Div, "div", 2, Inexact, None)                         \
  X(Equal, "equal", 2, Numbers, Step)                     \
  X(Maximum, "maximum", 2, Floats, None)                  \
  X(Minimum, "minimum", 2, Floats, None)                  \
  X(ReluBackward, "relu_backward", 2, Floats, Step)       \
  X(TanhBackward, "tanh_backward", 2, Floats, None)       \
  X(SigmoidBackward, "sigmoid_backward", 2, Floats, None) \
  X(GeluBackward, "gelu_backward", 2, Floats, None)       \
  X(Where, "where", 3, Numbers, None)

#define PK_ENUMERATOR(code, ...) code,
enum class Opcode : uint8_t { PK_EACH_OPCODE(PK_ENUMERATOR) };

struct OpcodeRow {
  const char* name;
  int arity;
  Domain domain;
  Trait trait;
};

#define PK_ROW(code, name, arity, domain, trait) {name, arity, Domain::domain, Trait::trait},
inline constexpr OpcodeRow kOpcodes[] = {PK_EACH_OPCODE(PK_ROW)};

constexpr const OpcodeRow& row_of(Opcode opcode) { return kOpcodes[static_cast<int>(opcode)]; }
constexpr int arity_of(Opcode opcode) { return row_of(opcode).arity; }

// A type for each opcode, such as op::Sqrt. A back end overloads its arithmetic on these.
template <Opcode Code, int Arity, Domain Types>
struct OpcodeTag {
  static constexpr int kArity = Arity;
  template <class T>
  static constexpr bool kTakes = Types == Domain::Numbers || std::is_floating_point_v<T> ||
                                 (Types == Domain::Inexact && !std::is_integral_v<T>);
};

namespace op {
#define PK_TAG(code, name, arity, domain, trait) using code = OpcodeTag<Opcode::code, arity, Domain::domain>;
PK_EACH_OPCODE(PK_TAG)
}  // namespace op

#undef PK_ENUMERATOR
#undef PK_ROW
#undef PK_TAG

}  // namespace pk
