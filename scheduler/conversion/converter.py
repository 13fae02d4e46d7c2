"""The general way to convert a program: a copy of it is made, and a subclass decides at each step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pykernels import SparseMatrix
from pykernels._internal import DType, as_dtype, host_copy, options_of, pages, rows_of, wide_type
from scheduler.conversion.fitting import why_unfit
from scheduler.conversion.lineage import inherited
from scheduler.ir import Buffer, Command, View
from scheduler.ir.regions import known_values
from scheduler.program import Program, editor_of
from scheduler.program.provenance import Counterpart


class _Types(NamedTuple):
    """Those that a command is to work in."""

    inputs: tuple[DType, ...]
    outs: tuple[DType, ...]


class Converter:
    """A base class for your own conversion of a program. Override any of the hooks, and call `convert()`.

    With none overridden, it copies the program.

    `source` is never changed. During `convert()`, `program` is the new program, to which hooks add commands
    as usual, and `original` is the command of `source` that is being converted.
    """

    program: Program
    original: Command

    def __init__(self, source: Program) -> None:
        check_program("Converter", "source", source)
        self.source = source
        self._declared: dict[Buffer, DType] = {}
        self._left: dict[Command, str] = {}  # Why a product that the user did not keep stays as it is.
        self._is_converting = False

    # Hooks that are asked about the commands of `source`.

    def can_convert(self, command: Command) -> bool:
        """Whether to ask `input_type` and `output_type` about `command`. If not, it keeps its types."""
        return True

    def input_type(self, command: Command, index: int) -> DTypeLike | None:
        """The type in which `command` is to read `command.inputs[index]`. None keeps the old type."""
        return None

    def output_type(self, command: Command) -> DTypeLike | None:
        """The type of `command`'s results. None keeps the old type.

        A temporary is stored in that type if all the commands that write it agree.
        """
        return None

    # Hooks that build `program`.

    def make_conversion(self, view: View, out: View, index: int | None) -> None:
        """Adds commands that write `view` to `out`, which has another type.

        It is for input `index` of `original`, or with None for a result.
        """
        values = known_values(view)
        if values is None:
            self.program.cast(view, out.dtype, out=out)
        else:
            self.program.copy(self.convert_array(view.buffer.name, values, out.dtype), out=out)

    def convert_array(self, name: str, array: NDArray[Any], dtype: DType) -> NDArray[Any]:
        """The stored values of a constant, of state or of a sparse matrix, in another type."""
        if reason := why_unfit(array, dtype):
            raise ValueError(f"convert: {name!r} {reason}")
        return pages.lasting_zeros(array.shape, dtype) if pages.is_zero_bits(array) else array.astype(dtype)

    def morph(self, command: Command) -> None:
        """Adds `command`, whose views are converted. An override may add others that write `command.outs`."""
        editor = editor_of(self.program)
        if _is_structure(command):
            editor.commands.append(command)
            return
        attributes = dict(command.attributes)
        for key in attributes.keys() & {"dtype", "out_dtype"}:
            attributes[key] = command.out.dtype
        try:
            editor.emit_all(command.op, command.inputs, command.outs, command.name, **attributes)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"convert: {command.label} cannot take the types from input_type and output_type: {error}"
            ) from None

    def after_command(self, command: Command) -> None:
        """Called with what `morph` was given, once its result is where it belongs."""

    def finish(self) -> None:
        """Called last, when `program` has all its commands and outputs."""

    # What users and hooks call.

    def convert_buffer(self, name: str | View, dtype: DTypeLike | None = None) -> None:
        """Declares one input, constant or state with another type, in what `convert()` then gives.

        By default that is the type that its readers are to take it in.
        """
        if self._is_converting:
            raise RuntimeError("convert_buffer: call it before convert(), for instance in __init__")
        buffer = self._stored_buffer(name)
        wanted = self._types_read(buffer) if dtype is None else {as_dtype("convert_buffer", "dtype", dtype)}
        if len(wanted) != 1:
            found = " and ".join(sorted(map(str, wanted))) or "no other type"
            raise ValueError(f"convert_buffer: {buffer.name!r} is to be read as {found}, so give a dtype")
        self._declared[buffer] = wanted.pop()

    def view(self, view: View) -> View:
        """During or after `convert()`, the view of the new program that stands for one of `source`."""
        if not isinstance(view, View) or view.buffer.program is not self.source:
            raise ValueError(f"view: {view} must be a view of the source program")
        if not hasattr(self, "program"):
            raise RuntimeError("view: there is no new program until convert() is called")
        if view.buffer not in self._buffers:
            self._buffers[view.buffer] = View(self._copy_of(view.buffer))
        return self._buffers[view.buffer].through(view.steps)

    def convert(self) -> Program:
        """Builds and returns the new program, which shares nothing that can change with the source."""
        check_program("convert", "source", self.source)
        self._is_converting = True
        try:
            commands = editor_of(self.source).commands
            types = list(map(self._types_of, commands))
            self._start(types)
            became = [self._convert_command(*each) for each in zip(commands, types, strict=True)]
            self._end(became)
            self.finish()
        finally:
            self._is_converting = False
        return self.program

    # The steps.

    def _stored_buffer(self, name: str | View) -> Buffer:
        if isinstance(name, View):
            found = [name.buffer] if name.buffer.program is self.source else []
        else:
            views = (view for command in editor_of(self.source).commands for view in command.inputs)
            everything = (*editor_of(self.source).named.values(), *(view.buffer for view in views))
            found = [buffer for buffer in everything if buffer.name == name]
        if not found or not found[0].is_filled_before_run:
            raise ValueError(
                f"convert_buffer: the program has no input, constant or state named {str(name)!r}"
            )
        return found[0]

    def _types_read(self, buffer: Buffer) -> set[DType]:
        return {
            self._types_of(command).inputs[index]
            for command in editor_of(self.source).commands
            for index, view in enumerate(command.inputs)
            if view.buffer is buffer
        } - {buffer.dtype}

    def _types_of(self, command: Command) -> _Types:
        own = _Types(*(tuple(view.dtype for view in views) for views in (command.inputs, command.outs)))
        if command.counts:  # A table is read and written as it is stored, since only one round of it is used.
            table = self._declared.get(command.inputs[0].buffer, own.inputs[0])
            first = len(command.inputs) - len(command.counts)
            return _Types((table,) * first + own.inputs[first:], (table,))
        if _is_structure(command) or not self.can_convert(command):
            return own

        def checked(hook: str, given: DTypeLike | None, otherwise: DType) -> DType:
            return otherwise if given is None else as_dtype("convert", f"{hook} for {command.label}", given)

        inputs = (checked("input_type", self.input_type(command, i), t) for i, t in enumerate(own.inputs))
        read, written = tuple(inputs), self.output_type(command)
        outs = [checked("output_type", written, dtype) for dtype in own.outs]
        for index in command.row.precision.wide_results:
            outs[index] = wide_type(read[0])
        return _Types(read, tuple(outs))

    def _start(self, types: Sequence[_Types]) -> None:
        source = editor_of(self.source)
        written_as: dict[Buffer, set[DType]] = defaultdict(set)
        for command, wanted in zip(source.commands, types, strict=True):
            for out, dtype in zip(command.outs, wanted.outs, strict=True):
                written_as[out.buffer].add(dtype)
        outputs = {view.buffer for view, _ in source.outputs.values()}
        self._stored_types = self._declared | {
            buffer: found.pop()
            for buffer, found in written_as.items()
            if len(found) == 1 and buffer.role == "temporary" and buffer not in outputs
        }
        self._buffers: dict[Buffer, View] = {}
        self._matrices: dict[tuple[SparseMatrix, DType, bool], SparseMatrix] = {}
        self.program = Program()
        editor = editor_of(self.program)
        editor.continue_names_of(source)
        editor.named = {name: self.view(View(each)).buffer for name, each in source.named.items()}

    def _copy_of(self, buffer: Buffer) -> Buffer:
        dtype, values = self._stored_types.get(buffer, buffer.dtype), buffer.initial
        is_shared = buffer.role == "constant" and dtype == buffer.dtype
        if values is not None and not is_shared:
            values = values if dtype == buffer.dtype else self.convert_array(buffer.name, values, dtype)
            values = host_copy("convert_array", "the result", values)
            if (values.shape, values.dtype) != (buffer.shape, dtype):
                raise TypeError(
                    f"convert_array: for {buffer.name!r} it gave {values.shape} {values.dtype}, "
                    f"but must give {buffer.shape} {dtype}"
                )
        return replace(buffer, dtype=dtype, initial=values, program=self.program)

    def _convert_command(self, original: Command, types: _Types) -> Counterpart:
        editor, self.original = editor_of(self.program), original
        editor.scope, editor.phase, editor.source = original.scope, original.phase, original.source
        editor.name = original.name
        first = len(editor.commands)
        views = enumerate(zip(original.inputs, types.inputs, strict=True))
        inputs = tuple(self._as_type(self.view(view), dtype, index) for index, (view, dtype) in views)
        outs = tuple(map(self.view, original.outs))
        results = [
            self._as_type(*each, None, bool(original.beta)) for each in zip(outs, types.outs, strict=True)
        ]
        command = original.on(inputs, *results).with_attributes()  # Its own, in case a hook changes them.
        if "matrix" in command.attributes:
            command = command.with_attributes(
                matrix=self._matrix(command.attributes["matrix"], inputs[0].dtype)
            )
        self.morph(command)
        for result, out in zip(results, outs, strict=True):
            if result is not out:
                self.make_conversion(result, out, None)
        became = Counterpart(tuple(editor.commands[first:]), outs, left_because=self._left.get(original))
        if original.row.flow.bracket in ("open", "close"):
            is_open = original.row.flow.bracket == "open"
            editor.scope = (*original.scope, original.attributes["loop"]) if is_open else original.scope[:-1]
        editor.name = None
        self.after_command(command)
        return became

    def _as_type(self, view: View, dtype: DType, index: int | None, keeps_values: bool = True) -> View:
        if view.dtype == dtype:
            return view
        out = self.program.buffer(view.shape, dtype, name=f"{view.buffer.name}:{dtype}")
        if keeps_values:
            self.make_conversion(view, out, index)
        return out

    def _matrix(self, matrix: SparseMatrix, dtype: DType) -> SparseMatrix:
        is_pattern = self.original.row.operands.reads_only_pattern
        key = matrix, dtype, is_pattern
        if matrix.dtype != dtype and key not in self._matrices:
            data, indices, indptr = rows_of(matrix).arrays()
            if is_pattern:  # Its own values need not fit.
                data = np.ones(matrix.nnz, dtype)
            else:
                data = self.convert_array(f"the matrix of {self.original.label}", data, dtype)
            self._matrices[key] = SparseMatrix.from_csr(
                data, indices, indptr, matrix.shape, dtype=dtype, **options_of(matrix)
            )
        return self._matrices.get(key, matrix)

    def _end(self, became: list[Counterpart]) -> None:
        editor = editor_of(self.program)
        editor.scope, editor.phase = (), editor_of(self.source).phase
        for name, (view, line) in editor_of(self.source).outputs.items():
            editor.source = line
            editor.outputs[name] = self._as_type(self.view(view), view.dtype, None), line
        editor.source = None
        editor.provenance = inherited(self.source, became, self.view)


def _is_structure(command: Command) -> bool:
    """The ends and exits of a loop, and the commands behind `loop.index`."""
    return bool(command.row.flow.bracket or command.counts)


def check_program(op: str, argument: str, program: object) -> None:
    if not isinstance(program, Program):
        raise TypeError(f"{op}: {argument} is a {type(program).__name__}, but must be a scheduler.Program")
    if editor_of(program).scope:
        raise ValueError(f"{op}: a loop of {argument} is still open; call it after the `with` block")
