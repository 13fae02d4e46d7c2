"""One contender's fine-tuning, in a process of its own, whose figures it prints as JSON.

python -m benchmarks.cpu.fine_tuning GPT-2 pykernels 4 512 512 --budget 2200MiB
"""

import argparse
import json
import time

import torch

from benchmarks.cpu import resident
from tests.support.stock_models import STOCK

CONTENDERS = ("pykernels", "eager", "checkpoints")
THREADS = 2


def stock_model(name, small):
    torch.manual_seed(0)
    return (STOCK[name].build() if small else STOCK[name].pretrained()).train()


def batch_for(name, model, size, length):
    """With padding, which is one token so that every contender does the same work."""
    inputs = STOCK[name].inputs(model.config, size, length)
    if "attention_mask" in inputs:
        inputs["attention_mask"].fill_(1)[0, -1] = 0
    return STOCK[name].labelled(model.config, inputs)


def step_for(contender, model, **options):
    """PyTorch is at its best: its optimizer is fused, and it keeps no cache of keys and values."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if contender == "pykernels":
        import scheduler

        return scheduler.TrainStep(model, optimizer, **options)
    model.config.use_cache = False
    if contender == "checkpoints":
        model.gradient_checkpointing_enable()

    def step(**inputs):
        (loss := model(**inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=STOCK)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("size", type=int)
    parser.add_argument("lengths", type=int, nargs="+", help="one for each step")
    parser.add_argument("--budget")
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()

    torch.set_num_threads(THREADS)
    model = stock_model(given.model, given.small)
    sum(each.sum() for each in model.state_dict().values())  # A mapped file is not resident until it is read.
    figures = {"loaded": resident.now(), "steps": []}
    step = step_for(given.contender, model, memory_budget=given.budget)
    for length in given.lengths:
        batch, start = batch_for(given.model, model, given.size, length), time.perf_counter()
        loss = step(**batch).item()
        figures["steps"].append(
            {"loss": loss, "seconds": time.perf_counter() - start, "peak": resident.peak()}
        )
        if given.contender == "pykernels":
            figures["steps"][-1] |= {"arena": step.plan.memory.arena, "planned": step.plan.memory.total}
    figures["moments"] = 2 * sum(each.nbytes for each in model.parameters())
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
