"""Products, convolutions, resizing and recurrent layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from scheduler.frontends.aten.call import Call, rule
from scheduler.frontends.aten.random import dropout
from scheduler.ir import View
from scheduler.ir.geometry import Shape
from scheduler.ops import composed
from scheduler.ops.composed.sequences import recurrent_layer
from scheduler.program import editor_of
from scheduler.program.autodiff.differentiate import differentiate

rule("matmul", "mm", "bmm", "mv", "dot")(lambda c, a, b: a @ b)
rule("einsum")(lambda c, subscripts, views, path: composed.einsum(subscripts, *map(c.typed, views)))


@rule("linear")
def linear(c: Call, x: View, weight: View, bias: View | None) -> View:
    if bias is None or bias.shape == weight.shape[:-1] != ():
        return c.p.matmul(x, weight.T, bias=bias)
    return x @ weight.T + bias


@rule("bilinear")
def bilinear(c: Call, a: View, b: View, weight: View, bias: View | None) -> View:
    y = composed.einsum("...i,oij,...j->...o", a, weight, b)
    return y if bias is None else y + bias


@rule("addmm", "addmv", "baddbmm")
def addmm(c: Call, term: View, a: View, b: View, beta: float, alpha: float) -> View:
    product = c.p.matmul(a, b, alpha=alpha)
    return c.p.add(product, term, beta) if beta else product


def as_images(x: View, sides: int) -> View:
    """With a batch axis and two sides. A sequence is an image of one row."""
    return x.reshape(*(1,) * (sides + 2 - x.ndim), *x.shape[:-sides], *(1,) * (2 - sides), *x.shape[-sides:])


def per_side(given: Sequence[int], sides: int) -> Shape:
    return (*given,) * (sides // len(given))


@rule("convolution", "_convolution")
def convolution(c: Call, x: View, weight: View, bias: View | None, *options: Any) -> View:
    if not x.shape[1] and not c.shape[1]:  # With no channels in, PyTorch gives none out.
        return c.new(0)
    (is_transposed, _, groups), sides = options[3:6], x.ndim - 2
    stride, padding, dilation, extra = (per_side(options[at], sides) for at in (0, 1, 2, 4))
    if sides == 3 and is_transposed:
        return composed.conv_transpose3d(x, weight, bias, stride, padding, extra, dilation, groups)
    if sides == 3:
        return composed.conv3d(x, weight, bias, stride, padding, dilation, groups)
    if is_transposed and any(more := [room // step for room, step in zip(extra, stride, strict=True)]):
        x = composed.pad(x, [(0, count) for count in (0, 0, *more)])  # There is room for more inputs.
    x, weight = as_images(x, sides), as_images(weight, sides)
    geometry: dict[str, Any] = {"stride": (1, *stride)[-2:], "padding": (0, *padding)[-2:]}
    geometry |= {"dilation": (1, *dilation)[-2:], "groups": groups}
    if is_transposed:
        shape = (*c.shape[:2], *(1, *c.shape[2:])[-2:])
        y = c.p.conv2d_backward_data(x, weight, input_shape=shape, **geometry)
        return (y if bias is None else y + bias.reshape(-1, 1, 1)).reshape(c.shape)
    if x.buffer.role == "input" and x.shape[1] > 1 and weight[:1, :1].size > 1:
        # Layout cannot choose an input's strides, and windows over it repay a channels-last copy.
        stored = c.p.buffer(x.transpose(0, 2, 3, 1).shape, x.dtype, contiguous=True)
        x = c.p.copy(x, out=stored.transpose(0, 3, 1, 2))
    return c.p.conv2d(x, weight, bias=bias, **geometry).reshape(c.shape)


def gradients(forward: Callable[..., View], c: Call, dy: View, wrt: Sequence[View], *rest: Any) -> list[View]:
    """For an op that is the gradient of a rule, whose first arguments are `wrt`."""
    wrt = [c.p.copy(each) for each in wrt]
    return differentiate(editor_of(c.p), forward(replace(c, example=dy), *wrt, *rest), wrt, dy)


@rule("convolution_backward")
def convolution_backward(c: Call, dy: View, x: View, weight: View, _: object, *options: Any) -> list[View]:
    return gradients(convolution, c, dy, [x, weight, c.new(0, dy.shape[1:2], dy.dtype)], *options)


def _resized(mode: str, c: Call, x: View, size: object, *options: Any) -> View:
    *align_corners, scales = options
    return composed.resize(x, c.shape[2:], mode, any(align_corners), scales)


for _sides, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    rule(f"upsample_nearest{_sides}d.vec")(partial(_resized, "nearest"))
    rule(f"_upsample_nearest_exact{_sides}d.vec")(partial(_resized, "nearest-exact"))
    rule(f"upsample_{_linear}{_sides}d.vec")(partial(_resized, "linear"))
rule("upsample_bicubic2d.vec")(partial(_resized, "cubic"))


def _recurrent(cell: Any, c: Call, x: View, first: Any, parameters: list[Any], *options: Any) -> list[View]:
    has_bias, layers, chance, is_training, is_bidirectional, is_batch_first = options
    first, x = first if isinstance(first, list) else [first], x.transpose(1, 0, 2) if is_batch_first else x
    count, directions, last = len(parameters) // len(first[0]), 1 + is_bidirectional, []
    weights = [parameters[at : at + count] for at in range(0, len(parameters), count)]
    weights = [each if has_bias else [*each[:2], None, None, *each[2:]] for each in weights]
    for layer in range(layers):
        own = slice(layer * directions, (layer + 1) * directions)
        x = dropout(c, x, chance, is_training and layer > 0)
        x, states = recurrent_layer(cell, x, [each[own] for each in first], weights[own])
        last.append(states)
    y = x.transpose(1, 0, 2) if is_batch_first else x
    return [y, *map(composed.concatenate, zip(*last, strict=True))]


rule("lstm.input")(partial(_recurrent, composed.lstm_cell))
rule("gru.input")(partial(_recurrent, composed.gru_cell))
for _name in ("tanh", "relu"):
    rule(f"rnn_{_name}.input")(partial(_recurrent, partial(composed.rnn_cell, activation=_name)))
