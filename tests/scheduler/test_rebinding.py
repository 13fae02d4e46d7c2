"""A loop's body runs once in Python, so a variable that it rebinds carries nothing to the next round."""

import re
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import scheduler

CASES = []
shared = clock = None


def warns_of(*names):
    return lambda case: CASES.append(pytest.param(case, set(names), id=case.__name__)) or case


@warns_of("x")
def a_local(p, x, y):
    with p.loop(10):
        x = x * 0.5
        y += x


@warns_of("x", "y")
def a_swap(p, x, y):
    with p.loop(3):
        y[...] = x + 1
        x, y = y, x


@warns_of("x", "y")
def a_swap_alone(p, x, y):
    with p.loop(3):
        x, y = y, x


@warns_of("x", "r", "d", "square")
def conjugate_gradients(p, x, y):
    A, r = p.constant(np.eye(3) + 1), y
    d, square = r, r @ r
    with p.loop(3):
        q = A @ d
        length = square / (d @ q)
        x = x + length * d
        r = r - length * q
        new = r @ r
        d = r + new / square * d
        square = new


@warns_of("momentum")
def a_name_that_was_none(p, x, y):
    momentum = last = None
    with p.loop(3):
        momentum = x * 1 if momentum is None else 0.9 * momentum + x
        last = momentum * 2
        y -= last


@warns_of("x")
def a_moving_window(p, x, y):
    with p.loop(2):
        x[0] = 1
        x = x[1:]


@warns_of("shared", "clock")
def globals_in_a_helper(p, x, y):
    global shared, clock
    shared, clock = x, 0.0
    with p.loop(3):
        advance()


def advance():
    global shared, clock
    shared = shared * 2
    clock += 0.5


@warns_of("x", "t")
def a_closure(p, x, y):
    t = 0

    def step():
        nonlocal x, t
        x, t = x + t, t + 1

    with p.loop(3):
        step()


class Solver:
    t = 0.0

    def __init__(self, u):
        self.u, self.scratch, self.size, self.loss = u, u, 0, 0

    def step(self):
        self.u = self.u * 0.5
        self.tick()

    def tick(self):
        self.t += 0.1

    def in_place(self):
        self.size, self.scratch = len(self.u), self.u * 2
        self.u -= self.scratch / self.size
        self.loss = self.u.sum()

    def build(self, p):
        with p.loop(3):
            self.step()


@warns_of("self.u", "self.t")
def attributes(p, x, y):
    Solver(x).build(p)


@warns_of("self.u", "self.t")
def a_bound_method(p, x, y):
    step = partial(Solver(x).step)
    with p.loop(3):
        step()


@warns_of("fields[1]", "named['u']", "named['t']", "space.times[0]")
def items(p, x, y):
    fields, named, space, k = [x, y], {"u": x, "t": 0, "n": 0}, SimpleNamespace(times=[0.0]), 0
    with p.loop(3):
        fields[1] = fields[1] + fields[0]
        named["u"] = named["u"] * 2
        named["t"] += 1
        named["n"] = 5
        space.times[k] += 0.1


@dataclass(frozen=True, slots=True)
class State:
    u: object
    fixed: object


@warns_of("state.u", "pair[0]")
def containers_that_are_replaced(p, x, y):
    state, pair = State(x, y), (y, x)
    with p.loop(3):
        state = State(state.u + state.fixed, state.fixed)
        pair = (pair[0] * 2, pair[1])


@warns_of("x", "z")
def nested_loops(p, x, y):
    with p.loop(2):
        z = y * 2
        with p.loop(3):
            x, z = x + 1, z * 2


@warns_of("t", "total", "array", "rates")
def numbers(p, x, y):
    t, total, array, rates, scratch = 0.0, 0, np.zeros(3), np.ones(3), np.zeros(3)
    with p.loop(3):
        x += np.sin(t)
        t += 0.1
        total = total + x
        scratch[0] = 1
        array = array + y * rates + scratch
        rates *= 0.5


@contextmanager
def repeated(p):
    with p.loop(3):
        yield


@warns_of("x", "y")
def other_ways_to_enter(p, x, y):
    with repeated(p):
        x = x * 2
    with ExitStack() as stack:
        stack.enter_context(p.loop(2))
        y = y * 2


@warns_of()
def temporaries_and_writes_in_place(p, x, y):
    fields, solver, counted = [x, y], Solver(x), Mock()
    with p.loop(3):
        t = x * 2
        t = t + 1
        x += t
        y = p.add(y, 1, out=y)
        x = x[:]
        fields[1] *= 2
        solver.in_place()
        counted(counted.call_count)


@warns_of()
def names_that_are_reused(p, x, y):
    t, alias, part, n, shape, total = x * 2, x, x[0], 7, (5, 5), 0
    y += t * n + alias + part + total + shape[0]
    for i in range(5):
        y += i
    with p.loop(3):
        t, alias, part, n, shape, total = x * 3, x + 1, x[1] * 2, 2, x.shape, x.sum()
        for i in range(n):
            y += t + alias + part + i + shape[0] + total


@warns_of()
def a_buffer_that_each_round_fills_first(p, x, y):
    t = p.buffer(3, "float64")
    with p.loop(3):
        p.mul(x, 2, out=t)
        t = t + 1
        y += t


@warns_of()
def one_round(p, x, y):
    with p.loop(1):
        x = x * 2


@pytest.mark.parametrize(("case", "names"), CASES)
def test_what_a_body_rebinds_is_named_once(case, names):
    p = scheduler.Program()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        case(p, p.state("x", np.ones(3)), p.state("y", np.ones(3)))
    shown = [name for each in caught for name in re.findall(r"`([^`]*)\[\.\.\.\] =", str(each.message))]
    assert sorted(shown) == sorted(names)
    assert all((each.category, each.filename) == (RuntimeWarning, __file__) for each in caught)


def test_a_script_is_told_the_line_of_its_loop():
    script = "step = p.copy(1.0)\nwith p.loop(10):\n    step = step * 0.5\n"
    with pytest.warns(RuntimeWarning, match=r"rebinds `step`.*`step\[\.\.\.\] =") as caught:
        exec(compile(script, "script.py", "exec"), {"p": scheduler.Program()})
    assert caught[0].filename == "script.py"
    assert caught[0].lineno in (2, 3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_what_the_warning_advises_is_right(device):
    p = scheduler.Program()
    step, total, g = p.copy(1.0), p.copy(0.0), p.state("g", np.array([1.0, 2.0]))
    with p.loop(11):
        step[...] = step * 0.5
        total += step
        t = g[0].copy()
        g[0] = g[1]
        g[1] = t
    p.output("total", total)
    plan = device.compile(p)
    assert np.asarray(scheduler.run(plan)["total"]) == 1 - 0.5**11
    np.testing.assert_array_equal(np.asarray(plan.state["g"]), [2, 1])
