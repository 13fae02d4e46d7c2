"""`SparseMatrix`: its rows, where they come from, and its product."""

from pykernels._sparse.matrix import SparseMatrix

__all__ = ["SparseMatrix"]  # Pickles of release e0bb0a0 look for it here.
