import json
import os

import pytest
import torch

from benchmarks import contest
from benchmarks.gpu import card
from tests.support import gpu


def _record(**facts):
    """`make gpu-check` reads these, even if the process never ends."""
    if path := os.environ.get("PYKERNELS_GATE_RESULTS"):
        with open(path, "a") as file:
            print(json.dumps(facts), file=file)


@pytest.fixture
def gate(benchmark, report, request):
    """Fails if a result is wrong or, on a real card, if the ratios' geometric mean is under the target."""
    gpu.require()
    gpu.context().wish_for("", True)  # The targets are for the Hopper kernels, where the card has them.
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    name = request.node.name.removeprefix("test_")

    def measure(cases, with_host, limit):
        for case in cases:
            outcome = card.compete(case, with_host)
            if not card.IS_REHEARSAL:
                share = outcome.work / outcome.seconds[contest.OURS] / limit
                _record(
                    gate=name, case=case.name, ratio=outcome.ratio, of_limit=share, seconds=outcome.seconds
                )
            yield outcome

    def hold(cases, *, limit, target=None, with_host=False, tf32=False):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        rate = card.limit(limit, tf32)
        outcomes = benchmark.pedantic(lambda: list(measure(cases, with_host, rate)), rounds=1)
        assert outcomes
        if card.IS_REHEARSAL:
            return
        report.extend(contest.table(name, outcomes, rate))
        mean = contest.geometric_mean(outcome.ratio for outcome in outcomes)
        _record(gate=name, mean=mean, target=target)
        assert target is None or mean >= target, "under its target"

    return hold
