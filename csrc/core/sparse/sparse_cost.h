// What a sparse product costs one core, in cycles, and so which form a matrix on the host should take. The
// figures are estimates, checked against timings on x86. They depend on nothing but the matrix, so neither
// does the choice.
#pragma once

#include "core/sparse/csr.h"
#include "core/sparse/piece.h"

namespace pk {

class Structured;

double csr_cycles(const HostCsr& csr);
double piece_cycles(const Piece& piece, DType dtype, bool is_pattern);
// Whether given values are multiplied faster on these pieces than on the rows that they were cut from.
bool pattern_repays(const Structured& pattern, const HostCsr& csr);
// For a matrix on the host.
double product_cycles(const Sparse& matrix);

// Null if a piece cannot address its columns.
std::shared_ptr<const Structured> structure_of(const HostCsr& csr);
// The matrix itself, unless its structure is clearly quicker.
std::shared_ptr<const Sparse> in_fastest_form(const HostCsr& csr);

}  // namespace pk
