// Convolutions to a few channels, with vectors along the image's rows.
#pragma once

#include "core/contraction.h"
#include "core/launch.h"

namespace pk::cpu::PK_ISA {

// Null unless it suits: few filters, on float32 or float64 images whose rows are contiguous in a and in out.
LaunchPtr prepare_planes(const Contraction& problem, const Tensors& inputs, const Tensor& out);

}  // namespace pk::cpu::PK_ISA
