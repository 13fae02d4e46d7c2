import os
import subprocess
import sys

import torch

from examples import data_parallel
from tests.support.networks import step

STEPS = 10
WORKER = f"""
import sys, torch
from examples.data_parallel import batches, model_and_optimizer, train
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{{folder}}/meeting", rank=rank, world_size=2)
model, optimizer = model_and_optimizer()
train(model, optimizer, batches({STEPS}, rank, 2), "cpu")
torch.save(model.state_dict(), f"{{folder}}/{{rank}}.pt")
torch.distributed.destroy_process_group()
"""


def test_two_processes_train_as_one_does_on_the_whole_batch(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, rank, tmp_path], env=environment) for rank in "01"
    ]
    try:
        model, optimizer = data_parallel.model_and_optimizer()
        for batch in data_parallel.batches(STEPS):
            step(model, optimizer, batch)
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, model.state_dict(), rtol=0, atol=1e-5)
