"""A plan's memory and runs on a GPU. Arrays on the host are copied at the boundary."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pykernels import SparseMatrix, _native
from pykernels._arrays import Array, in_library_of, is_on_gpu, readable, writable
from pykernels._cuda import LEGACY_STREAM, stream_handle
from pykernels._device_array import DeviceArray, copy_on_device, dense_strides, download, new_view, upload
from pykernels._libraries import OWN, current_stream, device_view, library_of
from scheduler.buffers import Buffer
from scheduler.commands import Command
from scheduler.devices.base import Device, Native, Runner


class Wish(NamedTuple):
    """A way to run a product: its place in the cost model's order, among those whose kernel has that text."""

    rank: int
    allows_hopper: bool | None = None  # None allows them if they are trusted on this card.
    kernel: str = ""


PLAIN = Wish(0, False, "plain")


class Gpu(Device):
    context: _native.Context

    def __init__(self, context: _native.Context) -> None:
        super().__init__(context)
        self._turns = _native.Turns(context)
        # Kept from run to run, since a caller's graph may refer to them.
        self._stand_ins: WeakKeyDictionary[Buffer, _native.DeviceView] = WeakKeyDictionary()

    def prepare(self, command: Command, guard_out: bool, wish: Wish | None = None) -> _native.Launch:
        return _native.prepare_on_device(self.context, *self._as_native(command), guard_out, wish)

    def specialized(self, matrix: SparseMatrix) -> SparseMatrix | str:
        return "on a GPU, launching a matrix that is small enough takes longer than its product"

    def allocate(self, nbytes: int, stream: int) -> _native.DeviceView:
        return _native.allocate(self._turns, nbytes, stream)

    def part(self, block: _native.DeviceView, buffer: Buffer, offset: int) -> _native.DeviceView:
        strides = dense_strides(buffer.shape, buffer.dtype.itemsize, buffer.order)
        return block.part(buffer.dtype, buffer.shape, strides, offset)

    def runner(self, script: _native.Script, graph_blocks: Sequence[bool]) -> Runner:
        return _native.Player(self._turns, script, graph_blocks)

    def timed(self, script: _native.Script) -> _native.TimedScript:
        return _native.timed_on_device(self.context, script)

    def stream(self, given: object, arrays: Iterable[Array]) -> int:
        if given is not None:
            return stream_handle("run", given)
        streams = (current_stream("run", array) for array in arrays if is_on_gpu(array))
        return next(filter(None, streams), LEGACY_STREAM)

    def take(self, op: str, argument: str, array: Array, stream: int, written: bool) -> Native:
        if not is_on_gpu(array):
            return (writable if written else readable)(op, argument, array)
        view = device_view(op, argument, array, stream, written=written)
        _native.context_of(op, (argument,), [view], self.context)
        return view

    def is_usable(self, array: Native) -> bool:
        return not isinstance(array, np.ndarray) and bool(array.is_dense)

    def stand_in(self, buffer: Buffer, stream: int) -> _native.DeviceView:
        if buffer not in self._stand_ins:
            self._stand_ins[buffer] = new_view(self._turns, buffer.shape, buffer.dtype, stream)
        return self._stand_ins[buffer]

    def copy(self, target: Native, source: Native, stream: int) -> None:
        if isinstance(source, np.ndarray):
            upload(target, source, stream)
        elif isinstance(target, np.ndarray):
            download(source, stream, into=target)
        else:
            copy_on_device("run", target, source, stream)

    def new_result(self, example: Array | None, buffer: Buffer, stream: int) -> tuple[Array, Native]:
        if example is not None and not is_on_gpu(example):
            on_host = np.empty(buffer.shape, buffer.dtype)
            return in_library_of(example, on_host), on_host
        library = OWN if example is None else library_of("run", example)
        result = library.empty("run", self.context, buffer.shape, buffer.dtype, None, stream)
        return result, self.take("run", "a result", result, stream, True)

    def expose(self, array: _native.DeviceView) -> Array:
        return DeviceArray(array)
