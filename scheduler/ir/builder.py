"""The ops, as the methods that users call. Each tidies its arguments and hands them to `_emit`."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pykernels import SparseMatrix
from pykernels._internal import (
    Activation,
    Array,
    Engine,
    IntOrPair,
    as_dtype,
    checked_engine,
    not_a_matrix,
    optional_dtype,
)
from scheduler.ir.geometry import as_axes, as_integers
from scheduler.ir.literals import as_integer, as_number
from scheduler.ir.views import View

Operand: TypeAlias = View | ArrayLike
Axes: TypeAlias = int | Sequence[int] | None


class Builder(ABC):
    """Every op returns a view of a new buffer, or writes the view given as `out` and returns that.

    An array as an operand becomes a constant, and a Python number takes the other operand's type.
    """

    @abstractmethod
    def buffer(self, shape: int | Sequence[int], dtype: DTypeLike, *, contiguous: bool = False) -> View: ...

    @abstractmethod
    def constant(self, array: Array) -> View: ...

    @abstractmethod
    def _operands(self, op: str, operands: Sequence[Operand], out: View | None) -> tuple[View, ...]: ...

    @abstractmethod
    def _emit_all(
        self, op: str, operands: Sequence[Operand], out: View | None, name: str | None, /, **attributes: Any
    ) -> tuple[View, ...]: ...

    def _emit(
        self, op: str, operands: Sequence[Operand], out: View | None, name: str | None, /, **attributes: Any
    ) -> View:
        return self._emit_all(op, operands, out, name, **attributes)[0]

    # Products: out = activation(alpha * product + beta * out + bias), as in pykernels.

    def matmul(
        self,
        a: Operand,
        b: Operand,
        out: View | None = None,
        *,
        bias: Operand | None = None,
        activation: Activation = None,
        alpha: float = 1,
        beta: float = 0,
        out_dtype: DTypeLike | None = None,
        tf32: bool = False,
        name: str | None = None,
    ) -> View:
        """`activation(alpha * (a @ b) + beta * out + bias)`, with the arguments of `pykernels.matmul`."""
        operands = (a, b) if bias is None else (a, b, bias)
        return self._product(
            "matmul", operands, out, name, alpha, beta, out_dtype, activation=activation, tf32=tf32
        )

    def dot(self, a: Operand, b: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """The dot product of two float vectors, as a 0-d view."""
        return self._product("dot", (a, b), out, name, 1, 0, None, tf32=False)

    def conv2d(
        self,
        x: Operand,
        w: Operand,
        out: View | None = None,
        *,
        bias: Operand | None = None,
        activation: Activation = None,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        engine: Engine = "auto",
        alpha: float = 1,
        beta: float = 0,
        out_dtype: DTypeLike | None = None,
        tf32: bool = False,
        name: str | None = None,
    ) -> View:
        """The convolution of `x` with the filters `w`, with the arguments of `pykernels.conv2d`."""
        op, operands = "conv2d", (x, w) if bias is None else (x, w, bias)
        options = _conv_options(op, stride, padding, dilation, groups, engine, tf32)
        return self._product(
            op, operands, out, name, alpha, beta, out_dtype, activation=activation, **options
        )

    def conv2d_backward_data(
        self,
        dy: Operand,
        w: Operand,
        out: View | None = None,
        *,
        input_shape: Sequence[int] | None = None,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        engine: Engine = "auto",
        alpha: float = 1,
        beta: float = 0,
        out_dtype: DTypeLike | None = None,
        tf32: bool = False,
        name: str | None = None,
    ) -> View:
        """The gradient of `conv2d` with respect to `x`. See `pykernels.conv2d_backward_data`."""
        op = "conv2d_backward_data"
        options = _conv_options(op, stride, padding, dilation, groups, engine, tf32)
        shape = None if input_shape is None else as_integers(op, "input_shape", input_shape)
        return self._product(op, (dy, w), out, name, alpha, beta, out_dtype, shape=shape, **options)

    def conv2d_backward_filter(
        self,
        dy: Operand,
        x: Operand,
        out: View | None = None,
        *,
        filter_shape: Sequence[int] | None = None,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        engine: Engine = "auto",
        alpha: float = 1,
        beta: float = 0,
        out_dtype: DTypeLike | None = None,
        tf32: bool = False,
        name: str | None = None,
    ) -> View:
        """The gradient of `conv2d` with respect to `w`. See `pykernels.conv2d_backward_filter`."""
        op = "conv2d_backward_filter"
        options = _conv_options(op, stride, padding, dilation, groups, engine, tf32)
        shape = None if filter_shape is None else as_integers(op, "filter_shape", filter_shape)
        return self._product(op, (dy, x), out, name, alpha, beta, out_dtype, shape=shape, **options)

    def spmv(
        self,
        A: SparseMatrix,
        x: Operand,
        out: View | None = None,
        *,
        alpha: complex = 1,
        beta: complex = 0,
        name: str | None = None,
        values: Operand | None = None,
    ) -> View:
        """`alpha * (A @ x) + beta * out`, for a sparse matrix `A`.

        `values` take the place of `A`'s own, in the order of `A.to_scipy().data`.
        """
        if not isinstance(A, SparseMatrix):
            raise not_a_matrix(A)
        op, operands = ("spmv", (x,)) if values is None else ("spmv_values", (x, values))
        return self._product(op, operands, out, name, alpha, beta, None, matrix=A)

    def _product(
        self,
        op: str,
        operands: Sequence[Operand],
        out: View | None,
        name: str | None,
        alpha: complex,
        beta: complex,
        out_dtype: DTypeLike | None,
        **options: Any,
    ) -> View:
        views = self._operands(op, operands, out)
        if out_dtype is not None:
            options["out_dtype"] = optional_dtype(op, out_dtype)
        scalars = {"alpha": as_number(op, "alpha", alpha), "beta": as_number(op, "beta", beta)}
        return self._emit(op, views, out, name, **scalars, **options)

    # Moving data.

    def copy(
        self, a: Operand, alpha: complex = 1, *, out: View | None = None, name: str | None = None
    ) -> View:
        """`alpha * a`, broadcast to `out`."""
        return self._emit("copy", (a,), out, name, alpha=as_number("copy", "alpha", alpha))

    def fill(self, view: View, value: complex, *, name: str | None = None) -> View:
        """Sets every element of `view` to the number `value`, and returns `view`."""
        if not isinstance(view, View):
            raise TypeError(
                f"fill: view is a {type(view).__name__}, but must be a view; make one with buffer"
            )
        return self._emit("fill", (), view, name, value=as_number("fill", "value", value))

    def cast(self, a: Operand, dtype: DTypeLike, *, out: View | None = None, name: str | None = None) -> View:
        """`a` converted to `dtype`.

        A float becomes an integer by truncation. Out of range it saturates, and NaN gives 0.
        """
        (a,), wanted = self._operands("cast", (a,), None), as_dtype("cast", "dtype", dtype)
        if wanted == a.dtype:
            return self.copy(a, out=out, name=name)
        return self._emit("cast", (a,), out, name, dtype=wanted)

    def take_rows(
        self,
        a: Operand,
        indices: Operand,
        padding_index: int | None = None,
        *,
        out: View | None = None,
        name: str | None = None,
    ) -> View:
        """`a[indices]`. The padding index gives zeros; any other outside `[0, len(a))` is an error."""
        op = "take_rows"
        if padding_index is not None:
            padding_index = as_integer(op, "padding_index", padding_index)
        (a,) = self._operands(op, (a,), None)
        if not isinstance(indices, View):
            known = np.asarray(indices)
            if known.dtype.kind in "iu" or not known.size:
                outside = known[((known < 0) | (known >= (a.shape or (0,))[0])) & (known != padding_index)]
                if outside.size and a.shape:
                    raise ValueError(f"{op}: index {outside[0]} is outside the range [0, {len(a)})")
                known = known.astype(np.int64)
            (indices,) = self._operands(op, (known,), None)
        return self._emit(op, (a, indices), out, name, padding_index=padding_index)

    # Elementwise, with broadcasting.

    def add(
        self, a: Operand, b: Operand, alpha: complex = 1, *, out: View | None = None, name: str | None = None
    ) -> View:
        """`a + alpha * b`."""
        return self._emit("add", (a, b), out, name, alpha=as_number("add", "alpha", alpha))

    def sub(
        self, a: Operand, b: Operand, alpha: complex = 1, *, out: View | None = None, name: str | None = None
    ) -> View:
        """`a - alpha * b`."""
        return self._emit("sub", (a, b), out, name, alpha=as_number("sub", "alpha", alpha))

    def mul(self, a: Operand, b: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """`a * b`, element by element."""
        return self._emit("mul", (a, b), out, name)

    def div(self, a: Operand, b: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """`a / b`, element by element. It does not take integers."""
        return self._emit("div", (a, b), out, name)

    def sqrt(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """The square root of each element."""
        return self._emit("sqrt", (a,), out, name)

    def exp(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """The exponential of each element."""
        return self._emit("exp", (a,), out, name)

    def log(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """The natural logarithm of each element."""
        return self._emit("log", (a,), out, name)

    def isfinite(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """A bool for each element, which is true unless it is infinite or NaN."""
        return self._emit("isfinite", self._operands("isfinite", (a,), None), out, name)

    def where(
        self, condition: Operand, a: Operand, b: Operand, *, out: View | None = None, name: str | None = None
    ) -> View:
        """`a` where the bool `condition` holds, and `b` elsewhere."""
        if isinstance(condition, bool):
            raise TypeError(
                f"where: condition is {condition}, but must be a bool view or array; for ==, use np.equal"
            )
        operands = self._operands("where", (condition,), None) + self._operands("where", (a, b), out)
        return self._emit("where", operands, out, name)

    # Activations.

    def relu(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """`max(a, 0)`, element by element."""
        return self._emit("relu", (a,), out, name)

    def tanh(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """The hyperbolic tangent of each element."""
        return self._emit("tanh", (a,), out, name)

    def sigmoid(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """`1 / (1 + exp(-a))`, element by element."""
        return self._emit("sigmoid", (a,), out, name)

    def log_softmax(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """`a - log(sum(exp(a)))` along the last axis, computed without overflow."""
        return self._emit("log_softmax", (a,), out, name)

    def relu_backward(
        self, dy: Operand, y: Operand, *, out: View | None = None, name: str | None = None
    ) -> View:
        """The gradient of `relu`'s input, from its result `y` and that result's gradient `dy`."""
        return self._emit("relu_backward", (dy, y), out, name)

    def tanh_backward(
        self, dy: Operand, y: Operand, *, out: View | None = None, name: str | None = None
    ) -> View:
        """The gradient of `tanh`'s input, from its result `y` and that result's gradient `dy`."""
        return self._emit("tanh_backward", (dy, y), out, name)

    def sigmoid_backward(
        self, dy: Operand, y: Operand, *, out: View | None = None, name: str | None = None
    ) -> View:
        """The gradient of `sigmoid`'s input, from its result `y` and that result's gradient `dy`."""
        return self._emit("sigmoid_backward", (dy, y), out, name)

    def log_softmax_backward(
        self, dy: Operand, y: Operand, *, out: View | None = None, name: str | None = None
    ) -> View:
        """The gradient of `log_softmax`'s input, from its result `y` and that result's gradient `dy`."""
        return self._emit("log_softmax_backward", (dy, y), out, name)

    # Reductions.

    def sum(
        self,
        a: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        out: View | None = None,
        name: str | None = None,
    ) -> View:
        """The sum along `axis`, or of all elements. It keeps `a`'s type, so integers can wrap round."""
        return self._reduce("sum", a, axis, keepdims, out, name)

    def mean(
        self,
        a: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        out: View | None = None,
        name: str | None = None,
    ) -> View:
        """The mean along `axis`, or of all elements. It does not take integers."""
        return self._reduce("mean", a, axis, keepdims, out, name)

    def max(
        self,
        a: Operand,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        out: View | None = None,
        name: str | None = None,
    ) -> View:
        """The largest element along `axis`, or of all. It is NaN if any of them is."""
        return self._reduce("max", a, axis, keepdims, out, name)

    def cross_entropy(
        self, logits: Operand, labels: Operand, *, out: View | None = None, name: str | None = None
    ) -> View:
        """The mean over rows of `-log_softmax(logits)[row, labels[row]]`."""
        op = "cross_entropy"
        operands = self._operands(op, (logits,), None) + self._operands(op, (labels,), None)
        return self._emit(op, operands, out, name)

    def _reduce(
        self, op: str, a: Operand, axis: Axes, keepdims: bool, out: View | None, name: str | None
    ) -> View:
        (a,) = self._operands(op, (a,), out)
        axes = tuple(range(a.ndim)) if axis is None else as_axes(op, axis, a.shape)
        kept = tuple(1 if each in axes else size for each, size in enumerate(a.shape))
        shape = kept if keepdims else tuple(size for each, size in enumerate(a.shape) if each not in axes)
        if out is None:
            return self._emit(op, (a,), None, name, axis=axes).reshape(shape)
        if out.shape != shape:
            raise ValueError(f"{op}: out is {out.shape}, but the result is {shape}")
        self._emit(op, (a,), out.reshape(kept), name, axis=axes)
        return out


def emit_all(op: str, *operands: Operand, out: View | None = None, **attributes: Any) -> tuple[View, ...]:
    """Adds any row of the op table to the program that the views belong to, and gives all its results."""
    program = next(each for each in (*operands, out) if isinstance(each, View)).program
    return program._emit_all(op, operands, out, None, **attributes)  # noqa: SLF001


def emit(op: str, *operands: Operand, out: View | None = None, **attributes: Any) -> View:
    """The same, for its first result."""
    return emit_all(op, *operands, out=out, **attributes)[0]


def as_type(x: View, dtype: np.dtype[Any]) -> View:
    return x if x.dtype == dtype else x.program.cast(x, dtype)


def _conv_options(
    op: str, stride: IntOrPair, padding: IntOrPair, dilation: IntOrPair, groups: int, engine: str, tf32: bool
) -> dict[str, Any]:
    checked_engine(op, engine)  # Raises if it is unknown or absent.
    options: dict[str, Any] = {"groups": as_integer(op, "groups", groups), "engine": engine, "tf32": tf32}
    for key, given in (("stride", stride), ("padding", padding), ("dilation", dilation)):
        options[key] = int(given) if isinstance(given, numbers.Integral) else as_integers(op, key, given)
    return options
