"""Pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from scheduler.frontends.aten.call import Call, rule
from scheduler.frontends.aten.layers import as_images, gradients, per_side
from scheduler.ir import View
from scheduler.ops.composed import pooling


def _max_pool(sides: int, c: Call, x: View, window: Any, stride: Any, *options: Any) -> View:
    given = zip(
        ("window", "stride", "padding", "dilation"), (window, stride or window, *options[:2]), strict=True
    )
    geometry = {name: (int(name != "padding"), *per_side(value, sides))[-2:] for name, value in given}
    return c.emit("max_pool2d", as_images(x, sides), **geometry, ceil_mode=options[2]).reshape(c.shape)


def _max_pool_with_indices(
    sides: int, c: Call, x: View, window: Any, stride: Any, *options: Any
) -> list[View]:
    geometry = (per_side(each, sides) for each in (window, stride or window, *options[:2]))
    return pooling.max_pool_with_indices(x, c.shape[-sides:], *geometry)


def _adaptive_max_pool(sides: int, c: Call, x: View, sizes: Sequence[int]) -> Sequence[View | None]:
    if 1 not in c.used and sides < 3 and (window := pooling.even_window(x, c.shape[-sides:])):
        return _max_pool(sides, c, x, window, window, [0], [1], False), None
    return pooling.adaptive_max_pool_with_indices(x, c.shape[-sides:])


def _average_pool(
    sides: int, c: Call, x: View, window: Any, stride: Any, padding: Any, *options: Any
) -> View:
    geometry: list[Any] = [per_side(each, sides) for each in (window, stride or window, padding)]
    return pooling.average_pool(x, c.shape[-sides:], *geometry, *options[1:])


def _adaptive_average_pool(sides: int, c: Call, x: View, *ignored: object) -> View:
    return pooling.adaptive_average_pool(x, c.shape[-sides:])


def _backward(pool: Any, c: Call, dy: View, x: View, *options: Any) -> View:
    return gradients(pool, c, dy, [x], *options)[0]


for _sides in (2, 3):
    rule(f"max_pool{_sides - 1}d")(partial(_max_pool, _sides - 1))
    rule(f"max_pool{_sides}d_with_indices")(partial(_max_pool_with_indices, _sides))
    for _name, _pool in (("avg_pool", _average_pool), ("_adaptive_avg_pool", _adaptive_average_pool)):
        rule(*{f"{_name}{_sides}d", f"{_name.lstrip('_')}{_sides}d"})(partial(_pool, _sides))
        rule(f"{_name}{_sides}d_backward")(partial(_backward, partial(_pool, _sides)))
for _sides in (1, 2, 3):
    rule(f"adaptive_max_pool{_sides}d")(partial(_adaptive_max_pool, _sides))
