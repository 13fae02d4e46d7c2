"""A program under construction: its buffers, its commands, and the checks on each as it is added."""

from __future__ import annotations

import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import prod
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pykernels._arrays import Array
from pykernels._dtypes import as_dtype
from pykernels._native import MAX_ROUND_AXES
from pykernels._transfer import host_copy
from scheduler.autodiff.by_round import gradients_by_round
from scheduler.buffers import Buffer, Scope, encloses
from scheduler.builder import Builder, Operand
from scheduler.commands import Command, Listing, Phase
from scheduler.geometry import as_integers
from scheduler.literals import as_integer, is_literal, literal_array
from scheduler.loop import Loop
from scheduler.ops import OPS
from scheduler.ops.row import Call, Result, shared_dtype
from scheduler.provenance import Derivative, Provenance
from scheduler.rounds import LoopIndex, RoundView, indices_in
from scheduler.views import View

_PACKAGE = os.path.dirname(__file__) + os.sep
_MAX_BYTES = 2**56  # More than any address space, and far from overflowing an offset.


class Program(Builder):
    """A list of commands over buffers. Nothing is computed until it is compiled and run."""

    def __init__(self) -> None:
        self._commands: list[Command] = []
        self._named: dict[str, Buffer] = {}
        self._outputs: dict[str, tuple[View, str]] = {}  # With the user's source line.
        self._scalars: dict[tuple[np.dtype[Any], bytes], View] = {}
        self._provenance = Provenance()
        self._name_counts: Counter[str] = Counter()
        self._numbers = itertools.count()
        self._scope: Scope = ()
        self._indices: list[LoopIndex] = []  # Of the loops that are open.
        self._phase: Phase = "forward"
        self._source: str | None = None  # For new commands, in place of the user's line.
        self._name: str | None = None  # For new commands that are given none.

    def input(self, name: str, shape: int | Sequence[int], dtype: DTypeLike, *, donate: bool = False) -> View:
        """An array that each run is given. A donated one may be written, and is undefined afterwards."""
        self._check_name("input", name, self._named)
        view = self._new("input", name, shape, dtype, role="input", donated=bool(donate))
        self._named[name] = view.buffer
        return view

    def state(self, name: str, initial: Array) -> View:
        """A copy of `initial` that commands may write, and that each plan keeps from run to run."""
        self._check_name("state", name, self._named)
        array = host_copy("state", repr(name), initial)
        view = self._new("state", name, array.shape, array.dtype, role="state", initial=array)
        self._named[name] = view.buffer
        return view

    def constant(self, array: Array, *, name: str | None = None) -> View:
        """A copy of `array` that is never written."""
        return self._constant("constant", "array", array, name)

    def _constant(self, op: str, argument: str, array: Array, name: str | None = None) -> View:
        array = host_copy(op, argument, array)
        name = name or f"c{next(self._numbers)}"
        return self._new("constant", name, array.shape, array.dtype, role="constant", initial=array)

    def buffer(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        contiguous: bool = False,
        name: str | None = None,
    ) -> View:
        """Memory to write with `out=`. A contiguous one is never merged into a strided part of another."""
        name = name or f"t{next(self._numbers)}"
        return self._new("buffer", name, shape, dtype, scope=self._scope, contiguous=bool(contiguous))

    def output(self, name: str, view: View) -> None:
        """Makes what `view` holds when the program ends a result of each run."""
        self._check_name("output", name, self._outputs)
        self._check_view("output", repr(name), view, scope=())
        self._outputs[name] = view, _user_line()

    def gradients(self, y: View, wrt: Sequence[View], *, seed: Operand | None = None) -> list[View]:
        """Adds the commands that give the gradient of `sum(seed * y)` in each of `wrt`.

        If a view of `wrt` was written more than once, this is the gradient in the last value that `y` used.
        """
        op = "gradients"
        if isinstance(wrt, View):
            raise TypeError(f"{op}: wrt is one view, but must be a list of them")
        wrt = list(wrt)
        for argument, view in [("y", y), *(("an item of wrt", view) for view in wrt)]:
            self._check_view(op, argument, view, self._scope)
            shared_dtype(op, [view], "f")
        if seed is None and y.size != 1:
            raise ValueError(f"{op}: y is {y.shape} and not one number, so give a seed of that shape")
        _, seed = self._operands(op, (y, np.ones(y.shape, y.dtype) if seed is None else seed), None)
        shared_dtype(op, [y, seed], "f")
        if seed.shape != y.shape:
            raise ValueError(f"{op}: seed is {seed.shape}, but must have y's shape {y.shape}")

        before, phase = list(self._commands), self._phase
        self._phase = "backward"
        try:
            y, seed = self._fetched(y), self._fetched(seed)
            if self._is_used(seed, before):  # Loss scaling must be able to tell the seed from other values.
                seed = self.copy(seed)
            last = self._commands[-1:]
            results = gradients_by_round(self, y, wrt, seed)
        except BaseException:
            self._commands, self._phase = before, phase
            raise
        self._phase = "update"
        sweep = self._commands[self._commands.index(last[0]) + 1 if last else 0 :]
        self._provenance.derivatives.append(Derivative(seed, tuple(results), tuple(sweep)))
        return results

    def _is_used(self, view: View, commands: Sequence[Command]) -> bool:
        used = (each for command in commands for each in (*command.inputs, command.out))
        return any(each.buffer is view.buffer for each in itertools.chain(self._scalars.values(), used))

    def loop(self, rounds: int) -> AbstractContextManager[Loop]:
        """Runs the commands of the `with` block up to `rounds` times. Outer buffers carry values."""
        return self._loop(rounds, None)

    @contextmanager
    def _loop(self, rounds: int, count: View | None) -> Iterator[Loop]:
        rounds = as_integer("loop", "rounds", rounds)
        if rounds < 0:
            raise ValueError(f"loop: rounds is {rounds}, but may not be negative")
        first, outer, number = len(self._commands), self._scope, next(self._numbers)
        count = self._emit("loop", (), count, None, loop=number, rounds=rounds)
        self._scope = (*outer, number)
        loop = Loop(self, self._scope, count, rounds)
        self._indices.append(loop.index)
        try:
            yield loop
            self._emit("end_loop", loop._watched, count, None, loop=number, below=loop._below)
        except BaseException:
            del self._commands[first:]
            raise
        finally:
            self._scope = outer
            self._indices.pop()
        if not rounds:
            del self._commands[first:]
            self.fill(count, 0)

    def _blank_successor(self) -> Program:
        """An empty program, whose new buffers and loops will not clash with copies of this one's."""
        successor, loops = Program(), (number for command in self._commands for number in command.scope)
        successor._name_counts = self._name_counts.copy()
        successor._numbers = itertools.count(1 + max(loops, default=-1))
        return successor

    def _listing(self) -> Listing:
        """A temporary that is an output as it stands becomes the result. Any other view is copied to one."""
        if self._scope:
            raise ValueError("compile: a loop is still open; compile after its `with` block")
        commands, results = list(self._commands), []
        promoted: dict[Buffer, Buffer] = {}
        for name, (view, source) in self._outputs.items():
            is_free = view.buffer.role == "temporary" and view.buffer not in promoted
            results.append(Buffer(name, view.shape, view.dtype, "output"))
            if is_free and not view.steps:
                promoted[view.buffer] = results[-1]
            else:
                result = View(results[-1])
                commands.append(Command("copy", (view,), result, {"alpha": 1}, (), self._phase, None, source))
        return Listing(tuple(commands), (*self._named.values(), *results)).with_buffers(promoted)

    def _new(self, op: str, name: str, shape: Any, dtype: Any, **properties: Any) -> View:
        shape, dtype = checked_type(op, shape, dtype)
        self._name_counts[name] += 1
        if self._name_counts[name] > 1 and properties.get("role") not in ("input", "state"):
            name = f"{name}#{self._name_counts[name]}"
        return View(Buffer(str(name), shape, dtype, program=self, **properties))

    def _operands(self, op: str, operands: Sequence[Operand], out: View | None) -> tuple[View, ...]:
        if out is not None:
            self._check_view(op, "out", out, self._scope)
        given = [
            each if isinstance(each, View) or is_literal(each) else self._constant(op, "an operand", each)
            for each in operands
        ]
        typed = [view for view in (*given, out) if isinstance(view, View)]
        dtype = typed[0].dtype if typed else np.result_type(bool, *map(np.asarray, given))
        views = tuple(each if isinstance(each, View) else self._literal(op, each, dtype) for each in given)
        for view in views:
            self._check_view(op, "an operand", view, self._scope)
        return views

    def _literal(self, op: str, value: Any, dtype: np.dtype[Any]) -> View:
        if isinstance(value, bool) and dtype.kind != "b":  # Most likely what == made of two views.
            raise TypeError(f"{op}: an operand is {value}, but must be a number; == does not compare views")
        array = literal_array(op, value, dtype)
        if array.ndim:
            return self.constant(array)
        key = (array.dtype, array.tobytes())
        if key not in self._scalars:
            self._scalars[key] = self.constant(array, name=str(array))
        return self._scalars[key]

    def _emit(
        self, op: str, operands: Sequence[Operand], out: View | None, name: str | None, /, **attributes: Any
    ) -> View:
        inputs, name = self._operands(op, operands, out), name or self._name
        shape, dtype = OPS[op].result(Call(op, inputs, attributes, out))
        if out is None:
            out = self.buffer(shape, dtype, name=name)
        elif out.buffer.is_read_only:
            remedy = "declare it with donate=True" if out.buffer.role == "input" else "make it state"
            raise ValueError(f"{op}: out is the {out.buffer.role} {out}, which is never written; {remedy}")
        elif out.dtype != dtype:
            raise TypeError(f"{op}: the result is {dtype} but out is {out.dtype}; convert it with cast")
        elif out.shape != shape and not (OPS[op].elementwise and _broadcasts(shape, out.shape)):
            raise ValueError(f"{op}: out is {out.shape}, but the result is {shape}")
        command = Command(
            op, inputs, out, attributes, self._scope, self._phase, name, self._source or _user_line()
        )
        if self._indices:
            self._check_counts(command)
            self._add_in_loop(command)
        elif command.counts:
            raise ValueError(f"{op}: it must be inside a loop")
        else:
            self._commands.append(command)
        return out

    def _check_counts(self, command: Command) -> None:
        """Kernels trust a count to stay inside its table."""
        counts = [index.buffer for index in self._indices]
        if command.out.buffer in counts and not command.row.bracket:
            raise ValueError(f"{command.op}: out is the count of a loop, which only that loop may write")
        known = [
            counts.index(view.buffer) for view in command.counts if view.buffer in counts and not view.steps
        ]
        if command.counts and (
            known != sorted(set(known))
            or not len(command.counts) == len(known) <= MAX_ROUND_AXES
            or command.inputs[0].shape[: len(known)] != tuple(self._indices[depth].rounds for depth in known)
        ):
            raise ValueError(
                f"{command.op}: the table needs an axis for each of the loops whose counts it takes"
            )

    def _add_in_loop(self, command: Command) -> None:
        """A view through `loop.index` is copied out before the command, and back after it."""
        inputs, out = tuple(map(self._fetched, command.inputs)), command.out
        if not isinstance(out, RoundView):
            self._commands.append(command.on(inputs, out))
            return
        stored, steps = out.stored_part()
        part = self._fetched(stored) if command.beta else self.buffer(stored.shape, stored.dtype)
        self._commands.append(command.on(inputs, part.through(steps)))
        self._emit("write_round", (stored.table, part, *stored.counts), stored.table, None)

    def _fetched(self, view: View) -> View:
        if not isinstance(view, RoundView):
            return view.count if isinstance(view, LoopIndex) else view
        stored, steps = view.stored_part()
        return self._emit("read_round", (stored.table, *stored.counts), None, None).through(steps)

    def _check_view(self, op: str, argument: str, view: object, scope: Scope) -> None:
        if not isinstance(view, View):
            raise TypeError(
                f"{op}: {argument} is a {type(view).__name__}, but must be a view of this program"
            )
        if view.buffer.program is not self:
            raise ValueError(f"{op}: {argument} is {view}, which belongs to another program")
        for index in indices_in(view):
            if index not in self._indices or not encloses(index.scope, scope):
                raise ValueError(
                    f"{op}: {argument} uses loop.index outside its loop; use loop.count, or "
                    "make a buffer before the loop and write it with out="
                )
        if not encloses(view.buffer.scope, scope):
            raise ValueError(
                f"{op}: {argument} is {view}, which was made inside a loop and does not outlive it; "
                "make a buffer before the loop, and write it with out="
            )

    @staticmethod
    def _check_name(op: str, name: object, taken: dict[str, Any]) -> None:
        if not isinstance(name, str):
            raise TypeError(f"{op}: name is a {type(name).__name__}, but must be a str")
        if name in taken:
            raise ValueError(f"{op}: the name {name!r} is already taken")


def checked_type(op: str, shape: Any, dtype: Any) -> Result:
    """The shape and dtype of a new buffer."""
    shape, dtype = as_integers(op, "shape", shape), as_dtype(op, "dtype", dtype)
    if min(shape, default=0) < 0:
        raise ValueError(f"{op}: shape is {shape}, but every size must be known, and none negative")
    if prod(filter(None, shape)) * dtype.itemsize > _MAX_BYTES:
        raise ValueError(f"{op}: the shape {shape} is too large for any memory")
    return shape, dtype


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _user_line() -> str:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE) or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
