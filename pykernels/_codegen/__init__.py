"""Code generated for one sparse matrix: a description, and its text, LLVM IR and PTX."""
