#include "cpu/kernels/map_steps.h"

#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/vector_math.h"

namespace pk::cpu::PK_ISA {
namespace {

template <class T, class Function, class... Operands>
PK_INLINE void each_element(int64_t count, T* to, const Function& function, const Operands*... operands) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) to[i] = function(operands[i]...);
}

template <class T, class Function, class... Operands>
PK_INLINE void each_vector(int64_t count, T* to, const Function& function, const Operands*... operands) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, function(load(operands + i)...));
  if (const LaneMask rest = first_lanes(static_cast<int>(count - i)))
    store_lanes(to + i, rest, function(load_lanes(operands + i, rest)...));
}

// float64 goes through libm, and a call for a lane that is not wanted would cost as much as any.
template <class T, class Function>
PK_INLINE void each_by_formula(int64_t count, T* to, const Function& function, const T* a) {
  if constexpr (std::is_same_v<T, float>) {
    each_vector(count, to, function, a);
  } else {
    each_element(count, to, function, a);
  }
}

template <class T, Opcode Code>
void float_step(int64_t count, T* to, const T* a, const T* b, const T*, T) {
  using std::exp, std::log, std::tanh, PK_ISA::exp, PK_ISA::log, PK_ISA::tanh;
  using V = Vec<T>;
  if constexpr (Code == Opcode::Sqrt) each_element(count, to, [](T x) { return std::sqrt(x); }, a);
  if constexpr (Code == Opcode::Exp) each_by_formula(count, to, [](auto x) { return exp(x); }, a);
  if constexpr (Code == Opcode::Log) each_by_formula(count, to, [](auto x) { return log(x); }, a);
  if constexpr (Code == Opcode::Tanh) each_by_formula(count, to, [](auto x) { return tanh(x); }, a);
  if constexpr (Code == Opcode::Relu) each_vector(count, to, [](V x) { return relu(x); }, a);
  if constexpr (Code == Opcode::Quantize) each_vector(count, to, [](V x) { return quantized(x); }, a);
  if constexpr (Code == Opcode::Sigmoid) each_vector(count, to, [](V x) { return sigmoid(x); }, a);
  if constexpr (Code == Opcode::Gelu) each_vector(count, to, [](V x) { return gelu(x); }, a);
  if constexpr (Code == Opcode::Maximum)
    each_vector(count, to, [](V x, V y) { return (y > x) | (y != y) ? y : x; }, a, b);
  if constexpr (Code == Opcode::Minimum)
    each_vector(count, to, [](V x, V y) { return (y < x) | (y != y) ? y : x; }, a, b);
  if constexpr (Code == Opcode::ReluBackward)
    each_vector(count, to, [](V dy, V y) { return y <= 0 ? V{} : dy; }, a, b);
  if constexpr (Code == Opcode::TanhBackward)
    each_vector(count, to, [](V dy, V y) { return dy * (1 - y * y); }, a, b);
  if constexpr (Code == Opcode::SigmoidBackward)
    each_vector(count, to, [](V dy, V y) { return dy * y * (1 - y); }, a, b);
  if constexpr (Code == Opcode::GeluBackward)
    each_vector(count, to, [](V dy, V x) { return dy * gelu_slope(x); }, a, b);
}

template <class T, Opcode Code>
void plain_step(int64_t count, T* to, const T* a, const T* b, const T* c, T number) {
  if constexpr (Code == Opcode::Load) each_element(count, to, [](T x) { return x; }, a);
  if constexpr (Code == Opcode::Constant) each_element(count, to, [=] { return number; });
  if constexpr (Code == Opcode::Scale) each_element(count, to, [=](T x) { return scaled(number, x); }, a);
  if constexpr (Code == Opcode::Square) each_element(count, to, [](T x) { return times(x, x); }, a);
  if constexpr (Code == Opcode::IsFinite)
    each_element(count, to, [](T x) { return T(minus(x, x) == T{}); }, a);
  if constexpr (Code == Opcode::Equal) each_element(count, to, [](T x, T y) { return T(x == y); }, a, b);
  if constexpr (Code == Opcode::Where)
    each_element(count, to, [](T test, T x, T y) { return test != T{} ? x : y; }, a, b, c);
}

template <class T>
void spread_step(int64_t count, T* to, const T* a, const T*, const T*, T) {
  std::fill_n(to, count, T(*a));
}

template <class T, Opcode Code, Single Which>
void arithmetic_step(int64_t count, T* to, const T* a, const T* b, const T*, T) {
  const auto function = [](T x, T y) {
    if constexpr (Code == Opcode::Add) return plus(x, y);
    if constexpr (Code == Opcode::Sub) return minus(x, y);
    if constexpr (Code == Opcode::Mul) return times(x, y);
    if constexpr (Code == Opcode::Div) return x / y;
  };
  if constexpr (Which == Single::Neither) each_element(count, to, function, a, b);
  if constexpr (Which == Single::First)
    each_element(count, to, [=, x = *a](T y) { return function(x, y); }, b);
  if constexpr (Which == Single::Second)
    each_element(count, to, [=, y = *b](T x) { return function(x, y); }, a);
}

template <class T, Opcode Code>
StepFunction<T> function_of(Single single) {
  constexpr bool is_plain =
      Code <= Opcode::Square || Code == Opcode::IsFinite || Code == Opcode::Equal || Code == Opcode::Where;
  if constexpr (Code >= Opcode::Add && Code <= (std::is_integral_v<T> ? Opcode::Mul : Opcode::Div)) {
    return single == Single::First    ? arithmetic_step<T, Code, Single::First>
           : single == Single::Second ? arithmetic_step<T, Code, Single::Second>
                                      : arithmetic_step<T, Code, Single::Neither>;
  } else if (single != Single::Neither) {
    return Code == Opcode::Load ? spread_step<T> : nullptr;
  } else if constexpr (is_plain) {
    return plain_step<T, Code>;
  } else if constexpr (std::is_floating_point_v<T>) {
    return float_step<T, Code>;
  } else {
    return nullptr;  // check_operands has refused it.
  }
}

template <class T, size_t... Code>
StepFunction<T> look_up(Opcode opcode, Single single, std::index_sequence<Code...>) {
  constexpr StepFunction<T> (*kChoosers[])(Single) = {function_of<T, static_cast<Opcode>(Code)>...};
  return kChoosers[static_cast<int>(opcode)](single);
}

}  // namespace

template <class T>
StepFunction<T> step_function(Opcode opcode, Single single) {
  return look_up<T>(opcode, single, std::make_index_sequence<static_cast<int>(Opcode::Where) + 1>{});
}

#define PK_INSTANTIATE(T) template StepFunction<T> step_function(Opcode, Single);
PK_EACH_INEXACT_TYPE(PK_INSTANTIATE)
PK_INSTANTIATE(int32_t)
PK_INSTANTIATE(int64_t)

}  // namespace pk::cpu::PK_ISA
