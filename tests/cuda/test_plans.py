"""What only a plan on a GPU has: graphs, late errors, loops that end unseen, and device memory."""

import numpy as np
import pytest

import pykernels as pk
import scheduler
from tests.support import gpu
from tests.support.plans import normal, program_with

pytestmark = pytest.mark.gpu
X, LABELS = normal(32, 20).astype(np.float32), np.arange(32) % 4


def perceptron():
    p, x, labels = program_with(x=X, labels=LABELS)
    w = [
        p.state(f"w{i}", normal(*shape).astype(np.float32) / 4)
        for i, shape in enumerate([(20, 48), (48,), (48, 48), (48, 4)])
    ]
    hidden = p.matmul(p.matmul(x, w[0], bias=w[1], activation="relu"), w[2], activation="relu")
    loss = p.cross_entropy(hidden @ w[3], labels)
    for weight, gradient in zip(w, p.gradients(loss, w), strict=True):
        p.add(weight, gradient, alpha=-0.3, out=weight)
    p.output("loss", loss)
    return p


def on_gpu(**arrays):
    return {name: pk.to_device(array) for name, array in arrays.items()}


def test_a_perceptron_trains_as_it_does_on_the_cpu():
    plans = [
        scheduler.compile(perceptron(), "cpu"),
        *(scheduler.compile(perceptron(), "cuda", disable=off) for off in ((), "graph")),
    ]
    batches = [{"x": X, "labels": LABELS}] + [on_gpu(x=X, labels=LABELS)] * 2
    losses = [
        [scheduler.run(plan, batch)["loss"] for _ in range(60)]
        for plan, batch in zip(plans, batches, strict=True)
    ]
    on_cpu, with_graphs, on_stream = (list(map(float, each)) for each in losses)
    assert on_cpu[-1] < on_cpu[0] / 10
    assert with_graphs == on_stream
    np.testing.assert_allclose(with_graphs, on_cpu, rtol=1e-4)
    for name, weights in plans[0].state.items():
        np.testing.assert_allclose(plans[1].state[name].numpy(), weights, atol=1e-4)


@gpu.needs_emulator
def test_a_steady_run_allocates_nothing_and_launches_graphs():
    inputs, outputs = on_gpu(x=X, labels=LABELS), on_gpu(loss=np.float32(0))
    calls = {}
    for off in ((), "graph"):
        with gpu.counting() as read:
            plan = scheduler.compile(perceptron(), "cuda", disable=off)
            assert read().calls["cuMemAllocFromPoolAsync"] == 3  # The arena, the state and the halt flag.
        for _ in range(3):
            with gpu.counting() as read:
                scheduler.run(plan, inputs, outputs=outputs)
                calls[off] = read().calls
        assert [name for name in calls[off] if "Alloc" in name or "Create" in name] == []
    assert calls["graph"]["cuGraphLaunch"] == 0 < calls[()]["cuGraphLaunch"]
    assert calls[()]["cuLaunchKernel"] + calls[()]["cuGraphLaunch"] < calls["graph"]["cuLaunchKernel"]


def test_a_graph_never_keeps_a_callers_array():
    plan, reference = scheduler.compile(perceptron(), "cuda"), scheduler.compile(perceptron())
    results = [scheduler.run(plan, on_gpu(x=X * step, labels=LABELS))["loss"] for step in range(5)]
    expected = [scheduler.run(reference, {"x": X * step, "labels": LABELS})["loss"] for step in range(5)]
    np.testing.assert_allclose(list(map(float, results)), expected, rtol=1e-4)


@pytest.mark.parametrize("found_by", ["run", "synchronize"])
def test_a_bad_label_stops_the_update_and_is_reported_once(found_by):
    plan, good = scheduler.compile(perceptron(), "cuda"), on_gpu(x=X, labels=LABELS)
    for _ in range(3):
        scheduler.run(plan, good)
    before = {name: array.numpy() for name, array in plan.state.items()}
    scheduler.run(plan, on_gpu(x=X, labels=np.where(np.arange(32) == 7, 2**40, LABELS)))
    with pytest.raises(
        ValueError, match=rf"cross_entropy at test_plans\.py:\d+: label {2**40} at position 7"
    ):
        scheduler.run(plan, good) if found_by == "run" else plan.synchronize()
    for name, array in before.items():
        np.testing.assert_array_equal(plan.state[name].numpy(), array)
    scheduler.run(plan, good), scheduler.run(plan, good), plan.synchronize()
    assert (plan.state["w0"].numpy() != before["w0"]).any()


def test_nested_loops_end_as_on_the_cpu_long_before_their_limit():
    p = scheduler.Program()
    outer, inner, steps = (
        p.state("outer", np.array(1.0)),
        p.buffer((), "float64"),
        p.state("steps", np.array(0)),
    )
    with p.loop(10**12) as first:
        inner[...] = 1
        with p.loop(10**12) as second:
            inner *= 0.9
            steps += 1
            second.until(inner, below=0.01)
        outer *= 0.5
        first.until(outer, below=0.01)
    p.output("rounds", first.count)
    plan = scheduler.compile(p, "cuda")
    assert (int(scheduler.run(plan)["rounds"]), int(plan.state["steps"])) == (7, 7 * 44)
    assert (int(scheduler.run(plan)["rounds"]), int(plan.state["steps"])) == (1, 8 * 44)


@gpu.needs_emulator
@pytest.mark.parametrize(("inner_rounds", "most_launches"), [(1, 32 * 6), (600, 2 * 100), (10**12, 2 * 100)])
def test_little_is_launched_after_an_exit(inner_rounds, most_launches):
    p = scheduler.Program()
    x = p.state("x", np.array(1.0))
    with p.loop(10**12) as outer:
        outer.exit_if(x > 0)
        with p.loop(inner_rounds):
            x += 1
    plan = scheduler.compile(p, "cuda", disable="graph")
    with gpu.counting() as read:
        scheduler.run(plan), plan.synchronize()
        assert read().calls["cuLaunchKernel"] <= most_launches + 2
    assert float(plan.state["x"]) == 1


def test_state_is_live_on_the_device_whatever_its_strides():
    p, x = program_with(x=normal(1, 8, 4, 4))
    w = p.state("w", normal(8, 8, 3, 3))
    p.output("y", p.conv2d(x, w))
    plan, new = scheduler.compile(p, "cuda"), normal(8, 8, 3, 3, seed=1)
    live = plan.state["w"]
    assert (plan.device, live.device, live.strides[1]) == ("cuda:0", "cuda:0", 8)
    for value, expected in (
        (new, new),
        (pk.to_device(-new), -new),
        (3, 0 * new + 3),
        (pk.to_device(np.array(2.0)), 0 * new + 2),
    ):
        plan.state["w"] = value
        np.testing.assert_array_equal(live.numpy(), expected)
    del plan
    assert (live.numpy() == 2).all()


def test_overlapping_device_arrays_act_as_separate_ones():
    square = normal(4, 4)
    p, a, b = program_with(["a"], a=square, b=square)
    s = p.state("s", square)
    s += 1
    p.output("first", p.tanh(a, out=a) @ b)
    p.output("second", b.T + b)
    plan = scheduler.compile(p, "cuda")
    shared = pk.to_device(square)
    for inputs, outputs in (
        ({"a": pk.to_device(square), "b": plan.state["s"]}, {}),
        ({"a": shared, "b": shared}, {"first": shared}),
    ):
        results = scheduler.run(plan, inputs, outputs=outputs)
        np.testing.assert_allclose(results["first"].numpy(), np.tanh(square) @ square, atol=1e-12)
        np.testing.assert_allclose(results["second"].numpy(), square.T + square)
    for outputs in ({"first": shared, "second": shared}, {"first": plan.state["s"]}):
        with pytest.raises(ValueError, match="both are written"):
            scheduler.run(plan, on_gpu(a=square, b=square), outputs=outputs)


def test_devices_are_never_mixed_silently():
    on_cpu = scheduler.compile(perceptron())
    with pytest.raises(TypeError, match="the input 'x' is on a GPU"):
        scheduler.run(on_cpu, on_gpu(x=X, labels=LABELS))
    with pytest.raises(TypeError, match="device is 'cuda:0', but share_state is on 'cpu'"):
        scheduler.compile(perceptron(), "cuda", share_state=on_cpu)
    for matrix_device, x in (("cpu", pk.to_device(np.ones(2))), ("cuda", np.ones(2))):
        with pytest.raises(TypeError, match=r"A is on .* but x is on"):
            pk.SparseMatrix(np.eye(2), device=matrix_device) @ x


def test_a_plan_that_does_not_fit_is_a_memory_error():
    p = scheduler.Program()
    p.output("y", p.copy(p.fill(p.buffer((2**20, 2**20), "float32"), 1)[0, :4]))
    with pytest.raises(MemoryError, match=f"{2**42} bytes on cuda:0"):
        scheduler.compile(p, "cuda", disable="simplify")
    assert pk.to_device(np.ones(2)).numpy().tolist() == [1, 1]
