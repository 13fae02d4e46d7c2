"""Runs samples through `from_torch`, and compares their results and gradients with eager PyTorch's."""

import copy
import itertools
import re
import traceback
import warnings
from typing import NamedTuple

import torch
from torch import nn

import scheduler
from tests.opinfo.samples import samples_of

AGREES, SHAPE_ONLY, REFUSED, WRONG, CRASHED = "agrees", "shape only", "refused", "wrong", "crashed"
_TOLERANCES = {torch.float64: 1e-7, torch.complex128: 1e-7, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_TOLERANCE = 1e-4
_BATCH = 16  # Samples in one module, which saves most of the cost of tracing.


class Verdict(NamedTuple):
    kind: str
    number: int
    detail: str = ""


class Case(NamedTuple):
    sample: nn.Module
    results: list
    seeds: list  # What each result is weighted by in the loss, or None.
    gradients: dict  # By the parameter's name. It is empty if nothing is trained.


def check(entry, suite, most):
    """A verdict for each sample that eager PyTorch can run, and that gives a tensor."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for sample in samples_of(entry, suite, most) if (case := _eager(sample))]
        return [each for at in range(0, len(cases), _BATCH) for each in _judge(cases[at : at + _BATCH])]


def _eager(sample, dtype=None, seeds=None):
    inputs = [each.to(dtype) if dtype and each.is_floating_point() else each for each in sample.inputs()]
    try:
        results = sample(*inputs)
    except Exception:
        return None
    seeds, gradients = seeds or [_seed(each) for each in results], {}
    try:
        if any(each.requires_grad and each.is_complex() for each in results):
            raise RuntimeError("programs have no complex gradients")
        parameters = dict(sample.named_parameters())
        weighted = [each for each, seed in zip(results, seeds, strict=True) if seed is not None]
        found = torch.autograd.grad(
            _loss(weighted, _joined(seeds)), [*parameters.values()], allow_unused=True
        )
        gradients = dict(zip(parameters, found, strict=True))
    except (RuntimeError, TypeError, ValueError):
        seeds = [None] * len(results)
    return Case(sample, [each.detach() for each in results], seeds, gradients) if results else None


def _seed(result):
    if not result.is_floating_point() or result.layout != torch.strided:
        return None
    return torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)


def _loss(results, seeds):
    """One product, since each call costs time to trace."""
    return torch.cat([each.flatten() for each in results]).double() @ seeds


def _joined(seeds):
    return torch.cat([torch.ones(0).double(), *(each.flatten() for each in seeds if each is not None)])


class _Together(nn.Module):
    """Gives the loss, if there is one, and then every result."""

    def __init__(self, cases):
        super().__init__()
        self.cases = nn.ModuleList(case.sample for case in cases)
        self.has_seeds = [each is not None for case in cases for each in case.seeds]

    def forward(self, seeds, *inputs):
        given = iter(inputs)
        results = [y for sample in self.cases for y in sample(*itertools.islice(given, len(sample.places)))]
        weighted = list(itertools.compress(results, self.has_seeds))
        return _loss(weighted, seeds) if weighted else None, results


def _judge(cases):
    """A refusal names its layers, and so its samples. After any other failure, each is tried alone."""
    module, trained = (
        _Together(cases),
        [each for case in cases if case.gradients for each in case.sample.parameters()],
    )
    inputs = {"seeds": _joined(each for case in cases for each in case.seeds)}
    inputs |= {f"x{at}": x for at, x in enumerate(each for case in cases for each in case.sample.inputs())}
    # After one step, the momentum is the gradient.
    optimizer = torch.optim.SGD(trained, lr=0, momentum=0.5) if trained else None
    program = None
    try:
        program = scheduler.from_torch(module, inputs, optimizer=optimizer)
        plan = scheduler.compile(program)
        results = iter([*scheduler.run(plan, inputs).values()][bool(trained) :])
    except Exception as error:
        is_refusal = program is None and isinstance(error, ValueError) and str(error).startswith("from_torch")
        named = {int(at) for at in re.findall(r"cases\.(\d+)", str(error))} if is_refusal else set()
        if len(cases) > 1 and not named:
            return [each for case in cases for each in _judge([case])]
        rest = [case for at, case in enumerate(cases) if named and at not in named]
        failed = [case for at, case in enumerate(cases) if not named or at in named]
        kind, detail = (REFUSED, str(error)) if is_refusal else (CRASHED, traceback.format_exc(-3))
        return [Verdict(kind, case.sample.number, detail) for case in failed] + (_judge(rest) if rest else [])
    verdicts, is_random = [], "random_key" in plan.state
    for at, case in enumerate(cases):
        states = {name: plan.state.get(f"cases.{at}.{name}:momentum_buffer") for name in case.gradients}
        found = [*itertools.islice(results, len(case.results)), *states.values()]
        verdicts.append(
            _verdict(case, [each if each is None else _as_tensor(each) for each in found], is_random)
        )
    return verdicts


def _as_tensor(array):
    if str(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16)
    return torch.as_tensor(array)


def _verdict(case, found, is_random):
    sample, number = case.sample, case.sample.number
    labels = [
        *(f"result {at}" for at in range(len(case.results))),
        *(f"gradient {n}" for n in case.gradients),
    ]
    # Values can be compared only if PyTorch's own do not depend on its generator, or on old memory.
    has_values = "empty" not in sample.entry.name and not (is_random and _draws(sample))
    for at, (label, ours, theirs) in enumerate(
        zip(labels, found, [*case.results, *case.gradients.values()], strict=True)
    ):
        forms = [None if each is None else (tuple(each.shape), each.dtype) for each in (ours, theirs)]
        if forms[0] != forms[1]:
            return Verdict(WRONG, number, f"{label} is {forms[0]}, not {forms[1]}: {sample.summary}")
        if ours is None or not has_values:
            continue
        is_close = _close(ours, theirs, at >= len(case.results))
        if not is_close.all() and (exact := _in_float64(case)):  # PyTorch's may be the less accurate.
            is_close |= _close(ours, [*exact.results, *exact.gradients.values()][at].to(ours.dtype), False)
        if not is_close.all():
            shown = (each[~is_close][:4].tolist() for each in (ours, theirs))
            where = (~is_close).nonzero()[:4].tolist()
            return Verdict(
                WRONG, number, "{} has {}, not {}, at {}: {}".format(label, *shown, where, sample.summary)
            )
    return Verdict(AGREES if has_values else SHAPE_ONLY, number)


def _draws(sample):
    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        has_drawn = False

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            before, result = torch.get_rng_state(), function(*arguments, **keywords or {})
            self.has_drawn |= not torch.equal(before, torch.get_rng_state())
            return result

    with Watcher() as watcher:
        sample(*sample.inputs())
    return watcher.has_drawn


def _in_float64(case):
    wide = copy.copy(case.sample)
    wide._modules = {"trained": copy.deepcopy(case.sample.trained).double()}
    exact = _eager(wide, torch.float64, case.seeds)
    return exact if exact and len(exact.gradients) == len(case.gradients) else None


def _close(ours, theirs, is_gradient):
    """Where PyTorch's gradient is not finite there is none, and anything will do."""
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return ours == theirs
    tolerance = _TOLERANCES.get(theirs.dtype, _TOLERANCE)
    ours, theirs = (
        each.to(torch.complex128 if each.is_complex() else torch.float64) for each in (ours, theirs)
    )
    typical = theirs.abs().nan_to_num(0, 0).median().clamp(1, 100).item() if theirs.numel() else 1
    if is_gradient and tolerance > _TOLERANCE and theirs.numel():  # In 16 bits, large terms cancel roughly.
        typical = max(typical, theirs.abs().nan_to_num(0, 0).max().item() / 4)
    is_close = torch.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True)
    return is_close | (~theirs.isfinite() & is_gradient)
