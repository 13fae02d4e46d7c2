import json
import os

import pytest
import torch

from benchmarks import contest
from benchmarks.gpu import card
from pykernels import _hopper, _native
from tests.support import gpu


def _record(**facts):
    """`make gpu-check` reads these, even if the process never ends."""
    if path := os.environ.get("PYKERNELS_GATE_RESULTS"):
        with open(path, "a") as file:
            print(json.dumps(facts), file=file)


@pytest.fixture(scope="session")
def machine():
    gpu.require()
    hopper = "on" if gpu.architecture() == 90 and _hopper.are_trusted(0) else "off"
    peers = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    cupy, _ = card.cupy_modules()
    _record(machine=f"{_native.cards()[0][0]}, Hopper kernels {hopper}; {peers}, CuPy {cupy.__version__}")


@pytest.fixture
def hold(benchmark, report, machine):
    """Fails if a result is wrong or, on a real card, if the ratios' geometric mean is under the floor."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True

    def measure(gate, cases, with_host, limit):
        for case in cases:
            outcome = card.compete(case, with_host)
            share = outcome.rate / limit
            _record(
                gate=gate.title, case=case.name, ratio=outcome.ratio, of_limit=share, seconds=outcome.seconds
            )
            yield outcome

    def check(gate, cases, *, limit, with_host=False, tf32=False):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        rate = card.limit(limit, tf32)
        outcomes = benchmark.pedantic(lambda: list(measure(gate, cases, with_host, rate)), rounds=1)
        table = contest.table(gate.title, outcomes, rate)
        mean = contest.geometric_mean(outcome.ratio for outcome in outcomes)
        _record(gate=gate.title, mean=mean, target=gate.target, floor=gate.floor, limit=rate)
        if not card.IS_REHEARSAL:
            report.extend(table)
            assert mean >= (gate.floor or gate.target or 0)

    yield check
    gpu.context().prefer_kernel("")
