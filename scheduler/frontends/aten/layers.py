"""Linear layers, convolutions and embeddings."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from scheduler.frontends.aten.call import Call, as_images, as_pair, rule
from scheduler.frontends.aten.shapes import padded
from scheduler.ir import View


@rule("linear")
def linear(c: Call, x: View, weight: View, bias: View | None) -> View:
    if bias is None or bias.shape == weight.shape[:-1] != ():
        return c.p.matmul(x, weight.T, bias=bias)
    return x @ weight.T + bias


@rule("matmul", "mm", "bmm", "mv", "dot")
def matmul(c: Call, a: View, b: View) -> View:
    return a @ b


@rule("addmm")
def addmm(c: Call, term: View, a: View, b: View, beta: float, alpha: float) -> View:
    product = c.p.matmul(a, b, alpha=alpha)
    return c.p.add(product, term, beta) if beta else product


def _channels_last_copy(c: Call, x: View) -> View:
    """Layout cannot choose an input's strides, and windows over it repay the copy."""
    stored = c.p.buffer(x.transpose(0, 2, 3, 1).shape, x.dtype, contiguous=True)
    return c.p.copy(x, out=stored.transpose(0, 3, 1, 2))


def _convolution(
    sides: int,
    c: Call,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
) -> View:
    x, weight, gaps = as_images(x, sides), as_images(weight, sides), as_pair(dilation, sides, 1)
    if x.buffer.role == "input" and x.shape[1] > 1 and weight[:1, :1].size > 1:
        x = _channels_last_copy(c, x)
    if isinstance(padding, str):
        tall, wide = (
            gap * (taps - 1) * (padding == "same") for gap, taps in zip(gaps, weight.shape[2:], strict=True)
        )
        x, border = padded(c, x, [0, wide % 2, 0, tall % 2]), (tall // 2, wide // 2)
    else:
        border = as_pair(padding, sides, 0)
    y = c.p.conv2d(
        x, weight, bias=bias, stride=as_pair(stride, sides, 1), padding=border, dilation=gaps, groups=groups
    )
    return y.reshape(c.shape)


def _transposed_convolution(
    sides: int,
    c: Call,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: object,
    groups: int,
    dilation: Sequence[int],
) -> View:
    x = as_images(x, sides)
    y = c.p.conv2d_backward_data(
        x,
        as_images(weight, sides),
        input_shape=(len(x), c.shape[-sides - 1], *as_pair(c.shape[-sides:], sides, 1)),
        stride=as_pair(stride, sides, 1),
        padding=as_pair(padding, sides, 0),
        dilation=as_pair(dilation, sides, 1),
        groups=groups,
    )
    return (y if bias is None else y + bias.reshape(-1, 1, 1)).reshape(c.shape)


for _sides in (1, 2):
    rule(f"conv{_sides}d")(partial(_convolution, _sides))
    rule(f"conv_transpose{_sides}d")(partial(_transposed_convolution, _sides))


@rule("embedding")
def embedding(
    c: Call, table: View, indices: View, padding_index: int, by_frequency: Any, sparse: Any
) -> View:
    """The padding row is read as any other, but is not trained."""
    if by_frequency or sparse:
        raise ValueError("it has scale_grad_by_freq or sparse")
    rows = c.p.take_rows(table, indices)
    if padding_index < 0:
        return rows
    is_padding = c.p.take_rows(np.arange(len(table))[:, None] == padding_index, indices)
    return c.p.where(is_padding, c.emit("detach", rows, alpha=1), rows)
