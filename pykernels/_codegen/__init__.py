"""Generated code, as LLVM IR and as PTX: for one sparse matrix, and for an elementwise expression."""
