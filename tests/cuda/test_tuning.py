import re

import numpy as np
import pytest

import pykernels as pk
import scheduler
from pykernels import _native
from scheduler.planner import tuning
from tests.support import gpu
from tests.support.catalogue import values
from tests.support.plans import program_with

pytestmark = pytest.mark.gpu
A, B = np.array([[1.0, 2], [3, 4]]), np.array([[5.0, 6], [7, 8]])


def trials(plan):
    return [record for record in plan._compiled.listing.records if record.pass_name == "tune"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_quickest_is_chosen_named_and_right(dtype):
    x = values((2, 64, 8, 8), dtype) / 8
    p, image = program_with(x=x)
    w = p.state("w", values((64, 64, 3, 3), dtype) / 8)
    y = p.conv2d(p.conv2d(p.relu(image), w, padding=1, name="first"), w, padding=1, name="second")
    p.output("y", p.tanh(y))
    plan = scheduler.compile(p, "cuda", tune=True)

    timed = {record.change.split(" by ")[1].rsplit(" in ", 1)[0]: record for record in trials(plan)}
    seconds = {kernel: float(record.change.split()[-2]) for kernel, record in timed.items()}
    (chosen,) = (
        kernel for kernel, record in timed.items() if record.refusal is None
    )  # The two are one problem.
    assert seconds[chosen] == min(seconds.values())
    assert any(kernel.startswith("cudnn") for kernel in timed)
    assert any(kernel.startswith("hopper") for kernel in timed) == (dtype == "float16" and gpu.has_hopper())
    assert len(re.findall(f"{re.escape(chosen)}; (first|second)", plan.explain())) == 2
    expected = scheduler.run(scheduler.compile(p), {"x": x})["y"]
    np.testing.assert_allclose(
        scheduler.run(plan, {"x": x})["y"], expected, atol=2e-2 if dtype == "float16" else 1e-4
    )


def test_trials_never_touch_state():
    p = scheduler.Program()
    c = p.state("c", np.ones((2, 2)))
    p.matmul(A, B, out=c, beta=2)
    p.matmul(c, c, out=c, beta=1)
    first = scheduler.compile(p, "cuda")
    tuned = scheduler.compile(p, "cuda", tune=True, share_state=first)
    assert trials(tuned)
    assert (first.state["c"].numpy() == 1).all()
    scheduler.run(tuned)
    once = np.array([[21, 24], [45, 52]])
    np.testing.assert_array_equal(first.state["c"].numpy(), once @ once + once)


def test_a_named_engine_is_kept():
    p, x = program_with(x=values((1, 8, 4, 4), "float32"))
    for engine in ("native", "cudnn"):
        p.output(engine, p.conv2d(x, x, engine=engine, name=engine))
    plan = scheduler.compile(p, "cuda", tune=True)
    assert [record for record in trials(plan) if "cudnn" in record.change] == []
    assert re.search(r"cudnn algorithm[^;]*; cudnn;", plan.explain())


def test_data_that_overflows_leaves_the_untuned_choice():
    p, a = program_with(a=values((32, 32), "float16"))
    p.output("y", p.matmul(a, a, alpha=1e30))
    plan = scheduler.compile(p, "cuda", tune=True)
    assert [record.refusal for record in trials(plan)] == ["the trial data overflowed"]
    assert (scheduler.run(plan, {"a": pk.to_device(np.zeros((32, 32), np.float16))})["y"].numpy() == 0).all()


def test_long_float16_sums_are_tuned():
    p, x = program_with(x=np.zeros((2, 40000), np.float16))
    p.output("y", x @ x.T)
    assert None in [record.refusal for record in trials(scheduler.compile(p, "cuda", tune=True))]


def test_sums_too_long_to_be_exact_get_sparser_data(monkeypatch):
    monkeypatch.setattr(tuning, "_LARGEST_EXACT_SUM", 1000)
    uploads, upload = [], tuning.upload
    monkeypatch.setattr(tuning, "upload", lambda to, data, on: (uploads.append(data), upload(to, data, on)))
    p, x = program_with(x=np.zeros((2, 1500), np.float32))
    p.output("y", x @ x.T)
    assert None in [record.refusal for record in trials(scheduler.compile(p, "cuda", tune=True))]
    last = [data for data in uploads if data.size == x.size][-1]
    assert 0 < np.square(2 * last[:1500] / last.max()).sum() < 1000


@gpu.needs_emulator
def test_candidates_take_turns_and_are_timed_in_graphs(monkeypatch):
    monkeypatch.setattr(tuning, "_ROUND_SECONDS", 1e9)
    monkeypatch.setattr(tuning, "_MOST_REPEATS", 2)
    timed, time_launch = [], _native.time_launch

    def spy(context, launch, operands, repeats):
        with gpu.counting() as read:
            seconds = time_launch(context, launch, operands, repeats)
            calls = read().calls
        if repeats > 1:
            timed.append(launch.kernel)
            assert (calls["cuGraphLaunch"] > 0 == calls["cuLaunchKernel"]) == ("cudnn" not in launch.kernel)
        return seconds

    monkeypatch.setattr(_native, "time_launch", spy)
    p, x = program_with(x=values((16, 16, 1, 1), "float32"))
    p.output("y", p.conv2d(x, x))
    p.output("same", p.matmul(A, B, out=p.state("c", A), alpha=0, beta=1))  # Its graph is empty.
    scheduler.compile(p, "cuda", tune=True)
    timed = [kernel for kernel in timed if kernel != "nothing"]
    assert len(set(timed)) > 2
    assert timed == list(dict.fromkeys(timed)) * 3
