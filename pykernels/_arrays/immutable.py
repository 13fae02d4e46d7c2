"""Arrays that must not be written, though their DLPack capsule does not say so.

A capsule from before DLPack 1 has no flag for it, and JAX still exports those. So do older releases of
libraries whose arrays can be written, so the capsule's age alone decides nothing.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "tensorflow", "pyarrow")


def is_of_immutable_library(array: object) -> bool:
    return any(str(kind.__module__).partition(".")[0] in _IMMUTABLE_LIBRARIES for kind in type(array).__mro__)


def is_immutable(array: Any, view: NDArray[Any], *, is_old: bool) -> bool:
    """Asks a host array in every other way. `view` is its memory, from a capsule that may be old."""
    if is_of_immutable_library(array):
        return True
    with suppress(TypeError, ValueError, BufferError), memoryview(array) as buffer:
        return buffer.readonly
    # This may copy, so a capsule that could have said is believed.
    if is_old and (hasattr(array, "__array_interface__") or hasattr(array, "__array__")):
        with suppress(Exception):  # A library may forbid the conversion, in any way.
            seen = np.asarray(array)
            return not seen.flags.writeable and np.may_share_memory(seen, view)
    return False
