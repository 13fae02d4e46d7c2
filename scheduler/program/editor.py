"""What is inside a program. Gradients, converters, front ends and the file reader edit it through this."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from pykernels._internal import MAX_ROUND_AXES, Array, as_dtype, host_copy
from scheduler.inspection import user_line
from scheduler.ir import (
    OPS,
    Buffer,
    Builder,
    Call,
    Command,
    Listing,
    Operand,
    Phase,
    Result,
    Scope,
    View,
    encloses,
)
from scheduler.ir.geometry import as_integers, broadcasts
from scheduler.ir.literals import is_literal, literal_array
from scheduler.ir.regions import overlaps
from scheduler.program.provenance import Provenance
from scheduler.program.rounds import LoopIndex, RoundView, indices_in, whole_of
from scheduler.program.snapshots import Snapshots

RANDOM_KEY = "random_key"
_MAX_BYTES = 2**56  # More than any address space, and far from overflowing an offset.


class Editor:
    """`emit` checks each command as it adds it."""

    def __init__(self, program: Builder) -> None:
        self.program = program
        self.commands: list[Command] = []
        self.named: dict[str, Buffer] = {}  # Inputs and state.
        self.outputs: dict[str, tuple[View, str]] = {}  # With the user's source line.
        self.scalars: dict[tuple[np.dtype[Any], bytes], View] = {}  # The constant for each Python number.
        self.provenance = Provenance()
        self.snapshots = Snapshots()
        self.numbers = itertools.count()  # For new buffers' names, and for loops.
        self.indices: list[LoopIndex] = []  # Of the loops that are open.
        self._counted_down: dict[Buffer, int] = {}  # The indices of backward loops, with their rounds.
        # Exits that have still to leave an outer loop: the scope of that loop's body, and the condition.
        self.outer_exits: list[tuple[Scope, View]] = []
        self.name_counts: Counter[str] = Counter()

        # What new commands get. With no `source`, that is the user's line.
        self.scope: Scope = ()
        self.phase: Phase = "forward"
        self.source: str | None = None
        self.name: str | None = None
        self.keeps_types = False  # `convert` leaves them as they are, as it does those named in `keep=`.

    @contextmanager
    def on_behalf_of(self, command: Command | None) -> Iterator[None]:
        """Meanwhile, new commands get that one's name and source line."""
        before = self.name, self.source
        self.name, self.source = (command.name, command.source) if command else before
        try:
            yield
        finally:
            self.name, self.source = before

    def continue_names_of(self, other: Editor) -> None:
        """So that new buffers and loops will not clash with copies of the other's."""
        self.name_counts = other.name_counts.copy()
        self.numbers = itertools.count(1 + max((n for c in other.commands for n in c.scope), default=-1))

    def listing(self) -> Listing:
        """A temporary that is an output as it stands becomes the result. Any other view is copied to one."""
        if self.scope:
            raise ValueError("compile: a loop is still open; compile after its `with` block")
        self.snapshots.check_end([view for view, _ in self.outputs.values()])
        kept, results = self.provenance.kept, []
        commands = [replace(each, keeps_types=True) if each in kept else each for each in self.commands]
        promoted: dict[Buffer, Buffer] = {}
        for name, (view, source) in self.outputs.items():
            is_free = view.buffer.role == "temporary" and view.buffer not in promoted
            results.append(Buffer(name, view.shape, view.dtype, "output"))
            if is_free and not view.steps:
                promoted[view.buffer] = results[-1]
            else:
                result = View(results[-1])
                commands.append(Command("copy", (view,), result, {"alpha": 1}, (), self.phase, None, source))
        return Listing(tuple(commands), (*self.named.values(), *results)).with_buffers(promoted)

    def declare(self, op: str, name: str, shape: Any, dtype: Any, **properties: Any) -> View:
        shape, dtype = checked_type(op, shape, dtype)
        numbered = self._numbered(name)
        name = name if properties.get("role") in ("input", "state") else numbered
        return View(Buffer(str(name), shape, dtype, program=self.program, **properties))

    def _numbered(self, name: str) -> str:
        self.name_counts[name] += 1
        return name if self.name_counts[name] == 1 else f"{name}#{self.name_counts[name]}"

    def name_as_gradient(self, gradient: View, of: View) -> None:
        """Which of its temporaries a gradient's rule returns is known only once it has made them."""
        gradient.buffer.rename(self._numbered(f"{of.buffer.name}.grad"))

    def temporary(self, shape: Any, dtype: Any, name: str | None = None, contiguous: bool = False) -> View:
        if not name and self.name:
            name = f"{self.name}:backward" if self.phase == "backward" else self.name
        name = name or f"t{next(self.numbers)}"
        return self.declare("buffer", name, shape, dtype, scope=self.scope, contiguous=contiguous)

    def constant(self, op: str, argument: str, array: Array, name: str | None = None) -> View:
        array = host_copy(op, argument, array)
        name = name or f"c{next(self.numbers)}"
        return self.declare("constant", name, array.shape, array.dtype, role="constant", initial=array)

    def random_key(self) -> View:
        """One that no other use, round or run gets. The first comes from NumPy's global generator."""
        if RANDOM_KEY not in self.named:
            first = np.array(np.random.randint(2**62, dtype=np.int64))
            new = self.declare("state", RANDOM_KEY, (), first.dtype, role="state", initial=first)
            self.named[RANDOM_KEY] = new.buffer
        state = View(self.named[RANDOM_KEY])
        if state.buffer.role != "state" or state.shape or state.dtype != np.int64:
            raise ValueError(f"dropout draws from the state {RANDOM_KEY!r}, but that name is taken")
        return self.program.copy(self.program.add(state, 1, out=state))

    def operands(self, op: str, operands: Sequence[Operand], out: View | None) -> tuple[View, ...]:
        if out is not None:
            self.check_view(op, "out", out, self.scope)
        given = [
            each if isinstance(each, View) or is_literal(each) else self.constant(op, "an operand", each)
            for each in operands
        ]
        typed = [view for view in (*given, out) if isinstance(view, View)]
        dtype = typed[0].dtype if typed else np.result_type(bool, *map(np.asarray, given))
        views = tuple(each if isinstance(each, View) else self.literal(op, each, dtype) for each in given)
        for view in views:
            self.check_view(op, "an operand", view, self.scope)
        return views

    def literal(self, op: str, value: Any, dtype: np.dtype[Any]) -> View:
        if isinstance(value, bool) and dtype.kind != "b":  # Most likely what == made of two views.
            raise TypeError(f"{op}: an operand is {value}, but must be a number; for ==, use np.equal")
        array = literal_array(op, value, dtype)
        if array.ndim:
            return self.constant("constant", "array", array)
        key = (array.dtype, array.tobytes())
        if key not in self.scalars:
            self.scalars[key] = self.constant("constant", "array", array, str(array))
        return self.scalars[key]

    def emit(
        self, op: str, operands: Sequence[Operand], out: View | None = None, /, **attributes: Any
    ) -> View:
        """Adds a command, and gives its first result."""
        return self.emit_all(op, operands, () if out is None else (out,), **attributes)[0]

    def emit_all(
        self,
        op: str,
        operands: Sequence[Operand],
        outs: Sequence[View] = (),
        name: str | None = None,
        /,
        **attributes: Any,
    ) -> tuple[View, ...]:
        """Adds a command, and gives all its results. Without `outs`, each gets a new buffer."""
        out = outs[0] if outs else None
        inputs = self.operands(op, operands, out)
        found = OPS[op].result(Call(op, inputs, attributes, out))
        results = found if isinstance(found, list) else [found]
        if outs:
            self.check_outs(op, outs, results, OPS[op].operands.elementwise)
        outs = tuple(outs) or tuple([self.temporary(*result, name) for result in results])
        name, source = name or self.name, self.source or user_line()
        command = Command(op, inputs, outs[0], attributes, self.scope, self.phase, name, source, outs[1:])
        self.snapshots.note(command)
        if self.indices:
            self._check_counts(command)
            self._add_in_loop(command)
        elif command.counts:
            raise ValueError(f"{op}: it must be inside a loop")
        else:
            self._add(command)
        return outs

    def _add(self, command: Command) -> None:
        self.commands.append(command)
        if self.keeps_types:
            self.provenance.kept.add(command)

    def check_outs(
        self, op: str, outs: Sequence[View], results: Sequence[Result], may_broadcast: bool
    ) -> None:
        if len(outs) != len(results):
            raise ValueError(f"{op}: it has {len(results)} results, but is given {len(outs)} to write")
        for out, (shape, dtype) in zip(outs, results, strict=True):
            self.check_view(op, "out", out, self.scope)
            if out.buffer.is_read_only:
                remedy = "declare it with donate=True" if out.buffer.role == "input" else "make it state"
                raise ValueError(
                    f"{op}: out is the {out.buffer.role} {out}, which is never written; {remedy}"
                )
            if out.dtype != dtype:
                raise TypeError(f"{op}: the result is {dtype} but out is {out.dtype}; convert it with cast")
            if out.shape != shape and not (may_broadcast and broadcasts(shape, out.shape)):
                raise ValueError(f"{op}: out is {out.shape}, but the result is {shape}")
        for first, second in itertools.combinations(outs, 2):
            if overlaps(whole_of(first), whole_of(second)):
                raise ValueError(f"{op}: its results {first} and {second} may overlap, but both are written")

    def _check_counts(self, command: Command) -> None:
        """Kernels trust a count to stay inside its table."""
        sizes = {index.buffer: index.rounds for index in self.indices} | self._counted_down
        if any(out.buffer in sizes for out in command.outs) and not command.row.flow.bracket:
            raise ValueError(f"{command.op}: out is the count of a loop, which only that loop may write")
        out = command.out
        if command.row.flow.counts_down and out.buffer.scope == self.scope and not out.steps:
            self._counted_down[out.buffer] = command.attributes["rounds"]
        loops = [index.buffer for index in self.indices]
        depths = [loops.index(view.buffer) for view in command.counts if view.buffer in loops]
        known = tuple(
            sizes[view.buffer] for view in command.counts if view.buffer in sizes and not view.steps
        )
        if command.counts and (
            depths != sorted(set(depths))
            or not len(command.counts) == len(known) <= MAX_ROUND_AXES
            or command.inputs[0].shape[: len(known)] != known
        ):
            raise ValueError(
                f"{command.op}: the table needs an axis for each of the loops whose counts it takes"
            )

    def _add_in_loop(self, command: Command) -> None:
        """A view through `loop.index` is copied out before the command, and back after it."""
        inputs, outs, copies = tuple(map(self.fetched, command.inputs)), list(command.outs), []
        for number, out in enumerate(outs):
            if isinstance(out, RoundView):
                stored, steps = out.stored_part()
                part = self.fetched(stored) if command.beta else self.temporary(stored.shape, stored.dtype)
                outs[number] = part.through(steps)
                copies.append((stored, part))
        self._add(command.on(inputs, *outs))
        for stored, part in copies:
            self.emit("write_round", (stored.table, part, *stored.counts), stored.table)

    def fetched(self, view: View) -> View:
        """The view itself, or a copy of this round's part if it goes through `loop.index`."""
        if not isinstance(view, RoundView):
            return view.count if isinstance(view, LoopIndex) else view
        stored, steps = view.stored_part()
        return self.emit("read_round", (stored.table, *stored.counts)).through(steps)

    def check_view(self, op: str, argument: str, view: object, scope: Scope) -> None:
        if not isinstance(view, View):
            raise TypeError(
                f"{op}: {argument} is a {type(view).__name__}, but must be a view of this program"
            )
        if view.buffer.program is not self.program:
            raise ValueError(f"{op}: {argument} is {view}, which belongs to another program")
        for index in indices_in(view):
            if index not in self.indices or not encloses(index.scope, scope):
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
    def check_name(op: str, name: object, taken: dict[str, Any]) -> None:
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
