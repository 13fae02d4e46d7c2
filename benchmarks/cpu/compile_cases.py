"""Pretrained models under `torch.compile`. Run as a module, it measures one contender in a new process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from importlib import import_module

import torch

import pykernels as pk
import scheduler
from benchmarks.cpu import resident
from tests.support.stock_models import STOCK, without_dropout

OURS, DEFAULT, EAGER = "pykernels", "inductor", "eager"
THREADS = 2


def inference(name, batch, length, small):
    """The model and its inputs. Images lie channels-last, which is the default back end's best."""
    model = STOCK[name].inferring(STOCK[name].build() if small else STOCK[name].pretrained())
    torch.manual_seed(0)
    inputs = STOCK[name].inputs(model.config, batch, length)
    if "pixel_values" in inputs:
        inputs["pixel_values"] = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
    return model, inputs


def compiled(model, backend, freeze=False):
    if backend == EAGER:
        return model
    options = {"strict": True, "freeze": freeze} if backend == OURS else {}
    return torch.compile(model, backend=backend, options=options)


def inferring(model, inputs, backend):
    """A call that gives the first result. The default back end's freezing is on only while it compiles."""
    fast = compiled(model, backend, freeze=True)
    settings = [import_module("torch._inductor.config").patch(freezing=True)] if backend == DEFAULT else []

    def call(given=inputs):
        with torch.no_grad(), settings.pop() if settings else nullcontext():
            return fast(**given)[0]

    return call


def planned(model, inputs):
    plan = scheduler.compile(scheduler.from_torch(model, kwargs=inputs))
    given = {name: each.numpy() for name, each in inputs.items()}
    return plan, lambda: scheduler.run(plan, given)["output"]


def training(backend, batch, length, small, has_dropout=True):
    """A call that takes one AdamW step of DistilBERT on masked words, and gives the loss."""
    stock = STOCK["DistilBERT"]
    model = (stock.build() if small else stock.pretrained()).train()
    fast = compiled(model if has_dropout else without_dropout(model), backend)
    torch.manual_seed(0)
    inputs = stock.labelled(model.config, stock.inputs(model.config, batch, length))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        (loss := fast(**inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def first_calls(backend, name, batch, length, small=False):
    """The seconds of the first call, and the most resident bytes from loading to the end of the third."""
    peak = resident.watch()
    if name == "DistilBERT":
        call = training(backend, batch, length, small)
    else:
        call = inferring(*inference(name, batch, length, small), backend)
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    call(), call()
    return {"seconds": seconds, "bytes": peak()}


def in_a_new_process(*arguments):
    """`first_calls`, with every cache of compiled code empty."""
    with tempfile.TemporaryDirectory() as folder:
        cold = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        command = [sys.executable, "-m", __name__, json.dumps(arguments)]
        done = subprocess.run(command, env=os.environ | cold, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    pk.set_num_threads(THREADS)
    torch.set_num_threads(THREADS)
    print(json.dumps(first_calls(*json.loads(sys.argv[1]))))
