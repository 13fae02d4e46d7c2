// Reading and writing `table[loop.index]`, as a copy that moves along the table.
#pragma once

#include "core/launch.h"

namespace pk {

// The operands are as Backend::prepare describes them, but a table that is written may be out itself.
LaunchPtr prepare_round_copy(const Backend& backend, const RoundCopy& copy, const Tensors& inputs,
                             const Tensor& out);

}  // namespace pk
