"""Two processes over gloo, against one that has all of each batch."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional

import scheduler
from scheduler.frontends.tracing import tracer
from tests.emulator import counters
from tests.support import backends
from tests.support.networks import Function
from tests.support.train_steps import EagerStep, place_for

data_parallel = pytest.importorskip("examples.data_parallel")  # It needs scikit-learn.

CASES = {"plain": {}, "accumulating": {"accumulate": 2, "max_grad_norm": 0.5}}
CASES |= {"on the emulator": CASES["accumulating"]} if counters.is_emulated() else {}
STEPS = 4


def model_and_optimizer(seed):
    """Each process uses its own head, so each lacks a gradient that the other has."""
    torch.manual_seed(seed)
    heads = nn.ModuleList(nn.Linear(8, 5) for _ in range(3))

    def loss(m, *shares):
        return sum(functional.cross_entropy(m.heads[n](m.trunk(x).tanh()), y) for n, x, y in shares) / len(
            shares
        )

    model = Function(loss, trunk=nn.Linear(6, 8), heads=heads).double()
    return model, torch.optim.AdamW(model.parameters(), 0.05)


def share(rank, number):
    torch.manual_seed(10 * number + rank)
    return rank, torch.randn(3 + rank, 6).double(), torch.randint(5, (3 + rank,))


def work(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    tracer._MOST_UNUSED = 0  # As the fixture plain_traces does.
    results, group = {}, distributed.group.WORLD
    for name, options in CASES.items():
        model, optimizer = model_and_optimizer(rank)  # The step must give both the first one's weights.
        with pytest.MonkeyPatch.context() as patch:
            place_for(backends.Gpu if name == "on the emulator" else backends.Cpu, patch)
            step = scheduler.TrainStep(model, optimizer, process_group=group, **options)
        for number in range(STEPS):
            step(share(rank, number))
        results[name] = model.state_dict(), optimizer.state_dict()["state"]
    model, optimizer = data_parallel.model_and_optimizer()
    data_parallel.train(model, optimizer, data_parallel.batches(STEPS, rank, 2), "cpu")
    results["example"] = model.state_dict()
    torch.manual_seed(0)
    model = Function(lambda m, x: functional.dropout(m.layer(x)).sum(), layer=nn.Linear(1, 64))
    step = scheduler.TrainStep(model, torch.optim.SGD(model.parameters()), process_group=group)
    torch.save(results | {"dropped": step(torch.ones(1, 1))}, f"{folder}/{rank}")
    distributed.destroy_process_group()


def test_two_processes_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    workers = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [each.wait(300) for each in workers] == [0, 0]
    finally:
        for each in workers:
            each.kill()
    results = [torch.load(tmp_path / str(rank)) for rank in range(2)]
    for name, options in CASES.items():
        model, optimizer = model_and_optimizer(0)
        step = EagerStep(model, optimizer, **options)
        for number in range(STEPS):
            step(share(0, number), share(1, number))
        expected = model.state_dict(), optimizer.state_dict()["state"]
        torch.testing.assert_close(results[0][name], expected, rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(results[1][name], results[0][name], rtol=0, atol=0)
    assert results[0]["dropped"] != results[1]["dropped"]
    model, optimizer = data_parallel.model_and_optimizer()
    for batch in data_parallel.batches(STEPS):
        EagerStep(model, optimizer)(**batch)
    torch.testing.assert_close([each["example"] for each in results], [model.state_dict()] * 2)


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
