"""Short forms for tests of small hand-written programs."""

import numpy as np

import scheduler
from tests.support.interpreter import Interpreter


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def program_with(donate=(), **inputs):
    """A program, and a view for each of the arrays that it will be given."""
    p = scheduler.Program()
    return p, *(p.input(name, a.shape, a.dtype, donate=name in donate) for name, a in inputs.items())


def checked_plan(p, inputs, **options):
    """Compiles `p`, and checks two runs against the NumPy references."""
    plan, reference = scheduler.compile(p, **options), Interpreter(p)
    for _ in range(2):
        given = {name: array.copy() for name, array in inputs.items()}
        actual = scheduler.run(plan, given) | dict(plan.state)
        expected = reference.run(inputs) | reference.named("state")
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, rtol=1e-10, atol=1e-10, err_msg=name)
        for name, array in inputs.items():
            assert plan._executor.inputs[name].donated or np.array_equal(given[name], array, equal_nan=True)
    return plan


def ops(plan):
    return [command.op for command in plan.commands]


def temporaries(plan):
    return sum(buffer.role == "temporary" for buffer in plan.buffers)


def large_constants(*plans):
    """The bytes that they hold together, for running and for saving."""
    held = {id(each): each.nbytes for plan in plans for each in plan._executor.kept._held}
    buffers = (b for plan in plans for listing in plan._compiled[::2] for b in listing.buffers())
    return sum(held.values()) + sum(b.nbytes for b in buffers if b.initial is not None and b.nbytes >= 4096)
