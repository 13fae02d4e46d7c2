import numpy as np
import pytest

import scheduler
from scheduler.ir.regions import covers, moved, overlaps, steps_between
from tests.support.arrays import generators, pick


def random_step(rng, shape):
    """A function that works on views and on NumPy arrays."""
    kind = rng.integers(3)
    if kind == 0:
        axes = rng.permutation(len(shape))
        return lambda a: a.transpose(*axes) if len(axes) else a.T
    if kind == 1:
        size = int(np.prod(shape))
        first = pick(rng, *(d for d in range(1, size + 1) if size % d == 0)) if size else 0
        wanted = pick(rng, (first, size // max(first, 1)), (size,), (1, first, size // max(first, 1)))
        return lambda a: a.reshape(wanted)

    def item(size):
        end = lambda: pick(rng, None, None, int(rng.integers(-size - 1, size + 2)))  # noqa: E731
        part = slice(end(), end(), pick(rng, None, None, 2, -1, -2))
        return int(rng.integers(-size, size)) if size and rng.random() < 0.2 else part

    key = [item(size) for size in shape[: rng.integers(len(shape) + 1)]]
    key.insert(rng.integers(len(key) + 1), pick(rng, None, slice(None)) if len(key) < len(shape) else None)
    key = (
        key
        if all(not isinstance(k, int) for k in key) or None in key
        else [k for k in key if not isinstance(k, int)]
    )
    return lambda a: a[(*key, ...)]


def random_view(rng, view, numbers):
    for _ in range(rng.integers(4)):
        step = random_step(rng, view.shape)
        view, numbers = step(view), step(numbers)
    return view, numbers


NUMBERS = np.arange(48).reshape(4, 2, 6)


def test_views_read_and_write_the_elements_that_numpy_would():
    for rng in generators(400):
        p = scheduler.Program()
        view, numbers = random_view(rng, p.state("s", NUMBERS), NUMBERS)
        p.output("seen", p.copy(view))
        view[...] = -1
        plan = scheduler.compile(p)
        np.testing.assert_array_equal(scheduler.run(plan)["seen"], numbers, strict=True)
        np.testing.assert_array_equal(plan.state["s"], np.where(np.isin(NUMBERS, numbers), -1, NUMBERS))


def test_relations_between_regions_are_safe_and_exact_where_views_have_strides():
    for rng in generators(2000):
        base = scheduler.Program().state("s", NUMBERS)
        first, in_first = random_view(rng, base, NUMBERS)
        second, in_second = random_view(rng, *pick(rng, (base, NUMBERS), (first, in_first)))
        shared = np.isin(in_second, in_first)
        if first.placement and second.placement:
            assert overlaps(first, second) == shared.any()
        assert overlaps(first, second) or not shared.any()
        assert shared.all() or not covers(first, second)
        if first.size and (steps := steps_between(first, second)) is not None:
            for step in steps:
                in_first = step.of(in_first)
            np.testing.assert_array_equal(in_first, in_second)
            assert moved(second, first, first).shape == second.shape


def test_operators_follow_numpy():
    def compute(a, b, array):
        c = (2 - a) / (b * b + 1) @ (-a.T) + array @ (3 / (1 + a * a)).T
        c -= b[0, :2]
        c *= 0.5
        c /= array[:, :2] + 5
        c[1] += 1
        c[0, 1] = 7
        return c

    a, b, array = np.random.default_rng(0).random((3, 2, 3))
    p = scheduler.Program()
    p.output("c", compute(p.constant(a), p.constant(b), array))
    np.testing.assert_allclose(scheduler.run(scheduler.compile(p))["c"], compute(a, b, array))


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda v: v[2], IndexError, "index 2 is outside axis 0"),
        (lambda v: v[0, 0, 0], IndexError, "more axes"),
        (lambda v: v[[0, 0.5]], TypeError, "must be integers"),
        (lambda v: v[True], TypeError, "integers, slices"),
        (lambda v: v[::0], ValueError, "step"),
        (lambda v: v.reshape(4, -1), ValueError, "6 elements"),
        (lambda v: v.reshape(-1, -1, 6), ValueError, "6 elements"),
        (lambda v: v.transpose(0, 0), ValueError, "different axes"),
        (lambda v: v.transpose(0), ValueError, "every axis"),
        (bool, TypeError, "until its plan runs"),
        (np.asarray, TypeError, "until its plan runs"),
    ],
)
def test_bad_uses_are_named(use, error, message):
    with pytest.raises(error, match=message):
        use(scheduler.Program().input("x", (2, 3), "float32"))


def test_numpy_ufuncs_add_commands():
    p, values = scheduler.Program(), np.arange(1, 5, dtype=np.float32).reshape(2, 2)
    x, out = p.constant(values), p.buffer((2, 2), "float32")
    assert np.exp(x, out=out) is out
    cases = [np.sqrt, np.log, np.tanh, lambda a: values @ a, lambda a: values - a, lambda a: values / (a + 1)]
    cases += [lambda a: np.float64(2) * a, lambda a: np.int64(3) - a, lambda a: np.multiply(a, 0.5)]
    for number, case in enumerate(cases):
        p.output(str(number), case(x))
    p.output("exp", out)
    results = scheduler.run(scheduler.compile(p, disable="simplify")).values()
    for found, case in zip(results, [*cases, np.exp], strict=True):
        np.testing.assert_allclose(found, case(values).astype(np.float32), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (np.spacing, "np.spacing cannot take a view"),
        (np.divide.reduce, "np.divide.reduce cannot take a view"),
        (lambda x: np.exp(x, where=True), "np.exp of a view does not take where="),
        (lambda x: np.exp(x, out=np.ones(3)), "out is a ndarray, but must be a view"),
        (lambda x: np.ones(3).__iadd__(x), "out is a ndarray, but must be a view"),
    ],
)
def test_what_numpy_cannot_do_to_a_view(call, message):
    with pytest.raises(TypeError, match=message):
        call(scheduler.Program().input("x", 3, "float64"))
