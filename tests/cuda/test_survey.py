import json
import sys

import pytest

pytestmark = pytest.mark.gpu


def test_it_times_several_ways_and_judges_the_first(monkeypatch, capsys):
    from benchmarks.gpu import survey  # It imports PyTorch, and asks the driver what it is.

    monkeypatch.setattr(sys, "argv", ["survey", "matmul bfloat16 256x256x256 NT"])
    survey.main()
    problem, summary = map(json.loads, capsys.readouterr().out.splitlines())
    first, *others = problem["seconds"].values()
    assert summary["worst"] == pytest.approx(min(first, *others) / first)
    assert min(others) > 0
