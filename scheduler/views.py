"""A view: a buffer seen through slices, transposes and reshapes."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pykernels import SparseMatrix, _native
from scheduler.boxes import Box
from scheduler.buffers import Buffer
from scheduler.geometry import (
    Placement,
    Reshape,
    Shape,
    Slice,
    Step,
    Transpose,
    as_axes,
    index_steps,
    reshape_step,
)

if TYPE_CHECKING:
    from scheduler.builder import Operand
    from scheduler.program import Program


class View:
    """Part or all of a buffer. Indexing, `.T`, `.transpose` and `.reshape` give views of the same buffer.

    `+ - * / @` add a command to the program. `+= -= *= /=` and `view[...] = value` write in place.
    """

    __slots__ = ("box", "buffer", "operand", "parent", "placement", "shape", "size", "steps")
    __array_ufunc__ = None  # So that `array * view` reaches `__rmul__`.

    def __init__(self, buffer: Buffer, parent: View | None = None, step: Step | None = None) -> None:
        self.buffer = buffer
        self.parent = parent
        self.operand: _native.Operand | None = None  # Kept here by `regions.native_operand`.
        self.box: Box | None = None  # And this by `regions.box_of`.
        self.steps: tuple[Step, ...] = ()
        self.shape: Shape = buffer.shape
        self.size: int = buffer.size
        self.placement: Placement | None = buffer.placement  # None after a reshape that needs a copy.
        if parent is not None and step is not None:
            self.steps = (*parent.steps, step)
            self.shape = step.shape_after(parent.shape)
            self.size = prod(self.shape)
            self.placement = parent.placement and step.place(parent.placement)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> View:
        return self.transpose()

    def transpose(self, *axes: Any) -> View:
        given = axes[0] if len(axes) == 1 else axes or None
        order = as_axes("transpose", range(self.ndim)[::-1] if given is None else given, self.shape)
        if len(order) != self.ndim:
            raise ValueError(
                f"transpose: axes is {given}, but must name every axis of the shape {self.shape}"
            )
        return self.through([Transpose(order)])

    def reshape(self, *shape: Any) -> View:
        """In C order. Writes reach the base, even where NumPy would have made a copy."""
        return self.through([reshape_step(self.shape, shape[0] if len(shape) == 1 else shape)])

    def through(self, steps: Iterable[Step]) -> View:
        view = self
        for step in steps:
            view = view._then(step)
        return view

    def _then(self, step: Step) -> View:
        """Leaves out steps that cancel, so that equal views usually have equal steps."""
        last = self.steps[-1] if self.steps else None
        if isinstance(step, Slice):
            changes_nothing = step.ranges == tuple(map(range, self.shape))
        elif isinstance(step, Reshape):
            if self.parent is not None and isinstance(last, Reshape):
                return self.parent._then(step)
            changes_nothing = step.shape == self.shape
        else:
            if self.parent is not None and isinstance(last, Transpose):
                return self.parent._then(Transpose(step.shape_after(last.axes)))
            changes_nothing = step.axes == tuple(range(self.ndim))
        return self if changes_nothing else View(self.buffer, self, step)

    def __getitem__(self, key: Any) -> View:
        items = list(key) if isinstance(key, tuple) else [key]
        for item in items:
            if isinstance(item, View):
                return item._index_into(self, items)
        return self.through(index_steps(self.shape, key))

    def _index_into(self, view: View, items: list[Any]) -> View:
        raise TypeError(
            "of a program's values only loop.index itself can index a view; to gather, use take_rows, "
            "and for an offset, view[1:][loop.index]"
        )

    def _identity(self) -> object:
        """Equal for views that were made in the same way."""
        return self.buffer, self.steps

    def __setitem__(self, key: Any, value: Operand) -> None:
        target = self[key]
        # `view[key] += x` ends by assigning view[key] to itself.
        is_itself = isinstance(value, View) and value._identity() == target._identity()
        if isinstance(value, (int, float, complex)):
            self._program.fill(target, value)
        elif not is_itself:
            self._program.copy(value, out=target)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d view has no length")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has no value until its plan runs; choose with `where`")

    def __eq__(self, other: object) -> bool:
        """Python's answer would be one bool, which is a valid operand and so a silent mistake."""
        if isinstance(other, (numbers.Number, np.ndarray, np.generic, list)):
            raise TypeError(f"{self} has no values until its plan runs, so == and != cannot compare them")
        return self is other

    __hash__ = object.__hash__

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        names = {*View.__slots__, *self.__slots__}
        return None, {name: None if name == "operand" else getattr(self, name) for name in names}

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(f"{self} has no values until its plan runs; declare it with `output`")

    def __dir__(self) -> list[str]:
        """The rest is for the passes, and may change."""
        return ["T", "dtype", "ndim", "reshape", "shape", "size", "transpose"]

    def __str__(self) -> str:
        return self.buffer.name + "".join(map(str, self.steps))

    def __repr__(self) -> str:
        return f"<View {self}: {self.shape} {self.dtype}>"

    @property
    def _program(self) -> Program:
        if self.buffer.program is None:
            raise ValueError(f"{self} belongs to a compiled plan, which cannot be changed")
        return self.buffer.program

    def __neg__(self) -> View:
        return self._program.copy(self, alpha=-1)

    def __add__(self, other: Operand) -> View:
        return self._program.add(self, other)

    def __radd__(self, other: Operand) -> View:
        return self._program.add(other, self)

    def __iadd__(self, other: Operand) -> View:
        return self._program.add(self, other, out=self)

    def __sub__(self, other: Operand) -> View:
        return self._program.sub(self, other)

    def __rsub__(self, other: Operand) -> View:
        return self._program.sub(other, self)

    def __isub__(self, other: Operand) -> View:
        return self._program.sub(self, other, out=self)

    def __mul__(self, other: Operand) -> View:
        return self._program.mul(self, other)

    def __rmul__(self, other: Operand) -> View:
        return self._program.mul(other, self)

    def __imul__(self, other: Operand) -> View:
        return self._program.mul(self, other, out=self)

    def __truediv__(self, other: Operand) -> View:
        return self._program.div(self, other)

    def __rtruediv__(self, other: Operand) -> View:
        return self._program.div(other, self)

    def __itruediv__(self, other: Operand) -> View:
        return self._program.div(self, other, out=self)

    def __matmul__(self, other: Operand) -> View:
        return self._program.matmul(self, other)

    def __rmatmul__(self, other: Operand | SparseMatrix) -> View:
        if isinstance(other, SparseMatrix):
            return self._program.spmv(other, self)
        return self._program.matmul(other, self)

    def __imatmul__(self, other: Operand) -> View:
        return self._program.matmul(self, other, out=self)
