"""The machine's own limits, measured on as many threads as the contenders get."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import threadpoolctl

from benchmarks.contest import time_in_turn


def blas_kernels() -> list[str]:
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    return sorted({f"{pool['internal_api']} {pool['version']} {pool.get('architecture')}" for pool in pools})


def _best_seconds(work: Callable[[int], object], threads: int, rounds: int) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return time_in_turn({"limit": lambda: list(pool.map(work, range(threads)))}, rounds)["limit"]


def fma_peak(threads: int, rounds: int) -> float:
    """float32 operations a second."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fma_peak.c"), Path(folder) / "fma_peak.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        multiply_add = ctypes.CDLL(str(library)).multiply_add
    multiply_add.argtypes, multiply_add.restype = [ctypes.c_long], ctypes.c_double
    steps = 10_000_000
    return float(
        threads * steps * multiply_add(1) / _best_seconds(lambda _: multiply_add(steps), threads, rounds)
    )


def copy_bandwidth(threads: int, rounds: int) -> float:
    """Bytes read and written a second, on arrays far larger than the caches."""
    source, target = np.ones((2, threads, 2**28 // threads), np.uint8)
    return 2 * source.nbytes / _best_seconds(lambda i: np.copyto(target[i], source[i]), threads, rounds)
