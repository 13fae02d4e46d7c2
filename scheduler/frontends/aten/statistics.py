"""Reductions and softmax."""

from collections.abc import Sequence
from math import prod
from typing import Any

from scheduler.frontends.aten.call import Call, rule
from scheduler.frontends.aten.shapes import transpose
from scheduler.ir import View


def axes_of(x: View, given: Any) -> tuple[int, ...]:
    """None and an empty list mean all. The overloads that have no axes give a type or a flag here."""
    if not x.ndim or not isinstance(given, Sequence) or not given:
        return tuple(range(x.ndim))
    return tuple(axis % x.ndim for axis in given)


@rule("sum")
def total(c: Call, x: View, axes: Any = None, *ignored: object) -> View:
    return c.p.sum(c.typed(x), axes_of(x, axes)).reshape(c.shape)


@rule("mean")
def mean(c: Call, x: View, axes: Any = None, *ignored: object) -> View:
    return c.p.mean(c.typed(x), axes_of(x, axes)).reshape(c.shape)


@rule("var")
def variance(c: Call, x: View, axes: Any = None, correction: Any = None, *ignored: object) -> View:
    correction = axes if isinstance(axes, bool) else 1 if correction is None else correction
    axes = axes_of(x, axes)
    count = prod(x.shape[axis] for axis in axes)
    _, biased = c.emit_all("moments", c.wide(x), axis=axes)
    return (biased * count / max(count - correction, 0)).reshape(c.shape)


def _root(c: Call, squared: View) -> View:
    """Its gradient at 0 is 0, as PyTorch's is for a deviation or a norm."""
    return c.p.sqrt(c.p.relu(squared))


@rule("std")
def deviation(c: Call, *arguments: Any) -> View:
    return _root(c, variance(c, *arguments))


@rule("var_mean")
def variance_and_mean(c: Call, *arguments: Any) -> list[View]:
    return [c.typed(variance(c, *arguments)), mean(c, *arguments)]


@rule("std_mean")
def deviation_and_mean(c: Call, *arguments: Any) -> list[View]:
    return [c.typed(deviation(c, *arguments)), mean(c, *arguments)]


@rule("_weight_norm")
def weight_norm(c: Call, direction: View, size: View, axis: int) -> View:
    others = [each for each in range(direction.ndim) if each != axis]
    return direction * (size / c.p.sqrt(c.p.sum(direction * direction, others, keepdims=True)))


@rule("linalg_vector_norm")
def vector_norm(c: Call, x: View, order: float, axes: Any, *ignored: object) -> View:
    if order != 2:
        raise ValueError(f"ord is {order}, but must be 2")
    x = c.wide(x)
    return _root(c, c.p.sum(x * x, axes_of(x, axes))).reshape(c.shape)


@rule("log_softmax", "_log_softmax")
def log_softmax(c: Call, x: View, axis: int, *ignored: object) -> View:
    return transpose(c, c.p.log_softmax(transpose(c, c.wide(x), axis, -1)), axis, -1)


@rule("softmax", "_softmax")
def softmax(c: Call, *arguments: Any) -> View:
    return c.p.exp(log_softmax(c, *arguments))
