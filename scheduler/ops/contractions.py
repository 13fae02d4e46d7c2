"""Ops that end in the shared epilogue: `out = activation(alpha * product + beta * out + bias)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from pykernels import _native
from pykernels._dtypes import FLOAT32, INT8, is_widening, wide_type
from scheduler.geometry import Slice
from scheduler.ops.elementwise import normal_cdf
from scheduler.ops.row import Call, Op, Partials, Result
from scheduler.views import View

if TYPE_CHECKING:
    from scheduler.autodiff.backward import Backward
    from scheduler.commands import Command

Attributes: TypeAlias = Mapping[str, Any]
_CONV_KEYWORDS = ("stride", "padding", "dilation", "groups", "engine", "alpha", "tf32")


def _row(
    name: str,
    operation: Callable[[Attributes], _native.Operation],
    product: Callable[..., Any],
    partials: Callable[[Backward, View], Partials],
    cost: Callable[[Command], int],
    operands: int = 2,
    is_conv: bool = False,
    with_bias: Callable[[Command, View], Command | None] | None = None,
    part: Callable[[Command, Slice], Command | None] | None = None,
) -> Op:
    """`product` and `partials` leave out the epilogue, apart from alpha in `partials`."""

    def along_channels(bias: Any) -> Any:
        return bias.reshape(-1, 1, 1) if is_conv else bias.reshape(()) if bias.size == 1 else bias

    def result(call: Call) -> Result:
        out = None if call.out is None else _described(call.out)
        return _native.result_of(operation(call.attributes), list(map(_described, call.inputs)), out)

    def reference(command: Command, *reads: Any) -> Any:
        alpha, beta = command.attributes["alpha"], command.attributes["beta"]
        factors = [read.astype(np.int64) if read.dtype == INT8 else read for read in reads[:operands]]
        total = alpha * product(command, *factors) if alpha else np.zeros_like(factors[0], shape=())
        total = total + beta * reads[-1] if beta else total
        total = total + along_channels(reads[operands]) if len(command.inputs) > operands else total
        return _activate(command.attributes.get("activation"), total)

    def gradient(b: Backward) -> Partials:
        dz, beta = _before_activation(b), b.command.attributes["beta"]
        first, bias = b.command.inputs[0], b.command.inputs[-1]

        def for_bias() -> View:
            wide = b.as_type(dz, wide_type(dz.dtype)) if dz.dtype != bias.dtype else dz
            return b.as_type(b.summed_to(wide, along_channels(bias).shape).reshape(-1), bias.dtype)

        return [
            *partials(b, b.as_type(dz, first.dtype)),
            *([for_bias] if len(b.command.inputs) > operands else []),
            *([lambda: b.scaled(dz, beta)] if beta else []),
        ]

    def kernel(command: Command) -> _native.Operation:
        if factor := command.attributes.get("residual"):
            return operation({**command.attributes, "beta": factor}).with_residual()
        return operation(command.attributes)

    return Op(
        name,
        result,
        reference,
        kernel,
        gradient,
        cost,
        beta_kinds="ifc",
        channels_last=is_conv,
        bias_at=operands,
        is_tunable=operands >= 2,
        takes_any_strides=operands >= 2,
        takes_residual=operands >= 2,
        takes_activation=with_bias is not None,
        with_bias=with_bias,
        part=part,
        precision="narrow",
        with_conversion=_rounded_as_operands,
    )


def _rounded_as_operands(product: Command, reader: Command) -> Command | None:
    operands = product.inputs[0].dtype
    if reader.row.is_cast and reader.out.dtype == operands and is_widening(operands, product.out.dtype):
        return product.with_attributes(out_dtype=operands)
    return None


def _with_quantized_row(
    plain: Op, operation: Callable[[Attributes], _native.Operation], product: Callable[..., Any]
) -> list[Op]:
    """Its operands are int8, and a third input scales each channel's sums to float32.

    `fuse` may give it an int8 result, which is the float32 one quantized after multiplying by `out_scale`.
    """

    def scaled_product(command: Command, a: Any, b: Any, scale: Any) -> Any:
        return product(command, a, b) * (scale.reshape(-1, 1, 1) if plain.channels_last else scale.squeeze())

    def requantized(command: Command, reader: Command) -> Command | None:
        if reader.op == "quantize" and command.out.dtype == FLOAT32:
            return command.with_attributes(out_dtype=INT8, out_scale=reader.alpha)
        return None

    def with_bias(command: Command, term: View) -> Command | None:
        has_channels = plain.channels_last or command.inputs[1].ndim > 1
        return _with_bias_along(command, term, -3 if plain.channels_last else -1) if has_channels else None

    row = _row(
        f"quantized_{plain.name}",
        lambda given: operation(given).with_scale(given.get("out_scale", 1)),
        scaled_product,
        lambda b, dz: [],
        plain.cost,
        operands=3,
        is_conv=plain.channels_last,
        with_bias=with_bias,
    )

    def result(call: Call) -> Result:
        shape, dtype = row.result(call)
        if dtype != FLOAT32:
            raise TypeError(f"{call.op}: out is {dtype}, but must be float32")
        return shape, dtype

    own = replace(
        row, result=result, gradient=None, is_tunable=False, precision="wide", with_conversion=requantized
    )
    channel_axes = (-4, -3) if plain.channels_last else (-1, -1)
    return [replace(plain, quantized_as=own.name, channel_axes=channel_axes), own]


def _described(view: View) -> _native.Operand:
    return _native.Operand(view.dtype, view.shape, [0] * view.ndim, 0, 0)


def _activate(activation: str | None, z: Any) -> Any:
    if activation == "gelu":
        return z * normal_cdf(z)
    return np.maximum(z, 0) if activation else z


def _before_activation(b: Backward) -> View:
    command = b.command
    activation = command.attributes.get("activation")
    if activation != "gelu":
        return b.p.relu_backward(b.dy, b.output()) if activation else b.dy
    # gelu cannot be undone, so what went into it is computed again.
    earlier = b.p.copy(b.input(len(command.inputs))) if command.attributes["beta"] else None
    operands = map(b.input, range(len(command.inputs)))
    attributes = {**command.attributes, "activation": None, "out_dtype": command.out.dtype}
    z = b.emit(command.op, *operands, out=earlier, **attributes)
    return b.emit("gelu_backward", b.dy, z)


def _with_bias_along(command: Command, term: View, axis: int) -> Command | None:
    """`axis` counts from the end of `out`."""
    if term.ndim < -axis or not term.size == term.shape[axis] == command.out.shape[axis]:
        return None
    return command.on((*command.inputs, term.reshape(term.size)), command.out)


# Matrix products.


def _matmul(attributes: Attributes) -> _native.Operation:
    return _native.matmul(
        attributes["alpha"],
        attributes["beta"],
        attributes.get("activation"),
        attributes.get("out_dtype"),
        attributes["tf32"],
    )


def _matrix_product(command: Command, a: Any, b: Any) -> Any:
    return a @ b


def flipped(matrix: View) -> View:
    return matrix.transpose(*range(matrix.ndim - 2), -1, -2)


def _as_rows(matrices: View) -> View:
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])


def _matmul_partials(b: Backward, dz: View) -> Partials:
    a, w = b.command.inputs[:2]
    a_shape, w_shape = a.shape if a.ndim > 1 else (1, *a.shape), w.shape if w.ndim > 1 else (*w.shape, 1)
    dz = dz.reshape(*np.broadcast_shapes(a_shape[:-2], w_shape[:-2]), a_shape[-2], w_shape[-1])
    options = {key: b.command.attributes[key] for key in ("alpha", "tf32")}

    def product_like(operand: View, left: View, right: View) -> View:
        """Stored as `operand` is, so that an update runs along both."""
        strides = operand.placement.strides[-2:] if operand.placement else ()
        if len(strides) == 2 and 0 < abs(strides[0]) < abs(strides[1]):
            return flipped(b.p.matmul(flipped(right), flipped(left), **options))
        return b.p.matmul(left, right, **options)

    def for_a() -> View:
        return b.summed_to(product_like(a, dz, flipped(b.input(1).reshape(w_shape))), a_shape).reshape(
            a.shape
        )

    def for_w() -> View:
        left, right = b.input(0).reshape(a_shape), dz
        if len(w_shape) == 2:  # One product over all batches needs no sum afterwards.
            left, right = _as_rows(left), _as_rows(right)
        return b.summed_to(product_like(w, flipped(left), right), w_shape).reshape(w.shape)

    return [for_a, for_w]


def _matmul_with_bias(command: Command, term: View) -> Command | None:
    """A bias runs along b's columns, so a matrix times a vector is turned round."""
    a, b = command.inputs
    if b.ndim > 1:
        return _with_bias_along(command, term, -1)
    return _with_bias_along(command.on((b, flipped(a)), command.out), term, -1) if a.ndim > 1 else None


def _matmul_part(command: Command, cut: Slice) -> Command | None:
    a, b = command.inputs[:2]
    if (a.ndim, b.ndim) != (2, 2):
        return None
    (rows, columns), depth = cut.ranges, range(len(b))
    cuts = (rows, depth), (depth, columns), (columns,)
    inputs = tuple(view.through([Slice(ranges)]) for view, ranges in zip(command.inputs, cuts, strict=False))
    return command.on(inputs, command.out.through([cut]))


def _matmul_cost(command: Command) -> int:
    return 2 * command.out.size * command.inputs[0].shape[-1]


def _dot_row(matmul: Op) -> Op:
    def result(call: Call) -> Result:
        a, b = call.inputs
        if a.ndim != 1 or a.shape != b.shape:
            raise ValueError(
                f"dot: a is {a.shape} and b is {b.shape}, but they must be vectors of one length"
            )
        return matmul.result(call)

    return replace(matmul, result=result, precision="wide")


def _sparse_product(command: Command, x: Any) -> Any:
    data, indices, indptr = command.attributes["matrix"]._rows.arrays()
    result = np.zeros(command.out.shape, x.dtype)
    rows = np.repeat(np.arange(len(result)), np.diff(indptr))
    np.add.at(result, rows, (data * x[indices].T).T)
    return result


def _sparse_partials(b: Backward, dz: View) -> Partials:
    return [lambda: b.p.spmv(b.command.attributes["matrix"].T, dz, alpha=b.command.attributes["alpha"])]


# Convolutions.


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


def _conv(name: str, given: Attributes) -> _native.Operation:
    geometry = (given["stride"], given["padding"], given["dilation"], given["groups"], given.get("shape"))
    epilogue = (given["alpha"], given["beta"], given.get("activation"), given.get("out_dtype"), given["tf32"])
    return _native.conv(name, *geometry, *epilogue, given["engine"] == "cudnn")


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

    with_bias = partial(_with_bias_along, axis=-3) if roles[2] == "y" else None
    return _row(name, partial(_conv, name), product, partials, cost, is_conv=True, with_bias=with_bias)


ROWS = [
    *_with_quantized_row(
        _row(
            "matmul",
            _matmul,
            _matrix_product,
            _matmul_partials,
            _matmul_cost,
            with_bias=_matmul_with_bias,
            part=_matmul_part,
        ),
        _matmul,
        _matrix_product,
    ),
    _dot_row(_row("dot", _matmul, _matrix_product, _matmul_partials, _matmul_cost)),
    *_with_quantized_row(_conv_row("conv2d", _convolve, "xwy"), partial(_conv, "conv2d"), _convolve),
    _conv_row("conv2d_backward_data", _data_gradient, "ywx"),
    _conv_row("conv2d_backward_filter", _filter_gradient, "yxw"),
    _row(
        "spmv",
        lambda given: given["matrix"]._operation(given["alpha"], given["beta"]),
        _sparse_product,
        _sparse_partials,
        lambda c: 2 * c.attributes["matrix"].nnz * math.prod(c.out.shape[1:]),
        operands=1,
    ),
]
