"""A plan's memory and runs on the CPU, in NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels import SparseMatrix, _native
from pykernels._arrays import Array, in_library_of, readable, writable
from pykernels._cuda import check_no_stream
from pykernels._specializing import why_code_would_lose
from scheduler.buffers import ALIGNMENT, Buffer
from scheduler.commands import Command
from scheduler.devices.base import Device, Runner
from scheduler.regions import last_placed


class Cpu(Device):
    def __init__(self) -> None:
        super().__init__(None)

    def prepare(self, command: Command, guard_out: bool) -> _native.Launch:
        return _native.prepare(*self._as_native(command))

    def specialized(self, matrix: SparseMatrix) -> SparseMatrix | str:
        matrix = self._here(matrix)
        try:
            return why_code_would_lose(matrix._rows) or matrix._written_out
        except OSError as error:  # Some systems forbid executable memory.
            return str(error)

    def packed_weights(self, command: Command) -> NDArray[Any] | None:
        weights = command.inputs[1]
        launch, buffer = self.prepare(command.with_attributes(packed=weights), False), weights.buffer
        if not launch.packed_bytes:
            return None
        block = self.allocate(buffer.nbytes, 0)
        self.part(block, buffer, 0)[...] = buffer.initial
        packed = self.allocate(launch.packed_bytes, 0).view(buffer.dtype)
        launch.pack(block.view(buffer.dtype)[last_placed(weights)[1].offset :], packed)
        return packed

    def allocate(self, nbytes: int, stream: int) -> NDArray[np.bool_]:
        try:
            memory = np.empty(nbytes + ALIGNMENT, np.bool_)  # The one type of a byte that the C++ knows.
        except MemoryError:
            raise MemoryError(f"could not allocate the {nbytes} bytes that the plan needs") from None
        start = -memory.ctypes.data % ALIGNMENT
        return memory[start : start + nbytes]

    def part(self, block: NDArray[np.bool_], buffer: Buffer, offset: int) -> NDArray[Any]:
        order = buffer.order or range(len(buffer.shape))
        flat = block[offset : offset + buffer.nbytes].view(buffer.dtype)
        return flat.reshape([buffer.shape[axis] for axis in order]).transpose(np.argsort(order))

    def runner(self, script: _native.Script, graph_blocks: Sequence[bool]) -> Runner:
        return _Runner(script)

    def timed(self, script: _native.Script) -> _native.TimedScript:
        return _native.timed_on_host(script)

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


def evaluate(command: Command) -> NDArray[Any]:
    """The result of a command whose inputs are whole constants."""
    cpu = Cpu()
    launch, script = cpu.prepare(command, guard_out=False), _native.Script()
    result = np.empty(command.out.shape, command.out.dtype)
    arrays: list[Any] = [*(view.buffer.initial for view in command.inputs), result]
    script.add_call(launch, [(block, 0) for block in range(len(arrays))], (len(arrays), 0), command.label)
    script.play([*arrays, cpu.allocate(launch.workspace_bytes, 0)])
    return result


class _Runner:
    def __init__(self, script: _native.Script) -> None:
        self._script = script

    def run(self, blocks: Sequence[NDArray[Any]], stream: int) -> None:
        self._script.play(blocks)

    def synchronize(self) -> None:
        """A run on the CPU has ended when it returns."""
