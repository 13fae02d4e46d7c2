"""Arithmetic, activations and dropout."""

import math
from functools import partial
from typing import Any

from scheduler.frontends.aten.call import Call, rule
from scheduler.frontends.aten.shapes import along
from scheduler.ir import OPS, View

_MOST_FACTORS = 16


def _same_op(op: str, c: Call, *operands: View) -> View:
    return c.emit(op, *map(c.typed, operands))


for _op in ("relu", "sigmoid", *(name for name, row in OPS.items() if row.ufunc)):
    rule(_op)(partial(_same_op, _op))


def _operands(c: Call, *given: Any) -> list[Any]:
    """A number meets a 16-bit tensor in float32."""
    return list(map(c.typed if all(isinstance(each, View) for each in given) else c.wide, given))


@rule("add")
def add(c: Call, a: View, b: Any, alpha: float = 1) -> View:
    return c.p.add(*_operands(c, a, b), alpha=alpha)  # type: ignore[misc]


@rule("sub")
def sub(c: Call, a: Any, b: Any, alpha: float = 1) -> View:
    return c.p.sub(*_operands(c, a, b), alpha=alpha)  # type: ignore[misc]


@rule("rsub")
def rsub(c: Call, a: View, b: Any, alpha: float = 1) -> View:
    return sub(c, b, a, alpha)


@rule("mul")
def mul(c: Call, a: View, b: Any) -> View:
    return c.p.mul(*_operands(c, a, b))


@rule("div", "true_divide")
def div(c: Call, a: View, b: Any, rounding_mode: str | None = None) -> View:
    if rounding_mode:
        raise ValueError(f"rounding_mode is {rounding_mode!r}")
    return c.p.div(*_operands(c, a, b))


@rule("neg")
def neg(c: Call, x: View) -> View:
    return -x


@rule("reciprocal")
def reciprocal(c: Call, x: View) -> View:
    return c.p.div(1, c.typed(x))


@rule("rsqrt")
def rsqrt(c: Call, x: View) -> View:
    return 1 / c.p.sqrt(c.wide(x))


@rule("abs")
def absolute(c: Call, x: View) -> View:
    return c.p.relu(x) + c.p.relu(-x)


@rule("pow.Tensor_Scalar", "square")
def power(c: Call, x: View, exponent: float = 2) -> View:
    x = c.wide(x)
    if exponent % 1 and abs(exponent) != 0.5:
        is_nonzero = c.p.cast(x, bool)
        return c.p.where(
            is_nonzero,
            c.p.exp(c.p.log(c.p.where(is_nonzero, x, 1)) * exponent),
            0 if exponent > 0 else math.inf,
        )
    if not 0 < abs(exponent) <= _MOST_FACTORS:
        raise ValueError(
            f"the exponent is {exponent}, but a whole one must be from 1 to {_MOST_FACTORS} in size"
        )
    result = c.p.sqrt(x) if abs(exponent) == 0.5 else x
    for _ in range(int(abs(exponent)) - 1):
        result = result * x
    return result if exponent > 0 else 1 / result


@rule("addcmul")
def addcmul(c: Call, term: View, a: View, b: View, factor: float) -> View:
    return c.p.add(c.typed(term), mul(c, a, b), factor)


@rule("lerp")
def lerp(c: Call, start: View, end: View, weight: Any) -> View:
    return start + c.p.mul(end - start, weight)


@rule("where.self", "where.ScalarSelf", "where.ScalarOther")
def where(c: Call, condition: View, a: Any, b: Any) -> View:
    return c.p.where(condition, c.typed(a), c.typed(b))


@rule("masked_fill")
def masked_fill(c: Call, x: View, mask: View, value: Any) -> View:
    return where(c, mask, value, x)


@rule("clamp", "clip", "clamp_min")
def clamp(c: Call, x: View, low: Any = None, high: Any = None) -> View:
    if isinstance(low, View) or isinstance(high, View):
        raise ValueError("a bound is a tensor, but must be a number")
    ends = {"low": -math.inf if low is None else low, "high": math.inf if high is None else high}
    return c.emit("clamp", c.typed(x), **ends, closed=True)


@rule("clamp_max")
def clamp_max(c: Call, x: View, high: Any) -> View:
    return clamp(c, x, None, high)


@rule("hardtanh", "relu6")
def hardtanh(c: Call, x: View, low: float = 0, high: float = 6) -> View:
    return c.emit("clamp", x, low=low, high=high, closed=False)


@rule("hardsigmoid")
def hardsigmoid(c: Call, x: View) -> View:
    return hardtanh(c, c.wide(x) + 3) / 6


@rule("hardswish")
def hardswish(c: Call, x: View) -> View:
    return c.p.mul(c.wide(x), hardsigmoid(c, x))


@rule("silu")
def silu(c: Call, x: View) -> View:
    return x * c.p.sigmoid(x)


@rule("gelu")
def gelu(c: Call, x: View, approximate: str) -> View:
    if approximate == "none":
        return c.emit("gelu", x)
    x = c.wide(x)
    return c.p.mul(x, c.p.sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)))


def _by_sign(c: Call, x: View, positive: View, other: View) -> View:
    """Zero counts as the other, which decides the gradient there."""
    return c.p.where(c.p.cast(c.p.relu(x), bool), positive, other)


@rule("leaky_relu")
def leaky_relu(c: Call, x: View, slope: float) -> View:
    return _by_sign(c, x, x, c.p.copy(x, alpha=slope))


@rule("prelu")
def prelu(c: Call, x: View, slope: View) -> View:
    return _by_sign(c, x, x, x * slope.reshape(slope.shape + (1,) * (x.ndim - 2) if slope.size > 1 else ()))


@rule("elu")
def elu(c: Call, x: View, alpha: float, scale: float, input_scale: float) -> View:
    x = c.wide(x)
    return _by_sign(c, x, x, (c.p.exp(clamp_max(c, x, 0) * input_scale) - 1) * alpha) * scale


def log_sigmoids(c: Call, x: View) -> tuple[View, View]:
    """Of x and of -x. They are the log-softmax of x and 0."""
    x = c.wide(x)
    pairs = c.new(0, (*x.shape, 2), x.dtype)
    pairs[..., 0] = x
    logs = c.p.log_softmax(pairs)
    return logs[..., 0], logs[..., 1]


@rule("softplus")
def softplus(c: Call, x: View, beta: float = 1, threshold: float = 20) -> View:
    x = c.wide(x)
    return _by_sign(c, x * beta - threshold, x, log_sigmoids(c, x * beta)[1] / -beta)


@rule("mish")
def mish(c: Call, x: View) -> View:
    return c.p.mul(c.wide(x), c.p.tanh(softplus(c, x)))


@rule("glu")
def glu(c: Call, x: View, axis: int) -> View:
    half = c.shape[axis]
    return along(x, axis, slice(half)) * c.p.sigmoid(along(x, axis, slice(half, None)))


@rule("rand.default", "rand_like.default")
def rand(c: Call, *ignored: object) -> View:
    return c.uniform(c.shape)


def _kept(c: Call, shape: tuple[int, ...], chance: float, value: float) -> View:
    """`value` with that chance, and else 0."""
    return c.p.relu_backward(value, chance - c.uniform(shape))


@rule("dropout")
def dropout(c: Call, x: View, chance: float, is_training: bool, shape: tuple[int, ...] | None = None) -> View:
    if not is_training or chance == 0:
        return x
    mask = _kept(c, shape or x.shape, 1 - chance, 1 / (1 - chance) if chance < 1 else 0)
    return c.p.mul(x, c.typed(mask))


@rule("feature_dropout")
def feature_dropout(c: Call, x: View, chance: float, is_training: bool) -> View:
    return dropout(c, x, chance, is_training, x.shape[:2] + (1,) * (x.ndim - 2))


@rule("bernoulli.float", "bernoulli.p")
def bernoulli(c: Call, like: View, chance: float, generator: object) -> View:
    if generator is not None:
        raise ValueError("it has its own generator")
    return _kept(c, like.shape, chance, 1)
