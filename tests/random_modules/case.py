"""A random module as lines of Python, and what eager PyTorch makes of it."""

import linecache
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from textwrap import indent

INFERENCE, TRAINING = "inference", "training"
RUNS = 2  # The second shows what the first left in the state.
NO_GRAD = "with torch.no_grad():\n    "  # What such a statement starts with. Neighbours share a block.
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
        body = (
            "    " + line.removeprefix(NO_GRAD)
            if line.startswith(NO_GRAD) and last.startswith(NO_GRAD)
            else line
            for last, line in pairwise(("", *self.body))
        )
        return _SOURCE.format(
            setup=indent("\n".join(self.setup), " " * 8),
            arguments=", ".join(["self", *dict(self.inputs)]),
            body=indent("\n".join(body), " " * 8),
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


def _trained(module, optimizer):
    """The parameters and the optimizer's state, which are all that an update writes."""
    found = dict(module.named_parameters()) if optimizer else {}
    for name, parameter in [*found.items()]:
        known = optimizer.state.get(parameter, {})
        found |= {f"{name}:{key}": each for key, each in known.items() if each is not None}
    return found


def record(results, module, optimizer, inputs):
    """All that a run has given or may have changed, by name."""
    found = {f"result {at}": each for at, each in enumerate(results)}
    found |= module.state_dict() | _trained(module, optimizer) | {f"input {n}": x for n, x in inputs.items()}
    return {name: each.detach().clone() for name, each in found.items()}


def run_eagerly(case, task, watcher=None, ours=()):
    """Yields a record of each run. A second step starts from the weights of our first, if that is given, so
    that the rounding of one step is not taken for a fault in the next."""
    module, optimizer = case.make(task)
    for run in range(RUNS):
        inputs = case.inputs_of(run)
        with watcher or nullcontext():
            results = module(*(each.detach() for each in inputs.values()))
            given = [each.detach().clone() for each in results]
            if optimizer:
                optimizer.zero_grad()
                results[0].backward()
                optimizer.step()
        if optimizer and all(each.grad is None for each in module.parameters()):
            raise RuntimeError("nothing is trained")
        if any(each.grad_fn for each in module.state_dict(keep_vars=True).values()):
            raise RuntimeError("state would carry one step's graph into the next")
        yield record(given, module, optimizer, inputs)
        for name, each in _trained(module, optimizer).items() if ours else ():
            each.detach().copy_(ours[run][name])
