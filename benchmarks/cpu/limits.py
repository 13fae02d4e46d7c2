"""The machine's own limits, measured on as many threads as the contenders get."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import threadpoolctl

from benchmarks.contest import OURS, Case, time_in_turn


def blas_kernels() -> list[str]:
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    return sorted({f"{pool['internal_api']} {pool['version']} {pool.get('architecture')}" for pool in pools})


def _best_seconds(work: Callable[[int], object], threads: int, rounds: int) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return time_in_turn({"limit": lambda: list(pool.map(work, range(threads)))}, rounds)["limit"]


@cache
def _multiply_add() -> Callable[[int], float]:
    """It does so many steps on registers alone, and returns their float32 operations."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fma_peak.c"), Path(folder) / "fma_peak.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        multiply_add = ctypes.CDLL(str(library)).multiply_add
    multiply_add.argtypes, multiply_add.restype = [ctypes.c_long], ctypes.c_double
    return multiply_add


def fma_peak(threads: int, rounds: int) -> float:
    """float32 operations a second."""
    multiply_add, steps = _multiply_add(), 10_000_000
    return float(
        threads * steps * multiply_add(1) / _best_seconds(lambda _: multiply_add(steps), threads, rounds)
    )


def share_of_fma_peak(case: Case, threads: int, rounds: int) -> float:
    """The peak drifts on a shared machine, so as many bare multiply-adds take turns with the case."""
    multiply_add = _multiply_add()
    steps = [round(case.work / threads / multiply_add(1))] * threads
    with ThreadPoolExecutor(threads) as pool:
        seconds = time_in_turn({OURS: case.ours, "peak": lambda: list(pool.map(multiply_add, steps))}, rounds)
    return seconds["peak"] / seconds[OURS]


def copy_bandwidth(threads: int, rounds: int) -> float:
    """Bytes read and written a second, on arrays far larger than the caches."""
    source, target = np.ones((2, threads, 2**28 // threads), np.uint8)
    return 2 * source.nbytes / _best_seconds(lambda i: np.copyto(target[i], source[i]), threads, rounds)
