// What the sparse kernels share: their operands, and finishing a row.
#pragma once

#include "core/operation.h"
#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/block_dot.h"

namespace pk::cpu::PK_ISA {

constexpr int kPrefetchBytes = 64;  // A cache line.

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

// The arrays of one run of a product.
template <class T>
struct SparseOperands {
  const T *x, *values;
  T* out;
  const T* partner = nullptr;  // If the product has a tail, what out's dot product is taken with.
  T* dot = nullptr;

  // Rows [first, first + count) of that dot product. They are few, and so still in the cache.
  double dot_of_rows(int64_t first, int64_t count) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (partner) return block_dot(out + first, partner + first, count);
    }
    return 0;
  }
  void store_dot(double total) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (dot) *dot = static_cast<T>(total);
    }
  }
};

// Which of a launch's pointers are which.
struct SparsePointers {
  bool has_values, has_dot;

  explicit SparsePointers(const Spmv& spmv)
      : has_values(spmv.kind == SpmvKind::Given), has_dot(spmv.epilogue.tail.has_sums()) {}

  template <class T>
  SparseOperands<T> operands(char* const* pointers, const void* stored_values) const {
    const auto next = [&] { return reinterpret_cast<T*>(*pointers++); };
    SparseOperands<T> found{next(), has_values ? next() : static_cast<const T*>(stored_values), nullptr};
    if (has_dot) found.partner = next();
    found.out = next();
    if (has_dot) found.dot = next();
    return found;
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

}  // namespace pk::cpu::PK_ISA
