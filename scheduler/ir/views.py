"""A view: a buffer seen through slices, transposes and reshapes."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from pykernels import SparseMatrix
from pykernels._internal import kind_of, native, warn_of_assignment
from scheduler.ir.boxes import Box
from scheduler.ir.buffers import Buffer
from scheduler.ir.geometry import (
    Placement,
    Reshape,
    Shape,
    Slice,
    Step,
    Transpose,
    as_axes,
    index_steps,
    joined_steps,
    reshape_step,
)

if TYPE_CHECKING:
    from scheduler.ir.builder import Builder, Operand

    _Operator = Callable[["View", Operand], "View"]


# What NumPy does to views, which program/numpy_api fills in. Each function takes a view, and then the
# call's arguments. The keys are "ufunc", "getitem", "setitem" and names such as "np.linalg.norm".
FUNCTIONS: dict[str, Callable[..., Any]] = {}

# A view with more steps than this is long: it keeps no list of them, and joins those that it can.
_SHORT = 24


def _numpy(name: str, view: View, /, *arguments: Any, **keywords: Any) -> Any:
    if name not in FUNCTIONS:
        raise TypeError(f"{name} cannot take a view: pykernels has no op for it")
    return FUNCTIONS[name](view, *arguments, **keywords)


def _method(name: str) -> Callable[..., View]:
    def method(self: View, *arguments: Any, **keywords: Any) -> Any:
        return _numpy(f"np.{name}", self, self, *arguments, **keywords)

    method.__name__, method.__qualname__ = name, f"View.{name}"
    method.__doc__ = f"The same as `np.{name}(view, ...)`, with NumPy's arguments."
    return method


def _is_real_of(real: object, full: object) -> bool:
    """Whether they are a real and a complex view of one precision, as `norm(z)` and `z` are."""
    if not (isinstance(real, View) and isinstance(full, View)):
        return False
    return (
        full.dtype.kind == "c" and real.dtype.kind == "f" and 2 * real.dtype.itemsize == full.dtype.itemsize
    )


def _is_count(operand: object) -> bool:
    """As `loop.index + 1` is, which people multiply by a time step."""
    return isinstance(operand, View) and not operand.shape and operand.dtype == np.int64


def _operators(ufunc: np.ufunc, op: str | None = None) -> tuple[_Operator, _Operator, _Operator]:
    """For `a + b`, its reflected form and `a += b`.

    With `op`, it is that method of the program, which changes no type, unless only NumPy's rules can serve.
    """

    def apply(view: View, other: Any, operands: tuple[Any, Any], out: View | None = None) -> Any:
        dtype = getattr(other, "dtype", None)
        has_mask = view.dtype.kind == "b" or (isinstance(dtype, np.dtype) and dtype.kind == "b")
        is_mixed = has_mask or _is_real_of(other, view) or _is_real_of(view, other)
        if op is None or is_mixed or (op == "matmul" and kind_of(view.dtype) in "ic" and dtype == view.dtype):
            return _numpy("ufunc", view, ufunc, "__call__", *operands, out=(out,))
        if op != "matmul" and any(map(_is_count, operands)):
            with suppress(TypeError, ValueError):
                return getattr(view.program, op)(*operands, out=out)
            return _numpy("ufunc", view, ufunc, "__call__", *operands, out=(out,))
        return getattr(view.program, op)(*operands, out=out)

    return (
        lambda view, other: apply(view, other, (view, other)),
        lambda view, other: apply(view, other, (other, view)),
        lambda view, other: apply(view, other, (view, other), view),
    )


def _unary(ufunc: np.ufunc) -> Callable[[View], View]:
    return lambda view: _numpy("ufunc", view, ufunc, "__call__", view)


def _fixed(name: str, doc: str) -> Any:
    """A property for the slot `_name`. NumPy would reshape in place, but earlier commands hold the view."""
    slot = f"_{name}"

    def assign(view: View, value: object) -> None:
        if hasattr(view, slot):
            warn_of_assignment("View", name, "write view = view.reshape(...)")
        else:  # It is being unpickled.
            setattr(view, slot, value)

    return property(attrgetter(slot), assign, doc=doc)


def is_index_array(item: object) -> bool:
    """Whether this item of an index makes it one of NumPy's advanced ones."""
    if isinstance(item, View):
        return not item.is_loop_index
    return isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


class View:
    """Part or all of a buffer. Indexing, `.T`, `.transpose` and `.reshape` give views of the same buffer.

    Operators and NumPy's functions add commands to the program. `+=` and `view[...] = value` write in place.
    """

    __slots__ = (
        "_shape",
        "_size",
        "_steps",
        "box",
        "buffer",
        "depth",
        "operand",
        "parent",
        "placed",
        "placement",
        "step",
    )
    defers_sparse_products = True  # So that `matrix @ view` reaches `__rmatmul__`.
    is_loop_index = False
    shape: Shape = _fixed("shape", "The length of each axis.")
    size: int = _fixed("size", "The number of elements.")

    def __init__(self, buffer: Buffer, parent: View | None = None, step: Step | None = None) -> None:
        self.buffer = buffer
        self.parent, self.step, self.depth = parent, step, 0  # `depth` counts its steps.
        self.operand: native.Operand | None = None  # Kept here by `regions.native_operand`.
        self.box: Box | None = None  # And this by `regions.box_of`.
        self._steps: tuple[Step, ...] | None = ()
        self._shape: Shape = buffer.shape
        self._size: int = buffer.size
        self.placement: Placement | None = buffer.placement  # None after a reshape that needs a copy.
        self.placed: View | None = None  # Then, its last ancestor that has a placement.
        if parent is not None and step is not None:
            self.depth = parent.depth + 1
            self._steps = (*parent.steps, step) if self.depth <= _SHORT else None
            self._shape = step.shape_after(parent.shape)
            self._size = prod(self.shape)
            self.placement = parent.placement and step.place(parent.placement)
            if self.placement is None:
                self.placed = parent if parent.placement else parent.placed

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.steps_after(0) if self._steps is None else self._steps

    def steps_after(self, depth: int) -> tuple[Step, ...]:
        """Those that lead here from its ancestor of that depth."""
        steps, view = [], self
        while view.depth > depth and view.parent is not None and view.step is not None:
            steps.append(view.step)
            view = view.parent
        return tuple(reversed(steps))

    def chain_from(self, known: Collection[object]) -> tuple[View, list[tuple[View, Step]]]:
        """Its nearest ancestor that is short or known, and each view from there on with its step."""
        rest, view = [], self
        while view.is_long and view not in known and view.parent is not None and view.step is not None:
            rest.append((view, view.step))
            view = view.parent
        return view, rest[::-1]

    @property
    def is_long(self) -> bool:
        return self.depth > _SHORT

    @property
    def nbytes(self) -> int:
        return self.size * self.buffer.dtype.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its elements."""
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> View:
        """A view of the same buffer, with the axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> View:
        """A view of the same buffer, with the axes in this order, or else reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = as_axes("transpose", range(self.ndim)[::-1] if given is None else given, self.shape)
        if len(order) != self.ndim:
            raise ValueError(
                f"transpose: axes is {given}, but must name every axis of the shape {self.shape}"
            )
        return self.through([Transpose(order)])

    def reshape(self, *shape: Any) -> View:
        """A view with this shape, in C order. Writes reach the buffer, even where NumPy would copy."""
        return self.through([reshape_step(self.shape, shape[0] if len(shape) == 1 else shape)])

    def through(self, steps: Iterable[Step]) -> View:
        view = self
        for step in steps:
            view = view.then(step)
        return view

    def then(self, step: Step) -> View:
        """Leaves out steps that cancel, so that equal views usually have equal steps."""
        last = self.step
        if isinstance(step, Slice):
            changes_nothing = step.ranges == tuple(map(range, self.shape))
        elif isinstance(step, Reshape):
            if self.parent is not None and isinstance(last, Reshape):
                return self.parent.then(step)
            changes_nothing = step.shape == self.shape
        else:
            if self.parent is not None and isinstance(last, Transpose):
                return self.parent.then(Transpose(step.shape_after(last.axes)))
            changes_nothing = step.axes == tuple(range(self.ndim))
        if changes_nothing:
            return self
        view = View(self.buffer, self, step)
        return _shortened(view) if view.is_long and view.size else view

    def __getitem__(self, key: Any) -> View:
        items = key if isinstance(key, tuple) else (key,)
        if any(map(is_index_array, items)):
            return cast("View", _numpy("getitem", self, items))
        for item in items:
            if isinstance(item, View):
                return item.index_into(self, list(items))
        return self.through(index_steps(self.shape, key))

    def index_into(self, view: View, items: list[Any]) -> View:
        """`view[items]`, where this is one of the items, and a loop's index."""
        raise NotImplementedError

    def identity(self) -> object:
        """Equal for views that were made in the same way."""
        return self.buffer, self.steps

    def __setitem__(self, key: Any, value: Operand) -> None:
        items = key if isinstance(key, tuple) else (key,)
        if _is_real_of(value, self):
            value = self.program.cast(value, self.dtype)
        if any(map(is_index_array, items)):
            _numpy("setitem", self, items, value)
            return
        target = self[key]
        # `view[key] += x` ends by assigning view[key] to itself.
        is_itself = isinstance(value, View) and value.identity() == target.identity()
        if isinstance(value, (int, float, complex)):
            self.program.fill(target, value)
        elif not is_itself:
            self.program.copy(value, out=target)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d view has no length")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has no value until its plan runs; choose with `where`")

    def __eq__(self, other: object) -> bool:
        """Python's answer would be one bool, which is a valid operand and so a silent mistake."""
        if isinstance(other, (numbers.Number, np.ndarray, np.generic, list)):
            raise TypeError(f"{self} has no values yet, so == and != cannot compare them; use np.equal")
        return self is other

    __hash__ = object.__hash__

    def __getstate__(self) -> tuple[list[View], dict[str, object]]:
        """Some of a long view's ancestors go first, oldest first, so that pickling never recurses far."""
        names, ancestors, view = {*View.__slots__, *self.__slots__}, list[View](), self.parent
        while view is not None and view.depth >= _SHORT and (not ancestors or not self.depth % _SHORT):
            ancestors += [view] * (not view.depth % _SHORT)
            view = view.parent
        return ancestors[::-1], {name: None if name == "operand" else getattr(self, name) for name in names}

    def __setstate__(self, state: tuple[object, dict[str, object]]) -> None:
        for name, value in state[1].items():
            setattr(self, name, value)

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            f"{self} has no values until its plan runs; declare it with `output` to get them. To join views, "
            "use np.stack, and to multiply by a SciPy matrix, wrap that in pykernels.SparseMatrix"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        return _numpy("ufunc", self, ufunc, method, *operands, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
        return _numpy(name, self, *arguments, **keywords)

    def __dir__(self) -> list[str]:
        """The rest is for the passes, and may change."""
        return _PUBLIC.split()

    def __str__(self) -> str:
        if self.is_long:
            last = "".join(map(str, self.steps_after(self.depth - 2)))
            return f"{self.buffer.name}<{self.depth - 2} steps>{last}"
        return self.buffer.name + "".join(map(str, self.steps))

    def __repr__(self) -> str:
        return f"<View {self}: {self.shape} {self.dtype}>"

    @property
    def program(self) -> Builder:
        if self.buffer.program is None:
            raise ValueError(f"{self} belongs to a compiled plan, which cannot be changed")
        return self.buffer.program

    def __neg__(self) -> View:
        return self.program.copy(self, alpha=-1)

    __pos__, __abs__, __invert__ = _unary(np.positive), _unary(np.absolute), _unary(np.invert)
    __add__, __radd__, __iadd__ = _operators(np.add, "add")
    __sub__, __rsub__, __isub__ = _operators(np.subtract, "sub")
    __mul__, __rmul__, __imul__ = _operators(np.multiply, "mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide, "div")
    _matmul, _reflected_matmul, __imatmul__ = _operators(np.matmul, "matmul")
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __lt__, __le__ = _operators(np.less)[0], _operators(np.less_equal)[0]
    __gt__, __ge__ = _operators(np.greater)[0], _operators(np.greater_equal)[0]

    def __matmul__(self, other: Operand | SparseMatrix) -> View:
        if isinstance(other, SparseMatrix):
            return self.program.spmv(other.T, self.T).T
        return self._matmul(other)

    def __rmatmul__(self, other: Operand | SparseMatrix) -> View:
        if isinstance(other, SparseMatrix):
            return self.program.spmv(other, self)
        return self._reflected_matmul(other)

    # NumPy's methods.

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    any, all, cumsum, dot, clip = map(_method, ("any", "all", "cumsum", "dot", "clip"))
    copy, astype, ravel, squeeze = map(_method, ("copy", "astype", "ravel", "squeeze"))

    def flatten(self) -> View:
        """A copy with one axis, in C order."""
        return self.reshape(self.size).copy()

    def conj(self) -> View:
        """The complex conjugate, which for a real view is a copy."""
        return _unary(np.conjugate)(self) if self.dtype.kind == "c" else self.copy()

    @property
    def real(self) -> View:
        """The real part. For complex values it is a copy, which cannot be written."""
        return cast("View", _numpy("np.real", self, self))

    @property
    def imag(self) -> View:
        """The imaginary part. For complex values it is a copy, which cannot be written."""
        return cast("View", _numpy("np.imag", self, self))


def _shortened(view: View) -> View:
    """A long run of slices, transposes and new or dropped unit axes becomes one of each."""
    start = view
    while (parent := start.parent) is not None and (
        not isinstance(start.step, Reshape) or start.step.keeps_axes_of(parent.shape)
    ):
        start = parent
    if view.depth - start.depth <= _SHORT:
        return view
    return start.through(joined_steps(start.shape, view.steps_after(start.depth)))


_PUBLIC = (
    "T all any argmax argmin astype clip conj copy cumsum dot dtype flatten imag max mean min ndim prod "
    "ravel real reshape shape size squeeze std sum transpose var"
)
