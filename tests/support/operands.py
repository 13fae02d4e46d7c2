"""Runs one op on operands that lie in random ways, and checks that it writes nothing but its results."""

import numpy as np

import scheduler
from scheduler.ir import OPS, Call
from tests.support.arrays import pick


class Layout:
    """A view of a larger array, with its axes in any order, and perhaps reversed, spaced or shifted."""

    def __init__(self, rng, shape):
        is_plain = rng.random() < 0.5
        self.order = range(len(shape)) if is_plain else rng.permutation(len(shape))
        ways = [(1, 0) if is_plain else pick(rng, (1, 0), (1, 0), (1, 1), (-1, 0), (2, 0)) for _ in shape]
        self.stored = [
            shape[axis] * abs(step) + shift for axis, (step, shift) in zip(self.order, ways, strict=True)
        ]
        self.key = (*(slice(shift or None, None, step) for step, shift in ways), ...)

    def of(self, whole):
        return whole[self.key].transpose(tuple(map(int, np.argsort(self.order))))


def run_op(backend, rng, op, arrays, in_place=None, **attributes):
    """Its results. The first overwrites the input that `in_place` numbers."""
    p, placed = scheduler.Program(), []

    def place(array):
        layout = Layout(rng, array.shape)
        whole = np.full(layout.stored, 77).astype(array.dtype)
        layout.of(whole)[...] = array
        placed.append((layout, whole))
        return layout.of(p.state(str(len(placed) - 1), whole))

    inputs = tuple(map(place, arrays))
    found = OPS[op].result(Call(op, inputs, attributes, None))
    results, outs, numbers = found if isinstance(found, list) else [found], [], []
    for shape, dtype in results:
        is_input = in_place is not None and not outs
        numbers.append(in_place if is_input else len(placed))
        outs.append(inputs[in_place] if is_input else place(np.full(shape, 55).astype(dtype)))
    p._editor.emit_all(op, inputs, outs, **attributes)
    plan = backend.compile(p, optimize=False, disable="layout")
    scheduler.run(plan)
    for number, (layout, whole) in enumerate(placed):
        after = np.asarray(plan.state[str(number)])
        if number in numbers:
            layout.of(whole)[...] = layout.of(after)
        assert after.tobytes() == whole.tobytes()
    return [np.array(placed[number][0].of(placed[number][1])) for number in numbers]
