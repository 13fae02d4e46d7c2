"""Imported ResNets in float32, with plain SGD on both sides."""

import copy
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import scheduler
from benchmarks.contest import Case, ratios_of
from benchmarks.cpu import models, runtimes
from benchmarks.cpu.gates import Bar, Gate
from tests.support import networks

ROUNDS = 5
NAMES = ("ResNet-50", "ResNet-18")
# Our options, whether PyTorch has a checkpoint on every block, and the gate.
STEPS = {
    "plain": ({}, False, Gate("ResNet step", Bar(1.1, 1.1))),
    "fast": ({"fast_math": True}, False, Gate("ResNet step with fast_math", Bar(1.5, 1.5))),
    "budget": ({"memory_budget": "400MiB"}, True, Gate("step in 400 MiB", Bar(1.1, 1.1))),
    "tight": ({"memory_budget": "290MiB"}, True, Gate("step in 290 MiB", Bar(1.1, 1.1))),
    "narrow": (
        {"memory_budget": "450MiB", "saved_dtype": "bfloat16"},
        False,
        Gate("step in 450 MiB, saving bfloat16", Bar(1.0, 1.0)),
    ),
}
INFERENCE = {
    False: Gate("ResNet inference", Bar(1.0, 0.97)),
    True: Gate("ResNet inference with fast_math", Bar(1.3, 1.1)),
}
ADDTO = Gate("addto against leaving it out", Bar(1.0), Bar(0.97))
MOST_SECONDS_TO_COMPILE, MOST_SECONDS_WITH_BUDGET, MOST_GROWTH = 10, 15, 1.1


def operations(program):
    return sum(
        command.row.cost(command) for command in program._editor.commands if command.row.epilogue.bias_at
    )


def state_of(model):
    """The weights, and the statistics of batch norm."""
    statistics = [buffer.flatten() for buffer in model.buffers() if buffer.is_floating_point()]
    return [parameters_to_vector(model.parameters()).detach().double(), torch.cat(statistics).double()]


def test_it_gives_pytorchs_results(report, small, machine_limits):
    """Training amplifies rounding, so float32 is judged by PyTorch's own distance from float64."""
    net, batches = models.network("ResNet-50", small).eval(), [models.images(8, small) for _ in range(5)]
    x = {"x": batches[0]["x"]}
    with torch.no_grad():
        error = np.abs(models.runner(scheduler.from_torch(net, x), x)() - net(x["x"]).numpy()).max()
    assert error < 1e-4

    def trained(dtype, is_ours):
        model = networks.classifier(copy.deepcopy(net)).train().to(dtype)
        given = [inputs | {"x": inputs["x"].to(dtype)} for inputs in batches]
        if is_ours:
            plan = scheduler.compile(scheduler.from_torch(model, given[0], optimizer=models.sgd(model)))
            losses = [scheduler.run(plan, inputs)["output"].item() for inputs in given]
            scheduler.to_torch(plan, model)
        else:
            losses = [networks.step(model, models.sgd(model), inputs) for inputs in given]
        return [torch.tensor(losses, dtype=torch.float64), *state_of(model)]

    exact = trained(torch.float64, False)
    double, ours, theirs = (
        [
            float((found - wanted).norm() / wanted.norm())
            for found, wanted in zip(trained(*way), exact, strict=True)
        ]
        for way in ((torch.float64, True), (torch.float32, True), (torch.float32, False))
    )
    assert max(double) < 1e-9
    assert all(own < 3 * other + 1e-6 for own, other in zip(ours, theirs, strict=True))
    if not small:
        report.append(
            f"ResNet-50's logits differ by {error:.1e} at most. After five steps, from PyTorch in float64:"
        )
        for name, errors in (("ours in float64", double), ("ours", ours), ("PyTorch", theirs)):
            report.append("  {}: losses {:.1e}, weights {:.1e}, statistics {:.1e}".format(name, *errors))


@pytest.mark.parametrize("way", STEPS)
def test_training(way, hold, measure, report, small):
    options, has_checkpoints, gate = STEPS[way]
    if small and way == "fast":
        pytest.skip("the plain step checks the same script")
    peer = "PyTorch, checkpoints" if has_checkpoints else "PyTorch"

    def cases():
        for name in NAMES[: 1 if options or small else 2]:
            net, inputs, start = models.network(name, small), models.images(8, small), time.perf_counter()
            program = models.training_program(net, inputs)
            ours = models.runner(program, inputs, **options)
            if not small:
                report.append(
                    f"{name}, {way}: import and compile take {(taken := time.perf_counter() - start):.1f} s"
                )
                assert taken < (
                    MOST_SECONDS_WITH_BUDGET if "memory_budget" in options else MOST_SECONDS_TO_COMPILE
                )
            yield Case(
                name, ours, {peer: models.pytorch_step(net, inputs, has_checkpoints)}, operations(program)
            )

    hold(
        gate,
        lambda: ratios_of(measure(gate.title, list(cases()), "fma", ROUNDS)),
        is_charted=way in ("plain", "fast"),
    )


def test_addto(hold, measure, report, small):
    inputs = models.images(8, small)
    program = models.training_program(models.network("ResNet-50", small), inputs)
    ours, without = (models.runner(program, inputs, disable=disable) for disable in ((), "addto"))
    case = Case("ResNet-50", ours, {"without addto": without}, operations(program))
    hold(ADDTO, lambda: ratios_of(measure(ADDTO.title, [case], "fma", 3 * ROUNDS)))


@pytest.fixture(scope="module")
def inference_cases(small):
    """For each network and batch, the program, its inputs and the peers. Exporting for those is slow."""
    assert small or runtimes.has_openvino(), "install the dependency group 'models'"
    found = {}
    for name in NAMES[: 1 if small else 2]:
        for count in (1, 8)[small:]:
            net, x = models.network(name, small).eval(), models.images(count, small)["x"]
            program = scheduler.from_torch(net, {"x": x})
            found[f"{name}, batch {count}"] = program, {"x": x}, models.inference_peers(net, x)
    return found


@pytest.mark.parametrize("fast_math", INFERENCE)
def test_inference(hold, measure, inference_cases, fast_math):
    gate = INFERENCE[fast_math]
    cases = (
        Case(name, models.runner(program, inputs, fast_math=fast_math), peers, operations(program))
        for name, (program, inputs, peers) in inference_cases.items()
    )
    hold(gate, lambda: ratios_of(measure(gate.title, cases, "fma")), is_charted=True)


@pytest.mark.parametrize("way", [way for way in STEPS if way != "fast"])
def test_the_process_grows_by_what_the_plan_says(way, report, small):
    if small and way != "plain":
        pytest.skip("one is enough to check the script")
    options = [STEPS[way][0].get(name, "") for name in ("memory_budget", "saved_dtype")]
    command = [sys.executable, "-m", "benchmarks.cpu.models", *options, "small" if small else "full"]
    growth, total = map(int, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split())
    if not small:
        report.append(
            f"ResNet-50, {way}: {total / 2**20:.0f} MiB planned, {growth / 2**20:.0f} MiB of growth"
        )
    assert growth <= MOST_GROWTH * total or (small and growth > 0)
