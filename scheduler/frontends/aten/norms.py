"""Batch, instance, group, layer and RMS norm."""

from collections.abc import Sequence
from typing import Any

from pykernels._internal import epsilon_of, wide_type
from scheduler.frontends.aten.call import Call, rule
from scheduler.ir import View
from scheduler.ops.composed.norms import group_norm, norm_with_running_statistics, row_norm


def _batch_norm(x: View, *options: Any) -> tuple[View, View, View]:
    return norm_with_running_statistics(x, (0, *range(2, x.ndim)), *options[:7])


rule("batch_norm")(lambda c, x, *options: _batch_norm(x, *options)[0])
rule("instance_norm")(lambda c, x, *rest: norm_with_running_statistics(x, (*range(2, x.ndim),), *rest[:7])[0])
rule("group_norm")(lambda c, x, *options: group_norm(x, *options[:4]))
rule("layer_norm")(lambda c, x, shape, w, b, epsilon, _: row_norm("layer_norm", x, len(shape), epsilon, w, b))


@rule("native_batch_norm", "_native_batch_norm_legit")
def native_batch_norm(c: Call, x: View, weight: Any, bias: Any, *rest: Any) -> list[View]:
    """One overload has no running statistics. In evaluation, what it saves for the gradient is empty."""
    y, mean, variance = _batch_norm(x, weight, bias, *(None, None, *rest)[-5:])
    saved = (each.reshape(-1)[: len(c.example[1])] for each in (mean, 1 / c.p.sqrt(variance + rest[-1])))
    return [y, *map(c.detached, saved)]


@rule("rms_norm")
def rms_norm(c: Call, x: View, shape: Sequence[int], weight: View | None, epsilon: float | None) -> View:
    epsilon = epsilon_of(wide_type(x.dtype)) if epsilon is None else epsilon
    return row_norm("rms_norm", x, len(shape), epsilon, weight)
