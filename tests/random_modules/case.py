"""A random module as lines of Python, and what eager PyTorch makes of it."""

import linecache
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from textwrap import indent

import torch

INFERENCE, TRAINING = "inference", "training"
RUNS = 2  # The second shows what the first left in the state.
_SOURCE = """\
from tests.random_modules.prelude import *


class Random(nn.Module):
    def __init__(self, has_loss):
        super().__init__()
        self.has_loss = has_loss
{setup}

    def forward({arguments}):
{body}
        if self.has_loss:
            return loss({terms}), {results}
        return {results}


def inputs(run):
    return {{
{inputs}
    }}


def inference():
    return Random(has_loss=False).train({modes[0]}), None


def training():
    module = Random(has_loss=True).train({modes[1]})
    return module, torch.optim.{optimizer}
"""


def names_in(*lines):
    return set(re.findall(r"\bself\.\w+|\b[vx]\d+\b", " ".join(lines)))


@dataclass(frozen=True)
class Case:
    setup: tuple  # The lines of __init__.
    inputs: tuple  # Pairs of a name and an expression.
    body: tuple  # The statements of forward.
    results: tuple
    terms: tuple  # Of the loss.
    modes: tuple  # Whether the module is in train mode, for inference and for training.
    optimizer: str

    @cached_property
    def source(self):
        return _SOURCE.format(
            setup=indent("\n".join(self.setup), " " * 8),
            arguments=", ".join(["self", *dict(self.inputs)]),
            body=indent("\n".join(self.body), " " * 8),
            terms=", ".join(self.terms),
            results=", ".join(self.results) + "," * (len(self.results) == 1),
            inputs="\n".join(f'        "{name}": {text},' for name, text in self.inputs),
            modes=self.modes,
            optimizer=self.optimizer,
        )

    @cached_property
    def _names(self):
        names, file = {"__name__": "random_module"}, "random_module.py"
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(keepends=True), file)
        exec(compile(self.source, file, "exec"), names)
        return names

    def make(self, task):
        """A new module, and its optimizer or None."""
        return self._names[task]()

    def inputs_of(self, run):
        return self._names["inputs"](run)

    def without_unused(self):
        used = names_in(*self.body, *self.results, *self.terms)
        used |= names_in(*(line for line in self.setup if re.match(r"self\.\w+", line)[0] in used))
        return replace(
            self,
            setup=tuple(line for line in self.setup if names_in(line) <= used),
            inputs=tuple(pair for pair in self.inputs if pair[0] in used),
        )


def state_of(module, optimizer):
    state = {name: each.detach().clone() for name, each in module.state_dict().items()}
    for name, parameter in module.named_parameters() if optimizer else ():
        known = optimizer.state.get(parameter, {})
        state |= {f"{name}:{key}": each.clone() for key, each in known.items() if each is not None}
    return state


def run_eagerly(case, task, watcher=None):
    """For each run: its results, the state after it and its inputs after it, by their names."""
    (module, optimizer), runs = case.make(task), []
    for run in range(RUNS):
        inputs = case.inputs_of(run)
        with watcher or nullcontext():
            results = module(*(each.detach() for each in inputs.values()))
        found = {f"result {at}": each.detach().clone() for at, each in enumerate(results)}
        if optimizer:
            with watcher or nullcontext():
                optimizer.zero_grad()
                results[0].backward()
                optimizer.step()
        runs.append(found | state_of(module, optimizer) | {f"input {n}": x for n, x in inputs.items()})
        if any(each.requires_grad for each in module.buffers()):
            raise RuntimeError("a buffer would carry one step's graph into the next")
        if optimizer and not all(torch.isfinite(each).all() for each in module.parameters()):
            break
    return runs
