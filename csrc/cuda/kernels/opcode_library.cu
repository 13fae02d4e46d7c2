// Each opcode's arithmetic, and each conversion, as a PTX function. None is ever called: the code that stages
// an expression (pykernels/_codegen/ptx_library.py) copies their bodies into its kernel.
#define PK_LONG_FUNCTION PK_DEVICE

#include "cuda/primitives/opcodes.cuh"

namespace pk::cuda {

template <class Op, class T>
PK_DEVICE T applied(T a, T b, T c) {
  if constexpr (Op::kArity == 0 || std::is_same_v<Op, op::Scale> || !Op::template kTakes<T>) {
    return a;
  } else if constexpr (Op::kArity == 1) {
    return compute(Op{}, a);
  } else if constexpr (Op::kArity == 2) {
    return compute(Op{}, a, b);
  } else {
    return compute(Op{}, a, b, c);
  }
}

#define PK_EACH_STAGED_TYPE(MACRO, ...) \
  MACRO(float32, float, __VA_ARGS__)    \
  MACRO(float64, double, __VA_ARGS__) MACRO(int32, int32_t, __VA_ARGS__) MACRO(int64, int64_t, __VA_ARGS__)

#define PK_FUNCTION(name, T, code) \
  extern "C" __device__ T code##_##name(T a, T b, T c) { return applied<op::code>(a, b, c); }
#define PK_FUNCTIONS(code, ...) PK_EACH_STAGED_TYPE(PK_FUNCTION, code)
PK_EACH_OPCODE(PK_FUNCTIONS)

#define PK_CONVERSION(from, From, to, To) \
  extern "C" __device__ To from##_to_##to(From a) { return convert<To>(a); }
PK_EACH_STAGED_TYPE(PK_CONVERSION, float32, float)
PK_EACH_STAGED_TYPE(PK_CONVERSION, float64, double)
PK_EACH_STAGED_TYPE(PK_CONVERSION, int32, int32_t)
PK_EACH_STAGED_TYPE(PK_CONVERSION, int64, int64_t)

}  // namespace pk::cuda
