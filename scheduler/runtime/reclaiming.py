"""Gives back the memory of a program and a module that the user has dropped."""

import ctypes
import gc

LEAST_RECLAIMED = 2**26  # Bytes of weights. A full collection can take a few tenths of a second.


def reclaim() -> None:
    """They are cycles, which Python would free only after many more allocations, and a run makes none."""
    if gc.isenabled():
        gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed blocks of up to 32 MiB.
        trim(0)
