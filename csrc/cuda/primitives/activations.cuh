// The nonlinear functions of the epilogue and the map kernel. The long ones are real calls, since their
// callers are unrolled many times.
#pragma once

#include "cuda/primitives/numbers.cuh"

#ifndef PK_LONG_FUNCTION
#define PK_LONG_FUNCTION __device__ __noinline__
#endif

namespace pk::cuda {

template <class T>
PK_DEVICE T relu(T x) {
  return x < 0 ? T{} : x;  // This way round, NaN stays NaN.
}

// The nearest whole number that int8 holds, with ties to even. NaN gives 0.
template <class T>
PK_DEVICE T quantized(T x) {
  return x != x ? T{} : rint(fmin(fmax(x, T{-127}), T{127}));
}

template <class T>
PK_DEVICE T sigmoid(T x) {
  const T small = exp(-fabs(x));
  return (x < 0 ? small : T{1}) / (1 + small);
}

template <class T>
PK_DEVICE T normal_cdf(T x) {
  return erfc(x * T(-0.70710678118654752440)) / 2;
}

template <class T>
PK_LONG_FUNCTION T gelu(T x) {
  return x * normal_cdf(x);
}

template <class T>
PK_LONG_FUNCTION T gelu_slope(T x) {
  return normal_cdf(x) + x * exp(T(-0.5) * x * x) * T(0.39894228040143267794);
}

}  // namespace pk::cuda
