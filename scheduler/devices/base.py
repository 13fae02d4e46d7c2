"""What a plan asks of its device."""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pykernels import SparseMatrix
from pykernels._internal import Array, moved_to, native, rows_of
from scheduler.devices.constants import HeldConstants
from scheduler.ir import Buffer, Command
from scheduler.ir.regions import native_operand

# An array as the C++ module takes it: a NumPy array on the host, and a DeviceView on a GPU.
Native: TypeAlias = Any
Preparer: TypeAlias = Callable[[Command, bool], native.Launch]  # As `Device.prepare`.


class Runner(Protocol):
    def run(self, blocks: Sequence[Native], stream: int) -> None: ...
    def synchronize(self) -> None: ...


class Device(ABC):
    """Plans that share state share one of these, and its lock makes their runs take turns."""

    def __init__(self, context: native.Context | None) -> None:
        self.context = context
        self.lock = threading.Lock()
        self.constants = HeldConstants()
        self._matrices: weakref.WeakKeyDictionary[SparseMatrix, SparseMatrix] = weakref.WeakKeyDictionary()
        _all_devices.add(self)

    # Compiling.

    @abstractmethod
    def prepare(self, command: Command, guard_out: bool) -> native.Launch:
        """With `guard_out`, the command's result must not land once the run has stopped."""

    @abstractmethod
    def specialized(self, matrix: SparseMatrix) -> SparseMatrix | str:
        """The matrix with code generated for it, or else why that would be no faster."""

    @abstractmethod
    def why_no_staging(self) -> str | None:
        """Why it cannot generate code for elementwise work, if it cannot."""

    def stages_copies(self) -> bool:
        """Whether generated code is better for a loop's copies than the copy kernel.

        It then uses `table[loop.index]` where it lies, and each thread copies the rows that its cache holds.
        """
        return False

    def bundle_words(self) -> int:
        """The room for a bundle's jobs. It is 0 where launches are too cheap to repay compiling one."""
        return 0

    def adopted(self, buffer: Buffer, values: NDArray[Any]) -> Native | None:
        """A block for that buffer alone, where blocks are cheap. It may be the very memory of `values`."""
        return None

    @abstractmethod
    def allocate(self, nbytes: int, stream: int) -> Native: ...

    def initialize(self, target: Native, values: Native) -> None:
        """Writes to memory that `allocate` has just given."""
        self.copy(target, values, 0)

    @abstractmethod
    def part(self, block: Native, buffer: Buffer, offset: int) -> Native:
        """The buffer, with the strides that layout chose, at a byte offset in the block."""

    @abstractmethod
    def runner(self, script: native.Script, graph_blocks: Sequence[bool]) -> Runner:
        """`graph_blocks` says which blocks of memory a CUDA graph may refer to."""

    @abstractmethod
    def timed(self, script: native.Script) -> native.TimedScript: ...

    def _here(self, matrix: SparseMatrix) -> SparseMatrix:
        """One that is elsewhere is copied, once."""
        if rows_of(matrix).context is self.context:
            return matrix
        if matrix not in self._matrices:
            self._matrices[matrix] = moved_to(matrix, self.context)
        return self._matrices[matrix]

    def _as_native(
        self, command: Command
    ) -> tuple[native.Operation, list[native.Operand], list[native.Operand]]:
        kernel = command.row.kernel
        assert kernel is not None
        if "matrix" in command.attributes:
            command = command.with_attributes(matrix=self._here(command.attributes["matrix"]))
        operation = kernel(command) if command.packed_from is None else kernel(command).with_packing()
        return operation, list(map(native_operand, command.operands)), list(map(native_operand, command.outs))

    # Running.

    @abstractmethod
    def stream(self, given: object, arrays: Iterable[Array]) -> int: ...

    @abstractmethod
    def take(self, op: str, argument: str, array: Array, stream: int, written: bool) -> Native: ...

    @abstractmethod
    def is_usable(self, array: Native) -> bool:
        """Whether the kernels were prepared for it: dense, aligned and on this device."""

    @abstractmethod
    def stand_in(self, buffer: Buffer, stream: int) -> Native:
        """Usable memory for an input or output that is not."""

    @abstractmethod
    def copy(self, target: Native, source: Native, stream: int) -> None: ...

    @abstractmethod
    def new_result(self, example: Array | None, buffer: Buffer, stream: int) -> tuple[Array, Native]:
        """An array of `example`'s library."""

    @abstractmethod
    def expose(self, array: Native) -> Array:
        """The plan's own memory, as users get it."""


def prepare_all(commands: Sequence[Command], prepare: Preparer) -> list[native.Launch | None]:
    """None for the ends and exits of loops."""
    can_stop = any(command.can_stop for command in commands)

    def launch(command: Command) -> native.Launch:
        return prepare(command, can_stop and (bool(command.scope) or command.writes_state))

    return [launch(command) if not command.row.flow.bracket else None for command in commands]


def overlap(first: Native, second: Native) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second) and native.arrays_overlap(first, second)
    return type(first) is type(second) and bool(first.overlaps(second))


def overlaps_itself(array: Native) -> bool:
    if isinstance(array, np.ndarray):
        return not array.flags.c_contiguous and native.overlaps_itself(array)
    return bool(array.overlaps_itself())


_all_devices: weakref.WeakSet[Device] = weakref.WeakSet()


def _unlock_all() -> None:
    """The thread that held a lock does not exist in a forked child."""
    for device in _all_devices:
        device.lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_all)
