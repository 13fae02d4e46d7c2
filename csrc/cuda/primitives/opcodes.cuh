// The arithmetic of each opcode in core/opcodes.h, on one element.
#pragma once

#include "core/opcodes.h"
#include "cuda/primitives/activations.cuh"

namespace pk::cuda {

#define PK_ARITHMETIC \
  template <class T>  \
  PK_DEVICE T compute

// clang-format off
PK_ARITHMETIC(op::Square, T x) { return times(x, x); }
PK_ARITHMETIC(op::Sqrt, T x) { return sqrt(x); }
PK_ARITHMETIC(op::Exp, T x) { return exp(x); }
PK_ARITHMETIC(op::Log, T x) { return log(x); }
PK_ARITHMETIC(op::IsFinite, T x) { return convert<T>(int32_t{is_zero(minus(x, x))}); }
PK_ARITHMETIC(op::Relu, T x) { return relu(x); }
PK_ARITHMETIC(op::Tanh, T x) { return tanh(x); }
PK_ARITHMETIC(op::Sigmoid, T x) { return sigmoid(x); }
PK_ARITHMETIC(op::Gelu, T x) { return gelu(x); }
PK_ARITHMETIC(op::Quantize, T x) { return quantized(x); }
PK_ARITHMETIC(op::Add, T x, T y) { return plus(x, y); }
PK_ARITHMETIC(op::Sub, T x, T y) { return minus(x, y); }
PK_ARITHMETIC(op::Mul, T x, T y) { return times(x, y); }
PK_ARITHMETIC(op::Div, T x, T y) { return over(x, y); }
PK_ARITHMETIC(op::Equal, T x, T y) { return convert<T>(int32_t{are_equal(x, y)}); }
PK_ARITHMETIC(op::Maximum, T x, T y) { return (y > x) | (y != y) ? y : x; }
PK_ARITHMETIC(op::Minimum, T x, T y) { return (y < x) | (y != y) ? y : x; }
PK_ARITHMETIC(op::ReluBackward, T dy, T y) { return y <= 0 ? T{} : dy; }
PK_ARITHMETIC(op::TanhBackward, T dy, T y) { return dy * (1 - y * y); }
PK_ARITHMETIC(op::SigmoidBackward, T dy, T y) { return dy * y * (1 - y); }
PK_ARITHMETIC(op::GeluBackward, T dy, T x) { return dy * gelu_slope(x); }
PK_ARITHMETIC(op::Where, T test, T x, T y) { return is_zero(test) ? y : x; }
// clang-format on

}  // namespace pk::cuda
