"""A recurrent cell run along a sequence, unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

from scheduler.ir import View


def recurrent_layer(
    cell: Callable[..., Any], x: View, states: Sequence[View], weights: Sequence[Sequence[Any]]
) -> tuple[View, list[View]]:
    """`x` is (steps, batch, features), and each state is (directions, batch, size). Gives every `h`, with the
    directions side by side, and the last states.

    For each direction, `weights` has w_ih, w_hh, b_ih and b_hh, and may then have a projection of `h`.
    """
    p, (steps, batch, _), size = x.program, x.shape, states[0].shape[2]
    y = p.buffer((steps, batch, len(weights), size), x.dtype)
    last = [p.buffer(each.shape, each.dtype) for each in states]
    for direction, (w_ih, w_hh, b_ih, b_hh, *projection) in enumerate(weights):
        terms, state = p.matmul(x, w_ih.T, bias=b_ih), [each[direction] for each in states]
        for step in range(steps)[:: -1 if direction else 1]:
            found = cell(terms[step], *state, None, w_hh, None, b_hh)
            h, *rest = found if isinstance(found, tuple) else [found]
            state = [h @ projection[0].T if projection else h, *rest]
            y[step, :, direction] = state[0]
        for whole, part in zip(last, state, strict=True):
            whole[direction] = part
    return y.reshape(steps, batch, len(weights) * size), last
