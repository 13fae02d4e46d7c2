"""Batch, instance and group norm, which work in float32 at least, and the row norms over several axes."""

from math import prod

from pykernels._internal import wide_type
from scheduler.ir import View, as_type, emit, emit_all
from scheduler.ops.composed.shapes import full


def _normalized(
    x: View, mean: View, variance: View, epsilon: float, weight: View | None = None, bias: View | None = None
) -> View:
    scale = (1 if weight is None else weight) / x.program.sqrt(variance + epsilon)
    if bias is None:
        bias = full(x.program, mean.shape, x.dtype, 0)
    elif bias.shape != mean.shape:
        bias = x.program.copy(bias, out=x.program.buffer(mean.shape, x.dtype))
    return emit("normalize", x, mean, scale, bias)


def _by_channel(x: View, vector: View) -> View:
    return as_type(vector, x.dtype).reshape(1, vector.size, *(1,) * (x.ndim - 2))


def norm_with_running_statistics(
    x: View,
    axes: tuple[int, ...],
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_variance: View | None,
    uses_own: bool,
    momentum: float,
    epsilon: float,
) -> tuple[View, View, View]:
    """Also gives the mean and the variance that it used. Its own, over `axes`, update the running ones."""
    p, x, running = x.program, as_type(x, wide_type(x.dtype)), (running_mean, running_variance)
    if uses_own or running_mean is None or running_variance is None:
        mean, variance = emit_all("moments", x, axis=axes)
    else:
        mean, variance = _by_channel(x, running_mean), _by_channel(x, running_variance)
    if not x.size:  # An empty batch has no statistics to learn from.
        return x, mean, variance
    count = prod(x.shape[axis] for axis in axes)
    for kept, own, unbiasing in zip(running, (mean, variance), (1, count / max(count - 1, 1)), strict=True):
        if uses_own and kept is not None:
            latest = emit("detach", (own if len(own) == 1 else p.mean(own, 0)).reshape(-1), alpha=1)
            updated = p.add(as_type(kept, x.dtype) * (1 - momentum), latest, momentum * unbiasing)
            kept[...] = as_type(updated, kept.dtype)
    weight, bias = (None if each is None else _by_channel(x, each) for each in (weight, bias))
    return _normalized(x, mean, variance, epsilon, weight, bias), mean, variance


def group_norm(x: View, groups: int, weight: View | None, bias: View | None, epsilon: float) -> View:
    grouped = as_type(x, wide_type(x.dtype)).reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    mean, variance = emit_all("moments", grouped, axis=tuple(range(2, grouped.ndim)))
    y = _normalized(grouped, mean, variance, epsilon).reshape(x.shape)
    y = y if weight is None else y * _by_channel(y, weight)
    return y if bias is None else y + _by_channel(y, bias)


def row_norm(op: str, x: View, axes: int, epsilon: float, *vectors: View | None) -> View:
    """`layer_norm` or `rms_norm` over that many last axes. `vectors` are the weight, and any bias."""
    size = prod(x.shape[x.ndim - axes :])
    dtype = x.dtype if all(each is None or each.dtype == x.dtype for each in vectors) else wide_type(x.dtype)
    operands = [
        full(x.program, (size,), dtype, neutral) if each is None else as_type(each, dtype).reshape(size)
        for each, neutral in zip(vectors, (1, 0), strict=False)
    ]
    rows = as_type(x, dtype).reshape(*x.shape[: x.ndim - axes], size)
    return emit(op, rows, *operands, epsilon=epsilon).reshape(x.shape)
