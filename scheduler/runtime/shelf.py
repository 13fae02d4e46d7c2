"""Keeps a plan's command lists in few bytes while nothing reads them.

A run needs only the script. The lists are for `explain`, `report` and `save`, and as objects they take
some 10 MiB for a training step of GPT-2, which a cache of plans would pay for each shape.
"""

import io
import pickle
import zlib
from collections.abc import Callable, Container
from dataclasses import fields
from operator import attrgetter
from typing import Any

from scheduler.ir import Buffer, Command, Listing, Record, View
from scheduler.ir.geometry import Placement, Reshape, Slice, Transpose
from scheduler.planner import Compiled

_FIELDS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    kind: attrgetter(*(each.name for each in fields(kind))) for kind in (Buffer, Command, Listing)
}
_PLAIN = {Record, Placement, Reshape, Slice, Transpose, View, complex, range, type}


class Shelf:
    def __init__(self, compiled: Compiled) -> None:
        self._compiled: Compiled | None = compiled
        self._packed: tuple[bytes, list[object]] | None = None

    @property
    def compiled(self) -> Compiled:
        if (compiled := self._compiled) is None:
            assert self._packed is not None
            compiled = self._compiled = Compiled(*_Unpacker(*self._packed).load())
        return compiled

    def pack(self) -> None:
        if self._packed is None:
            file = io.BytesIO()
            packer = _Packer(file, self.compiled.assembly.arena.buffer_offsets)
            packer.dump(tuple(self.compiled))
            self._packed = zlib.compress(file.getbuffer(), 1), packer.kept
        self._compiled = None


def _kept(number: int) -> object:
    """Stands for an object that is not packed."""
    raise AssertionError("the unpacker has its own")


class _Packer(pickle.Pickler):
    """Arrays, matrices and the buffers that the plan knows stay as they are, in `kept`."""

    def __init__(self, file: io.BytesIO, placed: Container[Buffer]) -> None:
        super().__init__(file)
        self.kept: list[object] = []
        self._placed = placed

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is View and not value.is_long:
            return View, (value.buffer, value.parent, value.step)
        is_known = kind is Buffer and (value.role != "temporary" or value in self._placed)
        if kind in _FIELDS and not is_known:
            return kind, _FIELDS[kind](value)
        if kind in _PLAIN or value is _kept:
            return NotImplemented
        self.kept.append(value)
        return _kept, (len(self.kept) - 1,)


class _Unpacker(pickle.Unpickler):
    """It reads only what this process has packed."""

    def __init__(self, data: bytes, kept: list[object]) -> None:
        super().__init__(io.BytesIO(zlib.decompress(data)))
        self._kept = kept

    def find_class(self, module: str, name: str) -> Any:
        is_kept = (module, name) == (__name__, _kept.__name__)
        return self._kept.__getitem__ if is_kept else super().find_class(module, name)
