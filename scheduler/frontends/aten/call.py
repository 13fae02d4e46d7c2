"""What a rule works with. A rule takes a `Call` and then the op's arguments, with views for tensors.

It never writes its operands, apart from running statistics. For a form that it cannot take, it returns
`NotImplemented` to leave that to a decomposition, or raises `ValueError` with the reason. A decomposition
of our own is written in PyTorch, and takes only the op's arguments.
"""

import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from pykernels._internal import DType, as_dtype, kind_of, wide_type
from scheduler.frontends.graph import Node
from scheduler.ir import View
from scheduler.ir.geometry import Shape
from scheduler.ops import composed
from scheduler.program import Program, editor_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Table = dict[str, Callable[..., Any]]  # By an op's name, or by its name and overload.

BOOL, INT32 = np.dtype(bool), np.dtype(np.int32)
RULES: _Table = {}
DECOMPOSITIONS: _Table = {}


def rule(*names: str, table: _Table = RULES) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for name in names:
            if table.setdefault(f"aten.{name}", function) is not function:
                raise ValueError(f"aten.{name} is registered twice")
        return function

    return register


decomposition = partial(rule, table=DECOMPOSITIONS)


def find(table: _Table, node: Node) -> Callable[..., Any] | None:
    """The entry that takes this overload's arguments."""
    found = table.get(f"{node.op}.{node.overload}") or table.get(node.op)
    return found if found and _takes(found, len(node.arguments) + (table is RULES)) else None


@cache
def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


@dataclass(frozen=True)
class Missing:
    """A result that is not computed. That is a fault only if something uses it."""

    reason: str


@dataclass(frozen=True)
class Call:
    p: Program
    example: Any  # PyTorch's result, or its several results.
    random_key: Callable[[], View]  # A new one for each use and each run.
    used: Container[int] = range(2**31)  # Which of several results something reads.

    @property
    def _first(self) -> Any:
        return self.example[0] if isinstance(self.example, (list, tuple)) else self.example

    @property
    def shape(self) -> Shape:
        return tuple(self._first.shape)

    @property
    def dtype(self) -> DType:
        return as_dtype("from_torch", "its result", self._first.dtype)

    def literal(self, number: complex, dtype: DType | None = None) -> Any:
        """Rounded or wrapped to fit that type, or else the result's."""
        with np.errstate(all="ignore"):
            return np.array(number).astype(dtype or self.dtype).item()

    def typed(self, operand: Any, dtype: DType | None = None) -> Any:
        """A view or a number as a view of that type, or else of the result's. None stays None."""
        dtype = dtype or self.dtype
        if isinstance(operand, (int, float, complex)):
            number = dtype.type(self.literal(operand, dtype))
            return editor_of(self.p).operands("from_torch", [number], None)[0]
        return None if operand is None else composed.as_type(operand, dtype)

    def wide(self, operand: Any) -> Any:
        """In the type that the result's arithmetic is done in."""
        return self.typed(operand, INT32 if kind_of(self.dtype) in "bq" else wide_type(self.dtype))

    def number(self, operand: Any) -> Any:
        """For a kernel that takes the result's type as it is, unless that is bool or int8."""
        return self.wide(operand) if kind_of(self.dtype) in "bq" else self.typed(operand)

    def emit(self, op: str, *operands: Any, **attributes: Any) -> View:
        return self.emit_all(op, *operands, **attributes)[0]

    def emit_all(self, op: str, *operands: Any, **attributes: Any) -> tuple[View, ...]:
        return editor_of(self.p).emit_all(op, operands, **attributes)

    def detached(self, x: View) -> View:
        return self.emit("detach", x, alpha=1)

    def new(self, value: View | complex, shape: Shape | None = None, dtype: DType | None = None) -> View:
        """A buffer like the result, with `value` broadcast to it."""
        view = self.p.buffer(self.shape if shape is None else shape, dtype or self.dtype)
        view[...] = self.typed(value, view.dtype) if isinstance(value, View) else self.literal(value, dtype)
        return view
