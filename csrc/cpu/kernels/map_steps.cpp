#include "cpu/kernels/map_steps.h"

#include "cpu/kernels/opcodes.h"

namespace pk::cpu::PK_ISA {
namespace {

template <class T, class Function, class... Operands>
PK_INLINE void each_element(int64_t count, T* to, const Function& function, const Operands*... operands) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) to[i] = function(operands[i]...);
}

template <class Op, class T, class... Operands>
PK_INLINE void apply(int64_t count, T* to, const Operands*... operands) {
  if constexpr (kGoesOneByOne<Op, T>) {
    each_element(count, to, [](auto... values) { return one_by_one(Op{}, values...); }, operands...);
  } else if constexpr (kGoesOnElements<Op, T>) {
    each_element(count, to, [](auto... values) { return on_elements(Op{}, values...); }, operands...);
  } else {
    int64_t i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, on_vectors(Op{}, load(operands + i)...));
    // One value has often just been stored, and a masked load would wait for it. Ones are rare in no
    // function.
    if (const LaneMask rest = first_lanes(static_cast<int>(count - i))) {
      store_lanes(to + i, rest,
                  on_vectors(Op{}, (rest == 1 ? splat(operands[i])
                                              : load_lanes(operands + i, rest, splat(T{1})))...));
    }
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
  } else if constexpr (Op::kArity == 2 && kGoesOnElements<Op, T> &&
                       (Op::kTrait == Trait::Cheap || std::is_same_v<Op, op::Div>)) {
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
