"""What a rule works with. A rule takes a `Call` and then the op's arguments, with views for tensors.

It never writes its operands, apart from running statistics. For a form that it cannot take, it raises
`ValueError` with the reason.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

from pykernels._internal import DType, as_dtype, wide_type
from scheduler.ir import View
from scheduler.ir.geometry import Shape
from scheduler.program import Program, editor_of

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update({f"aten.{name}": function for name in names})
        return function

    return register


@dataclass(frozen=True)
class Missing:
    """A result that is not computed. That is a fault only if something uses it."""

    reason: str


@dataclass(frozen=True)
class Call:
    p: Program
    example: Any  # PyTorch's result, or its several results.
    _uniform: Callable[[int], View]

    @property
    def _first(self) -> Any:
        return self.example[0] if isinstance(self.example, (list, tuple)) else self.example

    @property
    def shape(self) -> Shape:
        return tuple(self._first.shape)

    @property
    def dtype(self) -> DType:
        return as_dtype("from_torch", "its result", self._first.dtype)

    def typed(self, operand: Any, dtype: DType | None = None) -> Any:
        """A view in the result's type, as PyTorch would promote it. Anything else stays as it is."""
        dtype = dtype or self.dtype
        return (
            self.p.cast(operand, dtype) if isinstance(operand, View) and operand.dtype != dtype else operand
        )

    def wide(self, operand: Any) -> Any:
        return self.typed(operand, wide_type(self.dtype))

    def emit(self, op: str, *operands: View, **attributes: Any) -> View:
        return self.emit_all(op, *operands, **attributes)[0]

    def emit_all(self, op: str, *operands: View, **attributes: Any) -> tuple[View, ...]:
        return editor_of(self.p).emit_all(op, operands, **attributes)

    def new(self, value: View | complex, shape: Shape | None = None, dtype: DType | None = None) -> View:
        """A buffer like the result, with `value` broadcast to it."""
        view = self.p.buffer(self.shape if shape is None else shape, dtype or self.dtype)
        view[...] = self.typed(value, view.dtype)
        return view

    def uniform(self, shape: Shape) -> View:
        """New numbers on each run. They lie channels-last, as the images that they meet do."""
        if len(shape) not in (3, 4):
            return self._uniform(prod(shape)).reshape(shape)
        numbers = self._uniform(prod(shape)).reshape(shape[0], *shape[2:], shape[1])
        return numbers.transpose(0, -1, *range(1, len(shape) - 1))


def as_images(x: View, sides: int) -> View:
    """With a batch axis and two sides. A sequence is an image of one row."""
    return x.reshape(*(1,) * (sides + 2 - x.ndim), *x.shape[:-sides], *(1,) * (2 - sides), *x.shape[-sides:])


def as_pair(given: int | Sequence[int], sides: int, for_rows: int) -> tuple[int, int]:
    items = [given] if isinstance(given, int) else list(given)
    return (for_rows, items[0]) if sides == 1 else (items[0], items[-1])
