"""The resident memory of whole processes that import, compile, load and run, as a user's would.

    python -m benchmarks.cpu.copies "two plans" /tmp/folder

Each piece of work gives bytes by name. None calls the collector or trims the heap before it measures.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import scheduler
from benchmarks.cpu import resident
from tests.support.stock_models import STOCK


def _model(name, small):
    return STOCK[name].build() if small else STOCK[name].pretrained()


def _bytes_of(model):
    return sum(each.nbytes for each in model.parameters())


def _start(name):
    """What the process takes once PyTorch's tracer, the model's code and the code generator are loaded."""
    ids = torch.ones(1, 4, dtype=torch.int64)
    p = scheduler.from_torch(STOCK[name].build(), kwargs={"input_ids": ids, "attention_mask": ids})
    x = p.input("x", 2**20, "float32")
    p.output("staged", p.tanh(x * x + x))
    scheduler.compile(p)
    return resident.now()


def step(keeps, small, folder):
    """Two AdamW steps of GPT-2. `keeps` says whether the module and the program stay."""
    start, model = 0 if small else _start("GPT-2"), _model("GPT-2", small).train(not small)
    ids, weights = torch.randint(3, model.config.vocab_size, (2, 6 if small else 256)), _bytes_of(model)
    inputs = {"input_ids": ids, "labels": ids}
    p = scheduler.from_torch(model, kwargs=inputs, optimizer=torch.optim.AdamW(model.parameters(), 1e-5))
    plan = scheduler.compile(p)
    if not keeps:
        del model, p
    first, second = (float(scheduler.run(plan, inputs)["output"]) for _ in range(2))
    assert second < first
    return {"start": start, "peak": resident.peak(), "weights": weights, "plans": plan.memory.total}


def eager_step(small, folder):
    model = _model("GPT-2", small).train()
    ids = torch.randint(3, model.config.vocab_size, (2, 6 if small else 256))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
    return {"peak": resident.peak()}


def two_plans(small, folder):
    """MiniLM for two shapes. It saves the first plan, and its results, for `loaded_plan`."""
    start, model = 0 if small else _start("MiniLM"), _model("MiniLM", small).bert
    shapes, weights, plans = [(1, 4), (2, 6)] if small else [(1, 32), (8, 128)], _bytes_of(model), []
    batches = [{"input_ids": torch.randint(3, model.config.vocab_size, shape)} for shape in shapes]
    with torch.no_grad():
        expected = model(**batches[0]).last_hidden_state.numpy()
    for batch in batches:
        p = scheduler.from_torch(model, kwargs=batch, outputs=["last_hidden_state"])
        plans.append(scheduler.compile(p, share_state=plans[0] if plans else None))
    del model, p
    found = [scheduler.run(plan, batch) for plan, batch in zip(plans, batches, strict=True)]
    np.testing.assert_allclose(found[0]["last_hidden_state"], expected, atol=1e-3)
    running = sum(each.nbytes for plan in plans for each in plan.buffers if each.role == "output")
    running += sum(plan.memory.arena for plan in plans)
    figures = {"start": start, "end": resident.now(), "peak": resident.peak()}
    most_added = resident.watch()
    plans[0].save(folder / "plan")
    figures["saving"] = most_added()
    np.savez(folder / "case.npz", ids=batches[0]["input_ids"], expected=expected)
    return figures | {"weights": weights, "plans": weights + running}


def loaded_plan(small, folder):
    case, start = np.load(folder / "case.npz"), resident.now()
    plan = scheduler.load(folder / "plan")
    found = scheduler.run(plan, {"input_ids": case["ids"]})["last_hidden_state"]
    np.testing.assert_allclose(found, case["expected"], atol=1e-3)
    return {"start": start, "peak": resident.peak(), "plans": plan.memory.total}


WORK = {
    "step, dropped": partial(step, False),
    "step, kept": partial(step, True),
    "eager step": eager_step,
    "two plans": two_plans,
    "loaded plan": loaded_plan,
}

if __name__ == "__main__":
    print(json.dumps(WORK[sys.argv[1]](False, Path(sys.argv[2]))))
