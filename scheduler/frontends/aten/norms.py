"""Batch, instance, layer and group norm. They work in float32 at least."""

from collections.abc import Sequence
from math import prod
from typing import Any

from scheduler.frontends.aten.call import Call, rule
from scheduler.ir import View


def _normalized(
    c: Call,
    x: View,
    mean: View,
    variance: View,
    epsilon: float,
    weight: View | None = None,
    bias: View | None = None,
) -> View:
    scale = (1 if weight is None else weight) / c.p.sqrt(variance + epsilon)
    if bias is None or bias.shape != mean.shape:
        bias = c.new(0 if bias is None else bias, mean.shape, x.dtype)
    return c.emit("normalize", x, mean, scale, bias)


def _by_channel(c: Call, x: View, values: View | None) -> View | None:
    return None if values is None else c.wide(values).reshape(1, -1, *(1,) * (x.ndim - 2))


def _with_running_statistics(
    c: Call,
    axes: tuple[int, ...],
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_variance: View | None,
    uses_own: bool,
    momentum: float,
    epsilon: float,
    *ignored: object,
) -> View:
    x = c.wide(x)
    if uses_own:
        mean, variance = c.emit_all("moments", x, axis=axes)
        count = prod(x.shape[axis] for axis in axes)
        for running, own, unbiasing in (
            (running_mean, mean, 1),
            (running_variance, variance, count / max(count - 1, 1)),
        ):
            if running is not None:
                latest = c.emit("detach", (own if len(own) == 1 else c.p.mean(own, 0)).reshape(-1), alpha=1)
                updated = c.p.add(c.wide(running) * (1 - momentum), latest, momentum * unbiasing)
                running[...] = c.typed(updated, running.dtype)
    else:
        mean, variance = (_by_channel(c, x, each) for each in (running_mean, running_variance))  # type: ignore[assignment]
    return _normalized(c, x, mean, variance, epsilon, _by_channel(c, x, weight), _by_channel(c, x, bias))


@rule("batch_norm")
def batch_norm(c: Call, x: View, *rest: Any) -> View:
    return _with_running_statistics(c, (0, *range(2, x.ndim)), x, *rest)


@rule("instance_norm")
def instance_norm(c: Call, x: View, *rest: Any) -> View:
    return _with_running_statistics(c, tuple(range(2, x.ndim)), x, *rest)


def _standardized(c: Call, x: View, first_axis: int, epsilon: float) -> View:
    x = c.wide(x)
    mean, variance = c.emit_all("moments", x, axis=tuple(range(first_axis, x.ndim)))
    return _normalized(c, x, mean, variance, epsilon)


def _affine(y: View, weight: View | None, bias: View | None) -> View:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@rule("layer_norm")
def layer_norm(
    c: Call,
    x: View,
    shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    epsilon: float,
    *ignored: object,
) -> View:
    return _affine(_standardized(c, x, x.ndim - len(shape), epsilon), c.wide(weight), c.wide(bias))


@rule("group_norm")
def group_norm(
    c: Call, x: View, groups: int, weight: View | None, bias: View | None, epsilon: float, *ignored: object
) -> View:
    y = _standardized(c, x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:]), 2, epsilon)
    return _affine(y.reshape(x.shape), _by_channel(c, x, weight), _by_channel(c, x, bias))
