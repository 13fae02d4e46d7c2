"""Trains one model on several processes, each with its own part of every batch.

    torchrun --nproc-per-node 2 examples/data_parallel.py

It uses NCCL where there are GPUs, and otherwise gloo.
"""

import os
from collections.abc import Iterable, Iterator

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

import scheduler

BATCH = 64  # Over all processes.
Batch = dict[str, torch.Tensor]


class Classifier(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 10)
        )

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(images), labels)


def batches(count: int, rank: int = 0, processes: int = 1) -> Iterator[Batch]:
    """Every process draws the same rows, and takes its own share of them."""
    digits, generator = load_digits(), torch.Generator().manual_seed(0)
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    for _ in range(count):
        rows = torch.randint(len(labels), (processes, BATCH // processes), generator=generator)[rank]
        yield {"images": images[rows], "labels": labels[rows]}


def model_and_optimizer() -> tuple[Classifier, torch.optim.Optimizer]:
    torch.manual_seed(0)  # So that every process starts from the same weights.
    model = Classifier()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, own: Iterable[Batch], device: str) -> float:
    """Returns this process's last loss, and leaves the trained weights in the model."""
    step = scheduler.TrainStep(model.to(device), optimizer, process_group=distributed.group.WORLD)
    losses = [step(**{name: tensor.to(device) for name, tensor in batch.items()}) for batch in own]
    return float(losses[-1])


def main() -> None:
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    rank, processes = distributed.get_rank(), distributed.get_world_size()
    loss = train(*model_and_optimizer(), batches(300, rank, processes), device)
    print(f"process {rank} of {processes}: the last loss is {loss:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
