"""The layers that NumPy has no name for, as methods of `Program`. Each has PyTorch's conventions."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from pykernels._internal import native
from scheduler.ir import Builder, Operand, View
from scheduler.ir.geometry import as_axes, as_integers
from scheduler.ir.literals import as_integer, as_number
from scheduler.ops import composed
from scheduler.ops.composed.volumes import Sides

_Result = TypeVar("_Result")


class Layers(Builder):
    @abstractmethod
    def _naming(self, name: str | None) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _random_key(self) -> View: ...

    def attention(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        out: View | None = None,
        *,
        mask: Operand | None = None,
        causal: bool = False,
        scale: float | None = None,
        dropout: float = 0,
        name: str | None = None,
    ) -> View:
        """Scaled dot-product attention, with the arguments of `pykernels.attention`.

        `dropout` is the chance that each probability is set to zero. Each run draws a new mask.
        """
        op = "attention"
        if isinstance(mask, (list, tuple)) and np.asarray(mask).dtype.kind != "f":
            mask = np.asarray(mask)  # Or its ones and zeros would take q's type, and be added.
        q, k, v, *masks = self._operands(op, (q, k, v) if mask is None else (q, k, v, mask), out)
        # The call is checked before a key is drawn, so that a refused one adds nothing.
        described = [(view.shape, view.dtype) for view in (q, k, v, *masks)]
        described += [((), np.dtype(np.int64))] if as_number(op, "dropout", dropout) else []
        native.results_of(native.attention(op, causal, bool(masks), True, scale, dropout, [0] * 3), described)
        with self._naming(name):
            numbers = None if scale is None else float(scale), float(dropout)
            key = self._random_key() if dropout else None
            y = composed.attention(q, k, v, masks[0] if masks else None, bool(causal), *numbers, key)
            return self._stored(op, y, out)

    def gelu(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """`a` times the normal distribution's cumulative probability at `a`."""
        return self._emit("gelu", (a,), out, name)

    def softmax(self, a: Operand, *, out: View | None = None, name: str | None = None) -> View:
        """`exp(a) / sum(exp(a))` along the last axis, computed without overflow."""
        return self._emit("softmax", (a,), out, name)

    def layer_norm(
        self,
        x: Operand,
        weight: Operand | None = None,
        bias: Operand | None = None,
        *,
        epsilon: float = 1e-5,
        out: View | None = None,
        name: str | None = None,
    ) -> View:
        """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, along the last axis."""
        return self._norm("layer_norm", x, [(weight, 1), (bias, 0)], epsilon, out, name)

    def rms_norm(
        self,
        x: Operand,
        weight: Operand | None = None,
        *,
        epsilon: float = 1e-5,
        out: View | None = None,
        name: str | None = None,
    ) -> View:
        """`x / sqrt(mean(x * x) + epsilon) * weight`, along the last axis."""
        return self._norm("rms_norm", x, [(weight, 1)], epsilon, out, name)

    def top_k(
        self, a: Operand, k: int, axis: int = -1, *, largest: bool = True, name: str | None = None
    ) -> tuple[View, View]:
        """The `k` largest or smallest values in order, and their int64 indices."""
        op = "top_k"
        (a,), k = self._operands(op, (a,), None), as_integer(op, "k", k)
        (axis,) = as_axes(op, as_integer(op, "axis", axis), a.shape)
        if not 0 <= k <= a.shape[axis]:
            raise ValueError(f"{op}: k is {k}, but axis {axis} of {a} has {a.shape[axis]} elements")
        values, indices = self._emit_all(
            "sort", (a,), None, name, axis=axis, descending=bool(largest), count=k
        )
        return values, indices

    def conv3d(
        self,
        x: Operand,
        w: Operand,
        *,
        bias: Operand | None = None,
        stride: Sides = 1,
        padding: Sides = 0,
        dilation: Sides = 1,
        groups: int = 1,
        out: View | None = None,
        name: str | None = None,
    ) -> View:
        """A convolution in three dimensions, as PyTorch's `conv3d`.

        `x` is (batch, channels, depth, height, width), and `w` is (filters, channels / groups, ...).
        """
        options = stride, padding, dilation, as_integer("conv3d", "groups", groups)
        return self._stored("conv3d", self._composed(composed.conv3d, (x, w, bias), name, *options), out)

    def resize(
        self,
        x: Operand,
        size: int | Sequence[int],
        mode: str = "nearest",
        *,
        align_corners: bool = False,
        out: View | None = None,
        name: str | None = None,
    ) -> View:
        """Resamples the last `len(size)` axes of `x` to `size`, as PyTorch's `interpolate` does.

        The modes are "nearest", "nearest-exact", "linear" and "cubic".
        """
        options = as_integers("resize", "size", size), mode, align_corners
        return self._stored("resize", self._composed(composed.resize, (x,), name, *options), out)

    def rnn_cell(
        self,
        x: Operand,
        h: Operand,
        w_ih: Operand,
        w_hh: Operand,
        b_ih: Operand | None = None,
        b_hh: Operand | None = None,
        *,
        activation: str = "tanh",
        name: str | None = None,
    ) -> View:
        """The next hidden state `h`, as `torch.nn.RNNCell` gives it. `activation` is "tanh" or "relu"."""
        return self._composed(composed.rnn_cell, (x, h, w_ih, w_hh, b_ih, b_hh), name, activation)

    def gru_cell(
        self,
        x: Operand,
        h: Operand,
        w_ih: Operand,
        w_hh: Operand,
        b_ih: Operand | None = None,
        b_hh: Operand | None = None,
        *,
        name: str | None = None,
    ) -> View:
        """The next hidden state `h`, as `torch.nn.GRUCell` gives it from weights of the same shapes."""
        return self._composed(composed.gru_cell, (x, h, w_ih, w_hh, b_ih, b_hh), name)

    def lstm_cell(
        self,
        x: Operand,
        h: Operand,
        c: Operand,
        w_ih: Operand,
        w_hh: Operand,
        b_ih: Operand | None = None,
        b_hh: Operand | None = None,
        *,
        name: str | None = None,
    ) -> tuple[View, View]:
        """The next `h` and `c`, as `torch.nn.LSTMCell` gives them from weights of the same shapes."""
        return self._composed(composed.lstm_cell, (x, h, c, w_ih, w_hh, b_ih, b_hh), name)

    def _norm(
        self,
        op: str,
        x: Operand,
        vectors: Sequence[tuple[Operand | None, int]],
        epsilon: float,
        out: View | None,
        name: str | None,
    ) -> View:
        """Each vector comes with the value that it has if it is not given."""
        (x,) = self._operands(op, (x,), None)
        given = [np.full(x.shape[-1:], value, x.dtype) if each is None else each for each, value in vectors]
        return self._stored(
            op, self._emit(op, (x, *given), None, name, epsilon=as_number(op, "epsilon", epsilon)), out
        )

    def _composed(
        self,
        function: Callable[..., _Result],
        operands: Sequence[Operand | None],
        name: str | None,
        *options: Any,
    ) -> _Result:
        views = iter(self._operands(function.__name__, [each for each in operands if each is not None], None))
        with self._naming(name):
            return function(*(None if each is None else next(views) for each in operands), *options)

    def _stored(self, op: str, result: View, out: View | None) -> View:
        self._operands(op, (result,), out)
        if out is not None and (out.shape, out.dtype) != (result.shape, result.dtype):
            error = ValueError if out.dtype == result.dtype else TypeError
            raise error(
                f"{op}: out is {out.shape} {out.dtype}, but the result is {result.shape} {result.dtype}"
            )
        return result if out is None else self.copy(result, out=out)
