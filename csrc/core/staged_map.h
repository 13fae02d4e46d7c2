// An elementwise expression that pykernels/_codegen has compiled, with its shape and strides as constants.
#pragma once

#include <optional>

#include "core/dtype.h"

namespace pk {

constexpr int kMaxStagedOperands = 64;

struct StagedMap {
  // The code adds in float64. The launch's last pointer, which the code is not given, gets `factor` times
  // that.
  struct Sum {
    DType dtype;
    double factor;
  };

  int operands;   // The pointers that the code takes.
  int64_t units;  // The pieces of work, which are independent.
  std::optional<Sum> sum;
};

}  // namespace pk
