"""The GPU that the contenders share, and how they are timed on it.

On the emulator this is a rehearsal: the peers run on the CPU, the cases are small, and times mean nothing.
"""

import ctypes
import importlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

import pykernels as pk
from benchmarks.contest import OURS, ROUNDS, Call, Case, Outcome, check
from tests.emulator import counters
from tests.support.gpu import driver

IS_REHEARSAL = counters.is_emulated()
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
ROUND_SECONDS = 0.002
MOST_CALLS = 100  # They must all fit the driver's queue.
MOST_COPIES = 64
_L2_BYTES, _CLOCK_KHZ = 38, 13


def _attribute(number: int) -> int:
    return driver().get("cuDeviceGetAttribute", number, 0)


def random(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def ours(tensor: torch.Tensor) -> object:
    return pk.to_device(tensor) if IS_REHEARSAL else tensor


def cupy_modules() -> tuple[object, object]:
    """cupy and its sparse matrices, or the libraries that they imitate."""
    names = ("numpy", "scipy.sparse") if IS_REHEARSAL else ("cupy", "cupyx.scipy.sparse")
    return tuple(map(importlib.import_module, names))


def copies_for(nbytes: int) -> range:
    """Enough copies of a case's data to exceed three times the L2 cache, unless it is tiny."""
    return range(2 if IS_REHEARSAL else min(MOST_COPIES, 3 * _attribute(_L2_BYTES) // nbytes + 1))


def rotating(function: Callable[..., object], argument_sets: Sequence[Sequence[object]]) -> Call:
    turns = itertools.cycle(argument_sets)
    return lambda: function(*next(turns))


def _sample(result: object) -> np.ndarray:
    """At most a million elements, spread over the result."""
    if isinstance(result, pk.DeviceArray):
        result = result.numpy().astype(
            np.result_type(np.float32, "complex64" if result.dtype.kind == "c" else "float32")
        )
    flat = (result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)).detach().reshape(-1)
    return flat[:: (len(flat) // 10**6) | 1].to(torch.complex64).cpu().numpy()


@cache
def _events() -> tuple[int, int]:
    return driver().get("cuEventCreate", 0), driver().get("cuEventCreate", 0)


def _time(call: Call, repeats: int, head_start: float) -> tuple[float, float]:
    """Seconds a call on the card and on the host. The card idles for `head_start`, while the calls queue."""
    start, end = _events()
    driver().cuCtxSynchronize()
    if head_start and not IS_REHEARSAL:
        torch.cuda._sleep(int(head_start * _attribute(_CLOCK_KHZ) * 1000))
    driver().cuEventRecord(start, 0)
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    on_host = time.perf_counter() - began
    driver().cuEventRecord(end, 0)
    driver().cuEventSynchronize(end)
    milliseconds = ctypes.c_float()
    driver().cuEventElapsedTime(ctypes.byref(milliseconds), start, end)
    return max(milliseconds.value, 1e-6) / 1000 / repeats, on_host / repeats


def time_in_turn(calls: dict[str, Call], with_host: bool = False) -> dict[str, float]:
    """Each contender's best round. Without `with_host`, the time that Python takes to launch is hidden."""
    settings, best = {}, dict.fromkeys(calls, float("inf"))
    for name, call in calls.items():
        on_card, on_host = _time(call, 2, 0)
        repeats = 1 if IS_REHEARSAL else int(np.clip(ROUND_SECONDS / on_card, 2, MOST_CALLS))
        settings[name] = (
            (MOST_CALLS, 0) if with_host and not IS_REHEARSAL else (repeats, 2 * repeats * on_host)
        )
    for _, name in itertools.product(range(1 if IS_REHEARSAL else ROUNDS), calls):
        best[name] = min(best[name], _time(calls[name], *settings[name])[0])
    return best


def compete(case: Case, with_host: bool) -> Outcome:
    check(replace(case, to_host=_sample))
    return Outcome(case.name, time_in_turn({OURS: case.ours, **case.peers}, with_host), case.work)


@cache
def limit(kind: torch.dtype | str, tf32: bool) -> float:
    """Operations a second of cuBLAS on a large square of that type, or for "copy", bytes a second.

    `tf32` is what PyTorch has been told, which changes the answer.
    """
    side = 16 if IS_REHEARSAL else 8192 if kind in (torch.float16, torch.bfloat16, "copy") else 4096
    a, out = (random((side, side), torch.float64 if kind == "copy" else kind) for _ in range(2))
    if kind == "copy":
        return 2 * a.nbytes / time_in_turn({"": lambda: out.copy_(a)})[""]
    return 2 * side**3 / time_in_turn({"": lambda: torch.matmul(a, a, out=out)})[""]
