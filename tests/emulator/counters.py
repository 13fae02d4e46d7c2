"""What the emulator saw: instructions, their memory traffic, driver calls, kernels and faults.

Every function but `last_fault` first finishes the work that is waiting in streams. Each asks the driver that
this process finds as `libcuda.so.1`, unless it is given another `library`.
"""

import ctypes
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Access:
    """One instruction's traffic in one space, summed over warps. A cp.async has one in each space."""

    line: int
    text: str
    opcode: str
    space: str  # "shared" or "global"
    loop_depth: int  # 0 outside any loop
    executions: int
    bytes_requested: int
    wavefronts: int = 0
    ideal_wavefronts: int = 0
    sectors: int = 0
    ideal_sectors: int = 0  # the fewest that could hold the distinct bytes of each execution

    @property
    def bank_conflicts(self) -> int:
        return self.wavefronts - self.ideal_wavefronts

    @property
    def wasted_sectors(self) -> int:
        return self.sectors - self.ideal_sectors


@dataclass(frozen=True)
class KernelCounts:
    launches: int
    accesses: list[Access]  # in PTX order
    opcodes: dict[str, int]  # the instructions by their full opcode, such as "ld.global.f32"
    tma_bytes: dict[str, int]  # what TMA moved to or from global memory, by opcode
    longest_blocks: int  # the instructions of each launch's longest block, summed

    @property
    def instructions(self) -> int:
        """PTX instructions executed, each counted once for a warp however many of its lanes are active."""
        return sum(self.opcodes.values())


@dataclass(frozen=True)
class Counts:
    kernels: dict[str, KernelCounts]
    calls: Counter[str]  # by name without the version: "cuMemAlloc" for cuMemAlloc_v2


def is_emulated() -> bool:
    try:
        return hasattr(ctypes.CDLL("libcuda.so.1"), "pykernelsEmulatorCounts")
    except OSError:
        return False


def reset(library: ctypes.CDLL | None = None, *, sample: bool = False) -> None:
    """Zeroes the counts and starts counting.

    With `sample`, a launch runs only a few of its blocks, whose counts are scaled to the grid. So results are
    wrong until `stop`.
    """
    _entry_point("Reset", library)(sample)


def stop(library: ctypes.CDLL | None = None) -> None:
    """Stops counting, which slows kernels down. The counts so far can still be read."""
    _entry_point("Stop", library)()


def read(library: ctypes.CDLL | None = None) -> Counts:
    """The counts since `reset`."""
    counts = json.loads(_ask("Counts", library))
    kernels = {
        name: KernelCounts(**kernel | {"accesses": [Access(**access) for access in kernel["accesses"]]})
        for name, kernel in counts["kernels"].items()
    }
    return Counts(kernels, Counter(counts["calls"]))


@contextmanager
def zeroed_memory(library: ctypes.CDLL | None = None) -> Iterator[None]:
    """Device memory that is allocated inside starts as zeros, and costs the host only what is written."""
    choose = _entry_point("ZeroNewMemory", library)
    before = choose(True)
    try:
        yield
    finally:
        choose(before)


def executed_kernels(library: ctypes.CDLL | None = None) -> set[str]:
    """The names of all kernels that have run in this process, counted or not."""
    return set(json.loads(_ask("ExecutedKernels", library)))


def cudnn_problems() -> list[list[list[int]]]:
    """Each set of descriptors that the stand-in for cuDNN has been given: x, w, y and the convolution."""
    return json.loads(_ask("CudnnProblems", None))


def last_fault(library: ctypes.CDLL | None = None) -> str | None:
    """The last message that the emulator wrote to stderr."""
    return _ask("LastFault", library) or None


def _entry_point(name: str, library: ctypes.CDLL | None):
    if library is None and not is_emulated():
        raise RuntimeError("the counters need the emulator: start this process with tests/emulator/run")
    return (library or ctypes.CDLL("libcuda.so.1"))[f"pykernelsEmulator{name}"]


def _ask(name: str, library: ctypes.CDLL | None) -> str:
    function = _entry_point(name, library)
    function.restype = ctypes.c_char_p
    answer = function()
    if answer is None:
        raise RuntimeError("the emulator cannot be used in a child forked after cuInit")
    return answer.decode()
