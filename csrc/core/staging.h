// Running a kernel on copies of some of its operands, which live in the workspace.
#pragma once

#include <functional>

#include "core/launch.h"

namespace pk {

// The copy has the operand's shape, but may have other strides, none negative, and another type.
struct StandIn {
  int operand;  // The inputs are numbered first, and then the results.
  Tensor copy;
};

using Preparer = std::function<LaunchPtr(const Tensors& inputs, Outs outs)>;

// `backend` makes the copies, and `prepare_kernel` is given the operands with the stand-ins in their places.
// Either every result has a stand-in, or none has.
LaunchPtr stage(const Backend& backend, const Operation& operation, Tensors inputs, Outs outs,
                const std::vector<StandIn>& stand_ins, const Preparer& prepare_kernel);

// A float32 stand-in for each 16-bit operand.
std::vector<StandIn> widened(const Tensors& inputs, const Tensor& out);

}  // namespace pk
