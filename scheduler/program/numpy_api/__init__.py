"""NumPy's own functions on views. Importing a module registers its functions."""

from scheduler.program.numpy_api import elements, indexing, products, reductions, shapes, ufuncs
