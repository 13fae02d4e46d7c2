"""The convolution and its two gradients."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from pykernels._internal import ENGINES, checked_engine, native
from scheduler.ir import Backward, Command, Op, Partials, View
from scheduler.ir.fields import COUNT, COUNT_OR_PAIR, COUNTS, one_of, or_null
from scheduler.ir.op import Signature, register
from scheduler.ops.products import (
    ACTIVATION,
    PRODUCT_FIELDS,
    Attributes,
    product_row,
    with_bias_along,
    with_quantized_row,
)

_FIELDS = PRODUCT_FIELDS | dict.fromkeys(("stride", "padding", "dilation"), COUNT_OR_PAIR)
_FIELDS |= {"groups": COUNT, "engine": one_of("engine", ENGINES)}
_CONV_KEYWORDS = ("stride", "padding", "dilation", "groups", "engine", "alpha", "tf32")


def _taps(command: Command, x: Any, w: Any, y: Any) -> Iterator[tuple[Any, Any, Any]]:
    """For each group and filter position, the parts of a padded `x`, of `w` and of `y` that meet."""
    (down, across), (tall, wide) = (
        np.broadcast_to(command.attributes[key], 2) for key in ("stride", "dilation")
    )
    channels, filters = w.shape[1], w.shape[0] // command.attributes["groups"]
    for group, row, column in np.ndindex(command.attributes["groups"], *w.shape[2:]):
        window = x[:, group * channels : (group + 1) * channels, row * tall :: down, column * wide :: across]
        own = slice(group * filters, (group + 1) * filters)
        yield window[:, :, : y.shape[2], : y.shape[3]], w[own, :, row, column], y[:, own]


def _padded(command: Command, x: Any) -> tuple[Any, Any]:
    """A padded copy, and the part of it that is `x`."""
    top, left = np.broadcast_to(command.attributes["padding"], 2)
    padded = np.pad(x, ((0, 0), (0, 0), (top, top), (left, left)))
    return padded, padded[:, :, top : top + x.shape[2], left : left + x.shape[3]]


def _convolve(command: Command, x: Any, w: Any) -> Any:
    y = np.zeros(command.out.shape, x.dtype)
    for window, weights, part in _taps(command, _padded(command, x)[0], w, y):
        part += np.einsum("nchw,kc->nkhw", window, weights)
    return y


def _data_gradient(command: Command, dy: Any, w: Any) -> Any:
    padded, dx = _padded(command, np.zeros(command.out.shape, dy.dtype))
    for window, weights, part in _taps(command, padded, w, dy):
        window += np.einsum("nkhw,kc->nchw", part, weights)
    return dx


def _filter_gradient(command: Command, dy: Any, x: Any) -> Any:
    dw = np.zeros(command.out.shape, dy.dtype)
    for window, weights, part in _taps(command, _padded(command, x)[0], dw, dy):
        weights += np.einsum("nkhw,nchw->kc", part, window)
    return dw


def _conv(name: str, given: Attributes) -> native.Operation:
    geometry = (given["stride"], given["padding"], given["dilation"], given["groups"], given.get("shape"))
    epilogue = (given["alpha"], given["beta"], given.get("activation"), given.get("out_dtype"), given["tf32"])
    return native.conv(name, *geometry, *epilogue, checked_engine(name, given["engine"]))


def _conv_row(name: str, product: Callable[..., Any], roles: str) -> Op:
    """`roles` says which of x, w and y the two inputs and the result are. Any two give the third."""

    def partials(b: Backward, dz: View) -> Partials:
        options = {key: b.command.attributes[key] for key in _CONV_KEYWORDS}

        def for_input(index: int) -> View:
            known, shape = {roles[2]: dz, roles[1 - index]: b.input(1 - index)}, b.command.inputs[index].shape
            if roles[index] == "x":
                return b.p.conv2d_backward_data(known["y"], known["w"], input_shape=shape, **options)
            if roles[index] == "w":
                return b.p.conv2d_backward_filter(known["y"], known["x"], filter_shape=shape, **options)
            return b.p.conv2d(known["x"], known["w"], **options)

        return [lambda: for_input(0), lambda: for_input(1)]

    def cost(command: Command) -> int:
        views = dict(zip(roles, (*command.operands[:2], command.out), strict=True))
        return 2 * views["y"].size * math.prod(views["w"].shape[1:])

    signature, with_bias = Signature([2], _FIELDS | {"shape": or_null(COUNTS)}), None
    if roles[2] == "y":
        signature, with_bias = Signature([2, 3], _FIELDS | ACTIVATION), partial(with_bias_along, axis=-3)
    kernel = partial(_conv, name)
    return product_row(name, signature, kernel, product, partials, cost, is_conv=True, with_bias=with_bias)


register(
    *with_quantized_row(_conv_row("conv2d", _convolve, "xwy"), partial(_conv, "conv2d"), _convolve),
    _conv_row("conv2d_backward_data", _data_gradient, "ywx"),
    _conv_row("conv2d_backward_filter", _filter_gradient, "yxw"),
)
