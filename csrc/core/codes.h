// The enumerations that host code and GPU kernels share.
#pragma once

#include <cstdint>

namespace pk {

enum class DType : uint8_t {
  Bool,
  Int32,
  Int64,
  Float32,
  Float64,
  Complex64,
  Complex128,
  Float16,
  BFloat16,
  Int8
};

// NumPy may hold any byte in a bool array, which a C++ bool may not.
enum class Bool : uint8_t {};

enum class Activation : uint8_t { None, Relu, Gelu };

enum class ReduceKind : uint8_t { Sum, Mean, Max, Min, Prod };

enum class Combine : uint8_t { Assign, Add, Max, Min, Mul };

enum class SoftmaxKind : uint8_t {
  Log,                   // Input: x.
  LogBackward,           // Inputs: dy, y.
  CrossEntropy,          // Inputs: logits, labels.
  CrossEntropyBackward,  // Inputs: logits, labels, dloss.
  Plain,                 // Input: x.
  PlainBackward          // Inputs: dy, y.
};

constexpr int kMaxRank = 16;
constexpr int kMaxRoundAxes = 4;  // The loops whose indices one view may take.

}  // namespace pk
