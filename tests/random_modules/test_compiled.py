"""The same random modules through `torch.compile`, which is slow, so most need PYKERNELS_TEST_SCALE."""

import pytest

from scheduler.planner import cutting
from tests.random_modules.case import INFERENCE, TRAINING
from tests.random_modules.checking import check_compiled
from tests.random_modules.generating import generate
from tests.support.arrays import SCALE


@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_compiled_modules_do_what_eager_pytorch_does(seed, monkeypatch):
    monkeypatch.setattr(cutting, "LEAST_PIECE_BYTES", 64)
    for task in (INFERENCE, TRAINING):
        verdict = check_compiled(generate(seed), task, freeze=seed % 2 == 1)
        assert not verdict.is_failure, verdict
