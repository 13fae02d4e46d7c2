"""Our back end of `torch.compile` against the default one, against eager PyTorch, and against `from_torch`.

Small runs compare with eager PyTorch, since the default back end takes most of a minute for any model.
"""

import time

import pytest
import torch

from benchmarks.contest import Case, ratios_of
from benchmarks.cpu import compile_cases as cases
from benchmarks.cpu.compile_cases import DEFAULT, EAGER, OURS
from benchmarks.cpu.gates import Bar, Gate

INFERENCE = Gate("compiled inference against the default back end", Bar(1.1, 1.1))
FROZEN = Gate("frozen inference against a from_torch plan", Bar(0.952, 0.952))
TRAINING = Gate("a compiled DistilBERT step against the default back end", Bar(1.1, 1.1))
FIRST_CALL = Gate("the first call against the default back end's", Bar(2.0, 2.0))
NEW_SHAPE = Gate("half a second against a new shape of MiniLM", Bar(1.0, 1.0))
MEMORY = Gate("eager's memory against a compiled step's", Bar(1.0, 1.0))
SIZES = [("ResNet-50", 1, 0), ("ResNet-50", 8, 0), ("MiniLM", 1, 32), ("MiniLM", 8, 128)]
STEP = 8, 128
STEP_ROUNDS = 4


@pytest.fixture(autouse=True)
def _new_graphs():
    torch.compiler.reset()


def inference_cases(peer, small):
    for name, batch, length in [("ResNet-50", 2, 0)] if small else SIZES:
        torch.compiler.reset()  # Or a second size would get a graph for any size.
        model, inputs = cases.inference(name, batch, length, small)
        plan, planned = cases.planned(model, inputs)
        other = cases.inferring(model, inputs, EAGER if small else DEFAULT) if peer == DEFAULT else planned
        work = sum(command.row.cost(command) for command in plan.commands)
        title = f"{name}, {batch}{f'x{length}' if length else ''}"
        yield Case(title, cases.inferring(model, inputs, OURS), {peer: other}, work)


@pytest.mark.parametrize(
    ("gate", "peer"), [(INFERENCE, DEFAULT), (FROZEN, "from_torch")], ids=["default", "plan"]
)
def test_inference(gate, peer, hold, measure, small):
    if small and peer == DEFAULT:
        pytest.skip("one is enough to check the script")
    hold(gate, lambda: ratios_of(measure(gate.title, inference_cases(peer, small), "fma")))


def test_a_step(hold, measure, small):
    """The two drop other values, so their losses are only near."""
    size = (2, 6) if small else STEP
    ours, peer = (cases.training(each, *size, small) for each in (OURS, EAGER if small else DEFAULT))
    work = 6 * 67e6 * size[0] * size[1]
    case = Case(
        f"DistilBERT, {size[0]}x{size[1]}", ours, {DEFAULT: peer}, work, tolerance=0.5 if small else 0.05
    )
    hold(TRAINING, lambda: ratios_of(measure(TRAINING.title, [case], "fma", STEP_ROUNDS)))


def test_the_first_call(hold, report, small):
    def find():
        found = {}
        for name, *size in [] if small else [SIZES[0], SIZES[3], ("DistilBERT", *STEP)]:
            ours, theirs = (cases.in_a_new_process(each, name, *size)["seconds"] for each in (OURS, DEFAULT))
            report.append(
                f"{name}: the first call takes {ours:.1f} s, and the default back end's {theirs:.1f} s"
            )
            found[name] = theirs / ours
        return found

    assert not small or cases.first_calls(EAGER, "MiniLM", 2, 6, small)["seconds"] > 0
    hold(FIRST_CALL, find)


def test_a_new_shape(hold, report, small):
    """Dynamo itself traces again for the second shape, and then for no other."""

    def find():
        model, inputs = cases.inference("MiniLM", 8, 128, small)
        call, found = cases.inferring(model, inputs, EAGER if small else OURS), {}
        for number, (batch, length) in enumerate([(2, 16), (3, 20), (4, 24), (2, 50), (5, 31), (8, 128)]):
            given = {name: each[:batch, :length].contiguous() for name, each in inputs.items()}
            start = time.perf_counter()
            call(given)
            if number > 1 and not small:
                found[f"{batch}x{length}"] = 0.5 / (time.perf_counter() - start)
        report.extend(
            f"MiniLM at {name}: the first call takes {0.5 / each:.2f} s" for name, each in found.items()
        )
        return found

    hold(NEW_SHAPE, find)


def test_memory(hold, report, small):
    def find():
        found = {}
        for size in [] if small else [STEP, (2, 64)]:
            ours, eager = (
                cases.in_a_new_process(each, "DistilBERT", *size)["bytes"] for each in (OURS, EAGER)
            )
            report.append(f"DistilBERT at {size}: {ours / 2**20:.0f} MiB, and eager {eager / 2**20:.0f} MiB")
            found[str(size)] = eager / ours
        return found

    hold(MEMORY, find)
