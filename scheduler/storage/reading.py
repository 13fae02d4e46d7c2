"""From a file's records to a listing. A `Program` builds it, and so checks each command."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, TypeVar

from pykernels import SparseMatrix
from scheduler.ir import OPS, Buffer, Listing, Phase, Role, View
from scheduler.ir.fields import (
    COUNT,
    COUNTS,
    DTYPE,
    FLAG,
    NUMBER,
    OBJECT,
    TEXT,
    Fields,
    Unknown,
    list_of,
    one_of,
)
from scheduler.planner.options import Options, checked_options
from scheduler.program import Program, editor_of
from scheduler.program.editor import checked_type
from scheduler.program.loop import Loop, open_loop
from scheduler.storage import limits
from scheduler.storage.container import Reader, decode_record
from scheduler.storage.steps import apply_step

_Item = TypeVar("_Item")
_ROLES = ("input", "output", "state", "constant", "temporary")
_KIND = one_of(
    "kind of record", ("plan", *_ROLES, "view", "matrix", "command", "loop", "exit_if", "end_loop")
)
_PHASE = one_of("phase", ("forward", "backward", "update"))
_INDEX_DTYPE = one_of("index_dtype", map(DTYPE.decode, ("int32", "int64")))
_OBJECTS, _TEXTS = list_of(OBJECT), list_of(TEXT)
_ONCE_STACKED = ("moments", "centred_sums")  # Release e0bb0a0 wrote their two results as one array.


def read_plan(reader: Reader) -> tuple[Listing, Options]:
    program = _ProgramReader(reader)
    try:
        options = program.read_options()
        listing = program.read_listing()
    except Unknown as error:
        raise ValueError(f"record {program.records_read}: {error}; it may need a newer pykernels") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"record {program.records_read}: {error}") from None
    reader.finish()
    for buffer in listing.buffers():  # Nothing will use the program again, so its arrays are the plan's.
        buffer.detach()
    return listing, options


class _ProgramReader:
    def __init__(self, reader: Reader) -> None:
        self.records_read = 0
        self._reader, self._lines = reader, reader.lines()
        self._editor = editor_of(Program())
        self._operands: list[View] = []
        self._matrices: list[SparseMatrix] = []
        self._outputs: dict[str, Buffer] = {}
        self._written: set[Buffer] = set()
        self._origins: list[tuple[Phase, str]] = []  # One for each command.

    def read_options(self) -> Options:
        record = self._next_record()
        if record is None or record.take("kind", TEXT) != "plan":
            raise ValueError("the first record must be of the kind 'plan'")
        given = Fields(record.take("options", OBJECT))
        options = checked_options(
            given.take("optimize", FLAG),
            given.take("disable", _TEXTS),
            given.take("max_inplace_grad_add", COUNT),
            given.take("tune", FLAG),
            given.get("memory_budget", COUNT, None),
            given.get("saved_dtype", DTYPE, None),
            given.get("fast_math", FLAG, False),
        )
        given.finish()
        record.finish()
        return options

    def read_listing(self) -> Listing:
        if self._read_block() is not None:
            raise ValueError("it ends a loop, but none is open")
        kept = self._editor.provenance.kept
        commands = (
            replace(command, phase=phase, source=source, keeps_types=command in kept)
            for command, (phase, source) in zip(self._editor.commands, self._origins, strict=True)
        )
        return Listing(tuple(commands), (*self._editor.named.values(), *self._outputs.values()))

    def _next_record(self) -> Fields | None:
        line = next(self._lines, None)
        if line is None:
            return None
        self.records_read += 1
        return Fields(decode_record(line))

    def _read_block(self, loop: Loop | None = None) -> Fields | None:
        """Returns the `end_loop` record that it stops at, or None at the end of the file."""
        while (record := self._next_record()) is not None:
            match record.take("kind", _KIND):
                case "plan":
                    raise ValueError("only the first record may be of the kind 'plan'")
                case "end_loop":
                    return record
                case "loop":
                    self._read_loop(record)
                case "exit_if":
                    if loop is None:
                        raise ValueError("an exit_if must be inside a loop")
                    loop.exit_if(self._operand(record.take("condition", COUNT)))
                    self._finish_command(record)
                case "command":
                    self._read_command(record)
                case "view":
                    self._read_view(record)
                case "matrix":
                    self._read_matrix(record)
                case role:
                    self._read_buffer(role, record)
        return None

    def _read_buffer(self, role: Role, record: Fields) -> None:
        name = record.take("name", TEXT)
        shape, dtype = checked_type(role, record.take("shape", COUNTS), record.take("dtype", DTYPE))
        limits.BUFFER_BYTES.check(prod(shape) * dtype.itemsize)
        properties: dict[str, Any] = {}
        if role == "input":
            properties["donated"] = record.get("donated", FLAG, False)
        elif role == "temporary":
            properties = {"contiguous": record.get("contiguous", FLAG, False), "scope": self._editor.scope}
        record.finish()
        if role in ("state", "constant"):
            properties["initial"] = self._reader.array(shape, dtype, f"the {role} {name!r}")
        buffer = Buffer(name, shape, dtype, role, program=self._editor.program, **properties)
        if role in ("input", "state", "output"):
            taken = self._outputs if role == "output" else self._editor.named
            self._editor.check_name(role, name, taken)
            taken[name] = buffer
        self._operands.append(View(buffer))

    def _read_view(self, record: Fields) -> None:
        view, steps = self._operand(record.take("of", COUNT)), record.take("steps", _OBJECTS)
        record.finish()
        limits.VIEW_STEPS.check(len(steps))
        for step in steps:
            view = apply_step(view, step)
        self._operands.append(view)

    def _read_matrix(self, record: Fields) -> None:
        shape, entries = record.take("shape", COUNTS), record.take("entries", COUNT)
        dtype, index_dtype = record.take("dtype", DTYPE), record.take("index_dtype", _INDEX_DTYPE)
        choice = {
            "specialize": record.get("specialize", FLAG, "auto"),
            "threshold": record.get("threshold", COUNT, None),
        }
        record.finish()
        if len(shape) != 2:
            raise ValueError(f"a matrix has {len(shape)} dimensions, but must have two")
        what = f"matrix {len(self._matrices)}"
        data = self._reader.array((entries,), dtype, what)
        indices = self._reader.array((entries,), index_dtype, what)
        indptr = self._reader.array((shape[0] + 1,), index_dtype, what)
        self._matrices.append(SparseMatrix.from_csr(data, indices, indptr, shape, dtype=dtype, **choice))

    def _read_command(self, record: Fields) -> None:
        op, name = record.take("op", TEXT), record.get("name", TEXT, None)
        inputs = list(map(self._operand, record.take("inputs", COUNTS)))
        outs = list(map(self._operand, (record.take("out", COUNT), *record.get("other_outs", COUNTS, ()))))
        attributes = self._read_attributes(op, len(inputs), record.take("attributes", OBJECT))
        self._editor.keeps_types = record.get("keeps_types", FLAG, False)
        self._finish_command(record)
        if op in _ONCE_STACKED and len(outs) == 1 and outs[0].shape[:1] == (2,):
            outs = [outs[0][0], outs[0][1]]
        self._editor.emit_all(op, inputs, outs, name, **attributes)
        self._editor.keeps_types = False
        self._written.update(out.buffer for out in outs)

    def _read_attributes(self, op: str, inputs: int, given: dict[str, Any]) -> dict[str, Any]:
        if (signature := OPS[op].signature if op in OPS else None) is None:
            raise Unknown("op", op)
        if inputs not in signature.inputs:
            raise ValueError(f"{op} cannot take {inputs} inputs")
        attributes, fields = dict.fromkeys(given), Fields(given)  # `explain` shows the file's order.
        for name, kind in signature.attributes.items():
            if name in fields or not kind.is_optional:
                value = fields.take(name, kind)
                attributes[name] = _declared("matrix", self._matrices, value) if name == "matrix" else value
        fields.finish()
        return attributes

    def _read_loop(self, record: Fields) -> None:
        rounds, count = record.take("rounds", COUNT), self._operand(record.take("count", COUNT))
        self._finish_command(record)
        limits.LOOP_DEPTH.check(len(self._editor.scope) + 1)
        if not rounds:
            raise ValueError("a loop must have at least one round")
        is_new = not count.buffer.is_filled_before_run and count.buffer not in self._written
        if count.steps or count.buffer.scope != self._editor.scope or not is_new:
            raise ValueError(f"a loop's count is {count}, but must be a new buffer beside the loop")
        self._written.add(count.buffer)
        with open_loop(self._editor, rounds, count) as loop:
            end = self._read_block(loop)
            if end is None:
                raise ValueError("it is the last, but a loop is still open")
            if "until" in end:
                loop.until(self._operand(end.take("until", COUNT)), end.take("below", NUMBER))
            self._finish_command(end)

    def _finish_command(self, record: Fields) -> None:
        self._origins.append((record.take("phase", _PHASE), record.take("source", TEXT)))
        record.finish()

    def _operand(self, number: int) -> View:
        return _declared("operand", self._operands, number)


def _declared(what: str, items: Sequence[_Item], number: int) -> _Item:
    if number >= len(items):
        raise ValueError(f"it uses {what} {number}, but only {len(items)} are declared before it")
    return items[number]
