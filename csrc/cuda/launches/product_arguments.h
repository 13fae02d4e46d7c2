// From a contraction, and the kernel chosen for it, to that kernel's argument.
#pragma once

#include "cuda/arguments/product.h"
#include "cuda/launches/product_choice.h"

namespace pk::cuda {

// Past the outermost come levels of size 1.
inline Level level_of(const Axis& axis, int from_inner) {
  return from_inner < axis.size() ? axis[axis.size() - 1 - from_inner] : Level{1, {}};
}

// The axis as one array sees it, with the levels that continue one another there joined. The bias goes with
// out.
Axis joined_for(Axis axis, Role role);

// The same work, as contractions whose axes ProductAxis can hold.
std::vector<Contraction> cut_to_fit(std::vector<Contraction> problems);

// All but the pointers. `bias` matters only if the problem has one.
ProductArguments arguments_for(const Contraction& problem, const ProductChoice& choice, DType operands,
                               const Tensor& out, DType bias);

}  // namespace pk::cuda
