"""Generated code must give each element the bits that the interpreter gives it."""

from collections import Counter

import numpy as np
import pytest

import pykernels as pk
import scheduler
from examples.conjugate_gradients import laplacian, solver_program
from pykernels import _native
from pykernels._codegen import jit, map_llvm, map_ptx, tile_ptx
from pykernels._internal import native
from scheduler.ops.staged import loop_nest
from tests.support import backends
from tests.support.arrays import generators, pick, random_values
from tests.support.elementwise import every_elementwise_op

TYPES = ["bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
SPECIAL = [0.0, -0.0, 0.5, -1, 1, 2, -3, 64, 1e-40, 3e7, -1e30, np.inf, -np.inf, np.nan]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr("scheduler.passes.stage._LEAST_WORK", 0)


def staged_commands(plan):
    return [command for command in plan.commands if command.staging]


def assert_same_bits(backend, p, inputs, **options):
    """But for which NaN it is. It gives the staged plan."""
    plans = [backend.compile(p, disable=off, **options) for off in ((), "stage")]
    actual, expected = (scheduler.run(plan, {name: a.copy() for name, a in inputs.items()}) for plan in plans)
    for name, values in expected.items():
        with np.errstate(invalid="ignore"):
            is_nan = values != values
            np.testing.assert_array_equal(actual[name] != actual[name], is_nan, name)
        bits = (each[~is_nan].view(f"u{values.itemsize}") for each in (actual[name], values))
        np.testing.assert_array_equal(*bits, name)
    assert staged_commands(plans[0])
    assert not staged_commands(plans[1])
    return plans[0]


def values_of(rng, count, dtype):
    drawn = rng.standard_normal(count) * 10.0 ** rng.integers(-1, 3, count)
    with np.errstate(all="ignore"):
        mixed = np.where(rng.random(count) < 0.4, rng.choice(SPECIAL, count), drawn)
        return mixed > 0 if dtype == "bool" else mixed.astype(dtype)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_every_opcode(backend, dtype):
    rng = np.random.default_rng(0)
    inputs = {name: values_of(rng, 256 + 1, dtype) for name in "abc"}
    plan = assert_same_bits(backend, every_elementwise_op((256 + 1,), dtype), inputs)
    reached = {step.opcode for command in staged_commands(plan) for step in command.staging.steps}
    possible = {name for name in _native.OPCODES if _native.llvm_of(name, np.dtype(dtype))}
    assert possible - reached <= {"quantize"}  # It gives int8, which is interpreted.


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("source", TYPES)
def test_conversions_and_the_rounding_of_what_is_not_stored(backend, source):
    x, p = values_of(np.random.default_rng(1), 208, source), scheduler.Program()
    view = p.input("x", x.shape, source)
    for target in TYPES:
        converted = p.cast(view, target)
        p.output(target, converted)
        p.output(f"{target} again", p.cast(p.cast(converted, "float32") * 3, "float64"))
    assert_same_bits(backend, p, {"x": x})


def random_view(rng, p, name, shape, dtype, inputs, may_broadcast=True):
    """Any strides, offset and order of axes."""
    shape = [1 if may_broadcast and rng.random() < 0.25 else size for size in shape]
    order = rng.permutation(len(shape)) if rng.random() < 0.2 else np.arange(len(shape))
    cuts = [(pick(rng, 0, 0, 0, 1, 4), pick(rng, 1, 1, 1, 1, 2, -1)) for _ in shape]
    whole = [first + shape[axis] * abs(step) for axis, (first, step) in zip(order, cuts, strict=True)]
    inputs[name] = values_of(rng, int(np.prod(whole)), dtype).reshape(whole)
    base = p.input(name, whole, dtype, donate=not may_broadcast)
    view = base[tuple(slice(first, None) for first, _ in cuts)][tuple(slice(None, None, s) for _, s in cuts)]
    return base, view.transpose(np.argsort(order))


@pytest.mark.usefixtures("any_size")
def test_any_shapes_strides_and_broadcasts(backend, monkeypatch):
    for rng in backend.generators(40):
        monkeypatch.setattr(map_ptx, "_MOST_FOR_32_BITS", pick(rng, 0, 2**30, 2**30))
        for name in ("_LEAST_STREAMED_BYTES", "_LEAST_PREFETCHED_BYTES"):
            monkeypatch.setattr(map_llvm, name, pick(rng, 0, 2**24))
        shape = [*(pick(rng, 1, 2, 3, 5) for _ in range(rng.integers(4))), pick(rng, 1, 3, 8, 16, 37, 40)]
        shape = [2, pick(rng, 2048, 4101)][-len(shape) :] if rng.random() < 0.25 else shape
        p, inputs, dtype = scheduler.Program(), {}, pick(rng, *TYPES[1:])
        (_, a), (_, b) = (random_view(rng, p, name, shape, dtype, inputs) for name in "ab")
        _, mask = random_view(rng, p, "mask", shape, "bool", inputs)
        whole, target = random_view(rng, p, "out", shape, dtype, inputs, may_broadcast=False)
        target += p.where(mask, a * b, a)
        p.output("whole", whole)
        p.output("twice", target + target)
        p.output("larger", np.greater(target, b))
        assert_same_bits(backend, p, inputs)


@pytest.mark.gpu
@pytest.mark.usefixtures("any_size")
def test_chunks_that_cross_rows_and_tiles_that_cross_axes(monkeypatch):
    monkeypatch.setattr(tile_ptx, "_LEAST_ELEMENTS", 0)
    kinds = Counter()
    for rng in generators(40):
        monkeypatch.setattr(map_ptx, "_MOST_FOR_32_BITS", pick(rng, 0, 2**30, 2**30))
        is_turned, dtype, p = rng.random() < 0.5, pick(rng, *TYPES[1:]), scheduler.Program()
        rows, columns = pick(rng, 8, 16, 96), pick(rng, 2, 3, 7, 8, 16, 48)
        if not is_turned:
            rows, columns = pick(rng, 1, 3, 40), pick(rng, 7, 9, 12, 49, 701)
        shape = pick(rng, 1, 3), rows, columns
        shapes = {"x": (shape[0], columns, rows) if is_turned else shape, "mask": shape}
        shapes["factor"] = pick(rng, (rows, 1), (shape[0], 1, 1), (), (columns,) if is_turned else (rows, 1))
        inputs = {
            name: values_of(rng, int(np.prod(own)), "bool" if name == "mask" else dtype).reshape(own)
            for name, own in shapes.items()
        }
        x, mask, factor = (p.input(name, array.shape, array.dtype) for name, array in inputs.items())
        y = p.where(mask, x.transpose(0, 2, 1) if is_turned else x, factor)
        p.output("y", y + factor)
        p.output("larger", np.greater(y, factor))
        for command in staged_commands(assert_same_bits(backends.Gpu(), p, inputs)):
            kernel = tile_ptx.kernel_for(loop_nest(command)[0])
            kinds["tiles" if kernel.lanes > kernel.chunk else "rows" if columns % kernel.chunk else ""] += 1
    assert min(kinds["tiles"], kinds["rows"]) >= 8


def adamw(p, size):
    gradient, rate = p.input("gradient", size, "float32"), p.input("rate", (), "float32")
    weights, mean, square = (p.state(name, np.ones(size, np.float32)) for name in ("w", "m", "v"))
    mean[...] = mean * 0.9 + gradient * 0.1
    square[...] = square * 0.99 + gradient * gradient * 0.01
    weights[...] = weights * (1 - rate * 0.1) - rate * mean / (p.sqrt(square) + 1e-8)


def test_an_update_with_three_results_is_one_pass(device):
    gradient, p = random_values(np.random.default_rng(0), (2**15 + 3,), "float32"), scheduler.Program()
    adamw(p, gradient.size)
    plan = device.compile(p)
    (command,) = (each for each in plan.commands if each.out.size > 1)
    assert sorted(map(str, command.outs)) == ["m", "v", "w"]
    assert plan.memory.arena <= 256
    scheduler.run(plan, {"gradient": gradient, "rate": np.array(0.5, np.float32)})
    mean, square = 0.9 + 0.1 * gradient.astype(float), 0.99 + 0.01 * gradient.astype(float) ** 2
    for name, expected in {"m": mean, "v": square, "w": 0.95 - 0.5 * mean / np.sqrt(square)}.items():
        np.testing.assert_allclose(plan.state[name], expected, atol=1e-6)


def test_a_stencil_of_many_slices_is_one_pass(device):
    rng, p, side = np.random.default_rng(0), scheduler.Program(), 35
    u, weights = rng.standard_normal((side,) * 3), rng.standard_normal((3, 3, 3))

    def smoothed(field):
        cuts = (tuple(slice(at, at + side - 2) for at in index) for index in np.ndindex(3, 3, 3))
        first, *others = (field[cut] * float(weight) for cut, weight in zip(cuts, weights.flat, strict=True))
        return sum(others, first)

    p.output("y", smoothed(p.input("u", u.shape, u.dtype)))
    plan = assert_same_bits(device, p, {"u": u})
    assert (len(plan.commands), plan.memory.arena) == (1, 0)
    assert len(loop_nest(plan.commands[0])[0].pointers()) == 2
    np.testing.assert_allclose(scheduler.run(plan, {"u": u})["y"], smoothed(u), atol=1e-13)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("ending", ["dot", "matmul", "sum", "mean"])
def test_an_update_may_end_in_a_sum(backend, ending, dtype, monkeypatch):
    for rng in backend.generators(3):
        monkeypatch.setattr(map_ptx, "_MOST_FOR_32_BITS", pick(rng, 0, 2**30, 2**30))
        shape = pick(rng, (1,), (13,), (20_001,), (7, 37), (3, 4096))
        x, y, p = *(rng.integers(-3, 4, shape).astype(dtype) for _ in range(2)), scheduler.Program()
        r = p.input("x", shape, dtype) - p.input("y", shape, dtype) * 2
        flat, expected = r.reshape(-1), x.astype(float) - 2 * y.astype(float)
        p.output("r", r)
        p.output("s", getattr(p, ending)(*[r] if ending in ("sum", "mean") else [flat, flat]))
        plan = backend.compile(p)
        assert [command.op for command in plan.commands] == ["staged"]
        results = scheduler.run(plan, {"x": x, "y": y})
        total = getattr(np, ending)(expected) if ending in ("sum", "mean") else np.sum(expected**2)
        np.testing.assert_array_equal(results["r"].astype(float), expected)
        np.testing.assert_allclose(float(results["s"]), float(np.array(total).astype(dtype)), rtol=1e-15)


def test_only_what_does_not_need_a_sum_joins_it(device):
    x, p = np.arange(2.0**15), scheduler.Program()
    y = p.input("x", x.shape, x.dtype) - 1
    total = p.sum(y, keepdims=True)
    results = {"y": y, "twice": y + y, "square": p.dot(y, y), "share": y / total}
    for name, view in results.items():
        p.output(name, view)
    plan, y = device.compile(p, disable="reorder"), x - 1
    assert [len(command.outs) for command in plan.commands] == [3, 1, 1]
    expected = {"y": y, "twice": 2 * y, "square": y @ y, "share": y / y.sum()}
    np.testing.assert_equal(scheduler.run(plan, {"x": x}), expected)


def test_a_sum_may_have_nothing_to_load_or_to_store(device):
    x, p = np.arange(2.0**16).reshape(4, 128, 128), scheduler.Program()
    view, scale = p.input("x", x.shape, x.dtype).transpose(2, 0, 1), p.input("scale", (), x.dtype)
    p.output("count", p.sum(np.ones_like(view)))
    p.output("total", p.sum(scale * view))
    plan = device.compile(p)
    assert [loop_nest(command)[0].shape for command in plan.commands] == [(x.size,)] * 2
    assert scheduler.run(plan, {"x": x, "scale": np.array(2.0)}) == {"count": x.size, "total": 2 * x.sum()}


def test_conjugate_gradients_take_the_residuals_norm_as_they_update_it():
    plan = scheduler.compile(solver_program(pk.SparseMatrix(laplacian(30))))
    passes = [command.op for command in plan.commands if command.scope and command.row.cost(command) > 100]
    assert passes == ["spmv", "staged", "staged"]  # The other dot product is in the epilogue of spmv.


@pytest.mark.usefixtures("any_size")
def test_neighbours_that_read_each_other_at_other_indices_stay_apart(device):
    x, p = np.arange(50.0), scheduler.Program()
    u = p.input("x", 50, "float64", donate=True)
    step = p.exp(u[:-1] * -0.1)
    u[1:] = step + u[1:]  # It overwrites what the first reads for the next element.
    p.output("y", u[:-1] * step)  # It reads what the second writes for the element before.
    plan = assert_same_bits(device, p, {"x": x})
    assert len(plan.commands) == 3


def test_only_work_that_repays_it_is_staged():
    def is_staged(size, rounds):
        p = scheduler.Program()
        x = p.state("x", np.ones(size))
        with p.loop(rounds):
            x[...] = p.tanh(x) * x
        return bool(staged_commands(scheduler.compile(p)))

    assert [is_staged(100, 10), is_staged(100, 1000), is_staged(100_000, 1)] == [False, True, True]


def test_equal_expressions_are_compiled_once_and_hold_no_name(monkeypatch):
    p, sources = scheduler.Program(), []
    for name, size in (('"; ret void', 2**15), ("\nsecret", 2**15), ("%v1", 2**16)):
        x = p.input(name, size, "float32")
        p.output(name, p.mul(p.tanh(x, name=name), x + 0.123, name=name))
    compile_once = map_llvm.MachineCode
    monkeypatch.setattr(
        map_llvm, "MachineCode", lambda *given: sources.append(given[0]) or compile_once(*given)
    )
    plans = [scheduler.compile(p) for _ in range(2)]
    assert (len(staged_commands(plans[1])), len(sources)) == (3, 1)
    if _native.CUDA_VERSION:
        sources += {map_ptx.Kernel(loop_nest(command)[0]).source() for command in plans[0].commands}
        assert len(sources) == 2
    assert not any("secret" in source or "ret void" in source for source in sources)


def test_a_system_that_forbids_generated_code_gets_the_interpreter(device, monkeypatch):
    def refuse(*arguments):
        raise (OSError if device.device == "cpu" else RuntimeError)("no executable memory")

    monkeypatch.setattr(jit, "_llvm", refuse)
    monkeypatch.setattr(
        "scheduler.devices.cpu.why_host_cannot_compile", jit.why_host_cannot_compile.__wrapped__
    )
    monkeypatch.setattr(_native, "prepare_staged_on_device", refuse, raising=False)
    x, p = np.linspace(0, 1, 2**16), scheduler.Program()
    p.output("y", p.exp(p.input("x", x.shape, x.dtype)))
    plan = device.compile(p)
    assert not staged_commands(plan)
    assert "no executable memory" in plan.explain()
    np.testing.assert_allclose(scheduler.run(plan, {"x": x})["y"], np.exp(x), rtol=1e-15)


@pytest.mark.parametrize("extra", [-2, -1, 0, 70])
def test_a_gradient_may_have_more_terms_than_generated_code_takes(device, extra):
    count, values = native.MAX_STAGED_OPERANDS + extra, np.linspace(0, 1, 2**15)
    p = scheduler.Program()
    w, tables = p.input("w", values.shape, values.dtype), p.input("x", (count, *values.shape), values.dtype)
    terms = [p.sum(w * tables[row]) for row in range(count)]
    p.output("dw", *p.gradients(sum(terms[1:], terms[0]), [w]))
    x = np.arange(count)[:, None] * values
    found = scheduler.run(device.compile(p), {"w": values, "x": x})["dw"]
    np.testing.assert_allclose(found, x.sum(0), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_code_uses_the_rows_of_tables_where_they_lie(dtype):
    """The tables are reversed, transposed and indexed by two loops, and one row is read as it is written."""
    given = np.random.default_rng(0).integers(-3, 4, size=(3, 2**13 + 5, 4)).astype(dtype)
    p = scheduler.Program()
    x = p.input("x", given.shape, dtype)
    peaks = p.fill(p.buffer((5, 3, given.shape[1]), dtype), 0)
    with p.loop(3) as outer, p.loop(4) as inner:
        row = np.maximum(x[::-1][outer.index, :, inner.index], peaks[inner.index, outer.index])
        peaks[1:][inner.index, outer.index] = row
    p.output("peaks", peaks[1:])
    plan = scheduler.compile(p)
    expected = np.maximum.accumulate(np.maximum(given[::-1].astype(float), 0), axis=2).transpose(2, 0, 1)
    np.testing.assert_array_equal(scheduler.run(plan, {"x": given})["peaks"].astype(float), expected)
    assert any(each.op == "staged" and each.scope for each in plan.commands)
    assert sum(each.op == "read_round" for each in plan.commands) == 0
