"""A plan's memory and runs on the CPU, in NumPy arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels import SparseMatrix
from pykernels._internal import (
    Array,
    check_no_stream,
    in_library_of,
    native,
    pages,
    readable,
    staged_for_host,
    why_host_cannot_compile,
    with_generated_code,
    writable,
)
from scheduler.devices.base import Device, Runner
from scheduler.ir import ALIGNMENT, Buffer, Command
from scheduler.ops.staged import loop_nest


class Cpu(Device):
    def __init__(self) -> None:
        super().__init__(None)

    def prepare(self, command: Command, guard_out: bool) -> native.Launch:
        if command.staging:
            return staged_for_host(*loop_nest(command))
        return native.prepare(*self._as_native(command))

    def why_no_staging(self) -> str | None:
        return why_host_cannot_compile()

    def stages_copies(self) -> bool:
        return True

    def specialized(self, matrix: SparseMatrix) -> SparseMatrix | str:
        try:
            return with_generated_code(self._here(matrix))
        except OSError as error:  # Some systems forbid executable memory.
            return str(error)

    def adopted(self, buffer: Buffer, values: NDArray[Any]) -> NDArray[np.bool_]:
        stored = values.transpose(buffer.axes)
        if stored.flags.c_contiguous and stored.ctypes.data % ALIGNMENT == 0:
            return stored.reshape(-1).view(np.bool_)
        block = self.allocate(buffer.nbytes, 0)
        self.initialize(self.part(block, buffer, 0), values)
        return block

    def allocate(self, nbytes: int, stream: int) -> NDArray[np.bool_]:
        try:
            return pages.zeroed_bytes(nbytes)
        except MemoryError:
            raise MemoryError(f"could not allocate the {nbytes} bytes that the plan needs") from None

    def initialize(self, target: NDArray[Any], values: NDArray[Any]) -> None:
        """New memory is zero already, and takes none of the system's until it is written."""
        if not pages.is_zero_bits(values):
            target[...] = values

    def part(self, block: NDArray[np.bool_], buffer: Buffer, offset: int) -> NDArray[Any]:
        order = buffer.axes
        flat = block[offset : offset + buffer.nbytes].view(buffer.dtype)
        return flat.reshape([buffer.shape[axis] for axis in order]).transpose(np.argsort(order))

    def runner(self, script: native.Script, graph_blocks: Sequence[bool]) -> Runner:
        return _Runner(script)

    def timed(self, script: native.Script) -> native.TimedScript:
        return native.timed_on_host(script)

    def stream(self, given: object, arrays: Iterable[Array]) -> int:
        check_no_stream("run", given)
        return 0

    def take(self, op: str, argument: str, array: Array, stream: int, written: bool) -> NDArray[Any]:
        return (writable if written else readable)(op, argument, array)

    def is_usable(self, array: NDArray[Any]) -> bool:
        flags = array.flags
        return flags.c_contiguous and flags.aligned

    def stand_in(self, buffer: Buffer, stream: int) -> NDArray[Any]:
        return np.empty(buffer.shape, buffer.dtype)

    def copy(self, target: NDArray[Any], source: NDArray[Any], stream: int) -> None:
        target[...] = source

    def new_result(self, example: Array | None, buffer: Buffer, stream: int) -> tuple[Array, NDArray[Any]]:
        result = np.empty(buffer.shape, buffer.dtype)
        return in_library_of(example, result), result

    def expose(self, array: NDArray[Any]) -> Array:
        return array.view()


def evaluate(command: Command) -> list[NDArray[Any]]:
    """The results of a command whose inputs are whole constants."""
    cpu = Cpu()
    launch, script = cpu.prepare(command, guard_out=False), native.Script()
    results = [pages.lasting_zeros(out.shape, out.dtype) for out in command.outs]
    arrays: list[Any] = [*(view.buffer.initial for view in command.inputs), *results]
    script.add_call(launch, [(block, 0) for block in range(len(arrays))], (len(arrays), 0), command.label)
    script.play([*arrays, cpu.allocate(launch.workspace_bytes, 0)])
    return results


class _Runner:
    def __init__(self, script: native.Script) -> None:
        self._script = script

    def run(self, blocks: Sequence[NDArray[Any]], stream: int) -> None:
        self._script.play(blocks)

    def synchronize(self) -> None:
        """A run on the CPU has ended when it returns."""
