"""From a plan to its file: the program as it was written, with the state as it is now."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pykernels import SparseMatrix
from pykernels._internal import options_of, rows_of
from scheduler.ir import Buffer, Command, Listing, Scope, View
from scheduler.ir.fields import DTYPE, NUMBER
from scheduler.planner import Compiled
from scheduler.planner.options import Options
from scheduler.runtime.executor import Executor
from scheduler.storage import limits
from scheduler.storage.container import encode_records, write_file
from scheduler.storage.steps import encode_step


def write_plan(file: BinaryIO, compiled: Compiled, executor: Executor) -> None:
    try:
        description = _Description(compiled.source, compiled.options)
        lines = encode_records(description.records)
    except ValueError as error:
        raise ValueError(f"save: the plan does not fit the file format: {error}") from None
    with executor.device.lock:  # No run may come between one array of state and the next.
        executor.runner.synchronize()
        write_file(file, lines, _arrays(description.stored, executor))


def _arrays(stored: list[Buffer | SparseMatrix], executor: Executor) -> Iterator[NDArray[Any]]:
    """They come from the device one at a time, so that the host never holds them all."""
    state = executor.state_arrays
    for owner in stored:
        if isinstance(owner, SparseMatrix):
            data, *integers = rows_of(owner).arrays()
            yield data
            yield from (array.astype(_index_dtype(owner), copy=False) for array in integers)
        elif owner.role == "state":
            yield np.asarray(executor.device.expose(state[owner.name]))
        else:
            yield executor.kept.values_of(owner)


def _index_dtype(matrix: SparseMatrix) -> str:
    return "int32" if max(*matrix.shape, matrix.nnz) < 2**31 else "int64"


class _Description:
    """A listing's records, and what has arrays in the file. Each thing is declared before it is used."""

    def __init__(self, source: Listing, options: Options) -> None:
        self.records: list[dict[str, Any]] = []
        self.stored: list[Buffer | SparseMatrix] = []
        self._operands: dict[Buffer | View, int] = {}
        self._matrices: dict[SparseMatrix, int] = {}
        self._saves_narrow = options.saved_dtype is not None
        self._made_in: dict[Scope, list[Buffer]] = defaultdict(list)
        for buffer in source.buffers():
            self._made_in[buffer.scope].append(buffer)

        self._add("plan", options=_encode_options(options))
        self._declare_buffers(())
        for command in source.commands:
            self._add_command(command)

    def _add(self, kind: str, **fields: Any) -> None:
        self.records.append({"kind": kind, **fields})

    def _declare_buffers(self, scope: Scope) -> None:
        limits.LOOP_DEPTH.check(len(scope))
        for buffer in self._made_in[scope]:
            limits.BUFFER_BYTES.check(buffer.nbytes)
            flags = {"donated": buffer.donated, "contiguous": buffer.contiguous}
            self._add(
                buffer.role,
                name=buffer.name,
                shape=buffer.shape,
                dtype=DTYPE.encode(buffer.dtype),
                **{name: True for name, is_set in flags.items() if is_set},
            )
            self._operands[buffer] = len(self._operands)
            if buffer.role in ("state", "constant"):
                self.stored.append(buffer)

    def _operand(self, view: View) -> int:
        """A long view goes on from its parent's record, so that a chain is written, and loaded, only once."""
        start, rest = view.chain_from(self._operands)
        if start.depth and start not in self._operands:
            self._add("view", of=self._operands[start.buffer], steps=list(map(encode_step, start.steps)))
            self._operands[start] = len(self._operands)
        number = self._operands[start if start.depth else start.buffer]
        for each, step in rest:
            self._add("view", of=number, steps=[encode_step(step)])
            number = self._operands[each] = len(self._operands)
        return number

    def _matrix(self, matrix: SparseMatrix) -> int:
        if matrix not in self._matrices:
            types = {"dtype": DTYPE.encode(matrix.dtype), "index_dtype": _index_dtype(matrix)}
            choice = {key: value for key, value in options_of(matrix).items() if value not in ("auto", None)}
            self._add("matrix", shape=matrix.shape, entries=matrix.nnz, **types, **choice)
            self._matrices[matrix] = len(self._matrices)
            self.stored.append(matrix)
        return self._matrices[matrix]

    def _add_command(self, command: Command) -> None:
        inputs, out = list(map(self._operand, command.inputs)), self._operand(command.out)
        attributes, origin = command.attributes, {"phase": command.phase, "source": command.source}
        if command.row.flow.bracket == "open":
            self._add("loop", rounds=attributes["rounds"], count=out, **origin)
            self._declare_buffers((*command.scope, attributes["loop"]))
        elif command.row.flow.bracket == "exit":
            self._add("exit_if", condition=inputs[0], **origin)
        elif command.row.flow.bracket == "close":
            until = {"until": inputs[0], "below": NUMBER.encode(attributes["below"])} if inputs else {}
            self._add("end_loop", **until, **origin)
        else:
            others, name = list(map(self._operand, command.other_outs)), str(command.name or "")
            given = {
                "other_outs": others,
                "name": name,
                "keeps_types": command.keeps_types and self._saves_narrow,
            }
            optional = {key: value for key, value in given.items() if value}
            fields = {"inputs": inputs, "out": out, "attributes": self._attributes(command), **optional}
            self._add("command", op=command.op, **fields, **origin)

    def _attributes(self, command: Command) -> dict[str, Any]:
        signature, given = command.row.signature, command.attributes
        if signature is None or not given.keys() <= signature.attributes.keys():
            raise NotImplementedError(
                f"save: the format has no {command.op} with the attributes {list(given)}"
            )
        return {
            name: self._matrix(value) if name == "matrix" else signature.attributes[name].encode(value)
            for name, value in given.items()
        }


def _encode_options(options: Options) -> dict[str, Any]:
    return {
        "optimize": options.optimize,
        "disable": options.disable,
        "max_inplace_grad_add": options.max_inplace_grad_add,
        "tune": options.tune,
        **({} if options.memory_budget is None else {"memory_budget": options.memory_budget}),
        **({} if options.saved_dtype is None else {"saved_dtype": DTYPE.encode(options.saved_dtype)}),
        **({"fast_math": True} if options.fast_math else {}),
    }
