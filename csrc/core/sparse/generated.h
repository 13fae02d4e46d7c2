// Code that was compiled for one sparse matrix. It gives the bare product of one dense vector, so the back
// end's own copy and map kernels see to strides, 16-bit types, alpha and beta.
#pragma once

#include "core/launch.h"

namespace pk {

class GeneratedCode : public std::enable_shared_from_this<GeneratedCode> {
 public:
  virtual ~GeneratedCode() = default;

  // The launch keeps the code alive. Its pointers are x and the sums, in the matrix's wide type.
  virtual LaunchPtr prepare() const = 0;
};

// Null where the matrix's own kernel must serve, or is the faster.
LaunchPtr prepare_generated(const Backend& backend, const Spmv& spmv, const Tensor& x, const Tensor& out);

}  // namespace pk
