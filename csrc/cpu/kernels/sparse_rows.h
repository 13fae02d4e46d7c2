// What the sparse kernels share: finishing a row, and multiplying one by a block of vectors.
#pragma once

#include "core/operation.h"
#include "cpu/kernels/arithmetic.h"

namespace pk::cpu::PK_ISA {

template <class T>
struct RowEpilogue {
  T alpha, beta;

  explicit RowEpilogue(const Epilogue& epilogue = {})
      : alpha(epilogue.alpha.as<T>()), beta(epilogue.beta.as<T>()) {}

  bool is_plain() const { return alpha == T{1} && beta == T{}; }

  PK_INLINE void finish(T& to, T sum, bool is_empty) const {
    const T result = is_empty ? T{} : scaled(alpha, sum);  // An empty row ignores even an infinite alpha.
    to = beta == T{} ? result : plus(result, scaled(beta, to));
  }
};

// x and out as matrices of one vector a column. Steps are in elements.
struct Vectors {
  int64_t count, x_step, out_step, x_next, out_next;

  Vectors(const Tensor& x, const Tensor& out)
      : count(x.rank() == 2 ? x.shape[1] : 1),
        x_step(x.shape[0] > 1 ? x.step(0) : 1),
        out_step(out.shape[0] > 1 ? out.step(0) : 1),
        x_next(x.rank() == 2 ? x.step(1) : 0),
        out_next(x.rank() == 2 ? out.step(1) : 0) {}

  // Then each index and value is loaded once for all of them.
  bool go_together() const { return count > 1 && x_next == 1; }
};

// The entries of one row. Steps are in items.
template <class T>
struct RowEntries {
  const void* indices;  // Unsigned, or else not negative.
  const T* values;
  int64_t length, index_step, value_step;
  int index_bytes;
};

// Gives the row's sum in each vector to the epilogue, at out[0], out[out_next], ...
template <class T>
void multiply_block_row(const RowEntries<T>& row, const T* x, const Vectors& vectors,
                        const RowEpilogue<T>& epilogue, T* out, int64_t out_next);

}  // namespace pk::cpu::PK_ISA
