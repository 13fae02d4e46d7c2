// Sparse rows times a block of vectors that lie side by side.
#pragma once

#include "core/sparse/structured.h"
#include "cpu/kernels/sparse_rows.h"

namespace pk::cpu::PK_ISA {

// Compressed rows [first, end).
template <class T>
void multiply_block(const HostCsr& matrix, int64_t first, int64_t end, const SparseOperands<T>& operands,
                    const Vectors& vectors, const RowEpilogue<T>& epilogue);

// Pieces [first, end). The bare sums of a long row's part go side by side, at parts[part * vectors.count].
template <class T>
void multiply_block(const Structured& matrix, const Piece* first, const Piece* end,
                    const SparseOperands<T>& operands, const Vectors& vectors, const RowEpilogue<T>& epilogue,
                    T* parts);

}  // namespace pk::cpu::PK_ISA
