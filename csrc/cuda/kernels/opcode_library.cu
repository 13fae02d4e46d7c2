// Each opcode's arithmetic, and each conversion, as a PTX function. None is ever called: the code that stages
// an expression (pykernels/_codegen/ptx_library.py) copies their bodies into its kernel.
#define PK_LONG_FUNCTION PK_DEVICE

#include <utility>

#include "cuda/primitives/opcodes.cuh"

namespace pk::cuda {

// Values come and go through placeholders, since nvcc would load only the bytes of a parameter that it needs.
template <class T, int Number>
PK_DEVICE T argument() {
  T value;
  if constexpr (std::is_same_v<T, float>) asm("mov.b32 %0, ARGUMENT%1;" : "=f"(value) : "n"(Number));
  if constexpr (std::is_same_v<T, double>) asm("mov.b64 %0, ARGUMENT%1;" : "=d"(value) : "n"(Number));
  if constexpr (std::is_same_v<T, int32_t>) asm("mov.b32 %0, ARGUMENT%1;" : "=r"(value) : "n"(Number));
  if constexpr (std::is_same_v<T, int64_t>) asm("mov.b64 %0, ARGUMENT%1;" : "=l"(value) : "n"(Number));
  return value;
}

PK_DEVICE void give(float value) { asm volatile("mov.b32 RESULT, %0;" ::"f"(value)); }
PK_DEVICE void give(double value) { asm volatile("mov.b64 RESULT, %0;" ::"d"(value)); }
PK_DEVICE void give(int32_t value) { asm volatile("mov.b32 RESULT, %0;" ::"r"(value)); }
PK_DEVICE void give(int64_t value) { asm volatile("mov.b64 RESULT, %0;" ::"l"(value)); }

template <class Op, class T, int... Number>
PK_DEVICE void apply(std::integer_sequence<int, Number...>) {
  if constexpr (Op::kArity > 0 && !std::is_same_v<Op, op::Scale> && Op::template kTakes<T>)
    give(compute(Op{}, argument<T, Number>()...));
}

#define PK_EACH_STAGED_TYPE(MACRO, ...) \
  MACRO(float32, float, __VA_ARGS__)    \
  MACRO(float64, double, __VA_ARGS__) MACRO(int32, int32_t, __VA_ARGS__) MACRO(int64, int64_t, __VA_ARGS__)

#define PK_FUNCTION(name, T, code)                                           \
  extern "C" __device__ void code##_##name() {                               \
    apply<op::code, T>(std::make_integer_sequence<int, op::code::kArity>{}); \
  }
#define PK_FUNCTIONS(code, ...) PK_EACH_STAGED_TYPE(PK_FUNCTION, code)
PK_EACH_OPCODE(PK_FUNCTIONS)

#define PK_CONVERSION(from, From, to, To) \
  extern "C" __device__ void from##_to_##to() { give(convert<To>(argument<From, 0>())); }
PK_EACH_STAGED_TYPE(PK_CONVERSION, float32, float)
PK_EACH_STAGED_TYPE(PK_CONVERSION, float64, double)
PK_EACH_STAGED_TYPE(PK_CONVERSION, int32, int32_t)
PK_EACH_STAGED_TYPE(PK_CONVERSION, int64, int64_t)

}  // namespace pk::cuda
