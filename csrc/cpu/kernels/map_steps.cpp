#include "cpu/kernels/map_steps.h"

#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/vector_math.h"

namespace pk::cpu::PK_ISA {
namespace {

// The arithmetic of each opcode. `on_elements` takes single values, in a loop that the compiler vectorizes.
// `on_vectors` takes whole vectors, for what the compiler would leave scalar.
#define PK_ON_ELEMENTS \
  template <class T>   \
  PK_INLINE T on_elements
#define PK_ON_VECTORS \
  template <class V>  \
  PK_INLINE V on_vectors

// clang-format off
PK_ON_ELEMENTS(op::Load, T x) { return x; }
PK_ON_ELEMENTS(op::Square, T x) { return times(x, x); }
PK_ON_ELEMENTS(op::Sqrt, T x) { return std::sqrt(x); }
PK_ON_ELEMENTS(op::IsFinite, T x) { return T(minus(x, x) == T{}); }
PK_ON_ELEMENTS(op::Add, T x, T y) { return plus(x, y); }
PK_ON_ELEMENTS(op::Sub, T x, T y) { return minus(x, y); }
PK_ON_ELEMENTS(op::Mul, T x, T y) { return times(x, y); }
PK_ON_ELEMENTS(op::Div, T x, T y) { return x / y; }
PK_ON_ELEMENTS(op::Equal, T x, T y) { return T(x == y); }
PK_ON_ELEMENTS(op::Where, T test, T x, T y) { return test != T{} ? x : y; }

PK_ON_VECTORS(op::Exp, V x) { return exp(x); }
PK_ON_VECTORS(op::Log, V x) { return log(x); }
PK_ON_VECTORS(op::Sin, V x) { return sine<0>(x); }
PK_ON_VECTORS(op::Cos, V x) { return sine<1>(x); }
PK_ON_VECTORS(op::Tanh, V x) { return tanh(x); }
PK_ON_VECTORS(op::Relu, V x) { return relu(x); }
PK_ON_VECTORS(op::Quantize, V x) { return quantized(x); }
PK_ON_VECTORS(op::Sigmoid, V x) { return sigmoid(x); }
PK_ON_VECTORS(op::Gelu, V x) { return gelu(x); }
PK_ON_VECTORS(op::Maximum, V x, V y) { return (y > x) | (y != y) ? y : x; }
PK_ON_VECTORS(op::Minimum, V x, V y) { return (y < x) | (y != y) ? y : x; }
PK_ON_VECTORS(op::ReluBackward, V dy, V y) { return y <= 0 ? V{} : dy; }
PK_ON_VECTORS(op::TanhBackward, V dy, V y) { return dy * (1 - y * y); }
PK_ON_VECTORS(op::SigmoidBackward, V dy, V y) { return dy * y * (1 - y); }
PK_ON_VECTORS(op::GeluBackward, V dy, V x) { return dy * gelu_slope(x); }

// In float64 these call libm, and a call for a lane past the end would cost as much as any.
PK_INLINE double on_elements(op::Exp, double x) { return std::exp(x); }
PK_INLINE double on_elements(op::Log, double x) { return std::log(x); }
PK_INLINE double on_elements(op::Sin, double x) { return std::sin(x); }
PK_INLINE double on_elements(op::Cos, double x) { return std::cos(x); }
PK_INLINE double on_elements(op::Tanh, double x) { return std::tanh(x); }
// clang-format on

template <class T, class Function, class... Operands>
PK_INLINE void each_element(int64_t count, T* to, const Function& function, const Operands*... operands) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) to[i] = function(operands[i]...);
}

// Whether `on_elements` has an overload for exactly that type.
template <class Op, class T, class... Rest>
auto takes_elements(const Op&, const T& x, const Rest&... rest)
    -> std::is_same<decltype(on_elements(Op{}, x, rest...)), T>;
template <class... Others>
std::false_type takes_elements(const Others&...);

template <class Op, class T, class... Operands>
PK_INLINE void apply(int64_t count, T* to, const Operands*... operands) {
  if constexpr (decltype(takes_elements(Op{}, *operands...))::value) {
    each_element(count, to, [](auto... values) { return on_elements(Op{}, values...); }, operands...);
  } else {
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, on_vectors(Op{}, load(operands + i)...));
    if (const LaneMask rest = first_lanes(static_cast<int>(count - i)))
      store_lanes(to + i, rest, on_vectors(Op{}, load_lanes(operands + i, rest)...));
  }
}

template <class T, class Op>
void step(int64_t count, T* to, const T* a, const T* b, const T* c, T number) {
  if constexpr (std::is_same_v<Op, op::Constant>) {
    each_element(count, to, [=] { return number; });
  } else if constexpr (std::is_same_v<Op, op::Scale>) {
    each_element(count, to, [=](T x) { return scaled(number, x); }, a);
  } else if constexpr (Op::kArity == 3) {
    apply<Op>(count, to, a, b, c);
  } else if constexpr (Op::kArity == 2) {
    apply<Op>(count, to, a, b);
  } else {
    apply<Op>(count, to, a);
  }
}

template <class T>
void broadcast_step(int64_t count, T* to, const T* a, const T*, const T*, T) {
  std::fill_n(to, count, T(*a));
}

template <class T, class Op, Single Which>
void step_with_single(int64_t count, T* to, const T* a, const T* b, const T*, T) {
  if constexpr (Which == Single::First) {
    each_element(count, to, [x = *a](T y) { return on_elements(Op{}, x, y); }, b);
  } else {
    each_element(count, to, [y = *b](T x) { return on_elements(Op{}, x, y); }, a);
  }
}

template <class T, class Op>
StepFunction<T> function_of(Single single) {
  if constexpr (!Op::template kTakes<T>) {
    return nullptr;  // check_operands has refused it.
  } else if (single == Single::Neither) {
    return step<T, Op>;
  } else if constexpr (decltype(takes_elements(Op{}, T{}, T{}))::value) {
    return single == Single::First ? step_with_single<T, Op, Single::First>
                                   : step_with_single<T, Op, Single::Second>;
  } else {
    return std::is_same_v<Op, op::Load> ? broadcast_step<T> : nullptr;
  }
}

}  // namespace

template <class T>
StepFunction<T> step_function(Opcode opcode, Single single) {
#define PK_CHOOSER(code, ...) function_of<T, op::code>,
  constexpr StepFunction<T> (*kChoosers[])(Single) = {PK_EACH_OPCODE(PK_CHOOSER)};
  return kChoosers[static_cast<int>(opcode)](single);
}

#define PK_INSTANTIATE(T) template StepFunction<T> step_function(Opcode, Single);
PK_EACH_INEXACT_TYPE(PK_INSTANTIATE)
PK_INSTANTIATE(int32_t)
PK_INSTANTIATE(int64_t)

}  // namespace pk::cpu::PK_ISA
