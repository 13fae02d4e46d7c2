"""Compares a module's plans with eager PyTorch, for inference and for training."""

import re
import traceback
import warnings
from contextlib import nullcontext
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import scheduler
from tests.random_modules.case import INFERENCE, RUNS, TRAINING, record, run_eagerly
from tests.random_modules.watching import Rounding

OUTCOMES = AGREES, SET_ASIDE, REFUSED, WRONG, CRASHED = "agrees", "set aside", "refused", "wrong", "crashed"
# Relative to each element itself. Any more must be shown to be rounding, by eager PyTorch.
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_TRIALS, _MARGIN = 24, 4  # Ours may be 4 times as far from PyTorch's as the farthest of 24 noisy runs.
_SMALL = 1e-3  # Rounding that moves a tensor by more than this, of its size or of 1, leaves it unjudged.


class Verdict(NamedTuple):
    task: str
    outcome: str
    reasons: tuple = ()  # Short, for the tally.
    detail: str = ""

    @property
    def is_failure(self):
        return self.outcome in (WRONG, CRASHED)


class _Wrong(Exception):
    """Its arguments are a reason and the detail."""


def check(case, device="cpu"):
    return [check_task(case, task, device) for task in (INFERENCE, TRAINING)]


def check_task(case, task, device="cpu"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        try:
            program = _imported(case, task)
            if isinstance(program, ValueError):
                return Verdict(task, REFUSED, _reasons(str(program)), str(program))
            found = _run(case, task, scheduler.compile(program, device))
            doubts = _compare(case, task, found, any("input" in str(each.message) for each in caught))
        except _Wrong as wrong:
            return Verdict(task, WRONG, wrong.args[:1], wrong.args[1])
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1].name
            return Verdict(task, CRASHED, (f"{type(error).__name__} in {place}",), traceback.format_exc(-4))
    return Verdict(task, SET_ASIDE if doubts else AGREES, tuple(sorted(doubts)))


def check_compiled(case, task, freeze):
    """Through the back end of `torch.compile`. The reasons are its warnings."""
    torch.compiler.reset()
    (module, optimizer), found, conventions = case.make(task), [], set()
    fast = torch.compile(module, backend="pykernels", options={"freeze": freeze})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        for run in range(RUNS):
            inputs = case.inputs_of(run)
            with torch.set_grad_enabled(optimizer is not None):
                try:
                    results = fast(*(each.detach() for each in inputs.values()))
                except torch._dynamo.exc.TorchRuntimeError:
                    return Verdict(task, SET_ASIDE, ("Dynamo cannot trace it, whatever the back end",))
            given = [each.detach().clone() for each in results]
            if optimizer:
                optimizer.zero_grad()
                results[0].backward()
                conventions |= _drop_zero_gradients(case, module)
                optimizer.step()
            found.append(record(given, module, optimizer, inputs))
    try:
        doubts = _compare(case, task, found, False) | conventions
    except _Wrong as wrong:
        return Verdict(task, WRONG, wrong.args[:1], wrong.args[1])
    return Verdict(task, SET_ASIDE if doubts else AGREES, tuple(str(each.message) for each in caught))


def _drop_zero_gradients(case, module):
    """An op whose gradient is always 0 gives zeros even if its result is unused, where eager gives None."""
    zeros = {name: x for name, x in module.named_parameters() if x.grad is not None and not x.grad.any()}
    twin, _ = case.make(TRAINING)
    if zeros:
        twin(*(each.detach() for each in case.inputs_of(0).values()))[0].backward()
    unused = [each for name, each in zeros.items() if twin.get_parameter(name).grad is None]
    for each in unused:
        each.grad = None
    return {"a gradient is zeros and not None, as in PyTorch's own back ends"} if unused else set()


def _reasons(message):
    lines = message.splitlines()
    found = (
        re.sub(r"\S*\d+\b|, in .*| in \S*layer.*| at \S+", "", each).strip(" -")
        for each in lines[1:] or lines
    )
    return tuple(sorted({each[:150] for each in found}))


def _imported(case, task):
    """The program, or our refusal. Either way, the module, optimizer and examples must be as they were."""
    (module, optimizer), inputs = case.make(task), case.inputs_of(0)

    def snapshot():
        tensors = module.state_dict(keep_vars=True) | inputs
        return [len(optimizer.state) if optimizer else 0, *(each.training for each in module.modules())] + [
            (name, id(x), type(x), x.shape, x.stride(), x.requires_grad, x.grad, repr(x.tolist()))
            for name, x in tensors.items()
        ]

    before = snapshot()
    try:
        program = scheduler.from_torch(module, inputs, optimizer=optimizer)
    except ValueError as error:
        if not str(error).startswith("from_torch"):
            raise
        if re.search(r"\bt\d+\b", str(error)):
            raise _Wrong("a refusal names our temporary", str(error)) from error
        program = error
    if changed := [(old, new) for old, new in zip(before, snapshot(), strict=True) if old != new]:
        raise _Wrong("from_torch changed its arguments", "{} became {}".format(*changed[0]))
    return program


def _run(case, task, plan):
    (module, optimizer), runs = case.make(task), []
    for run in range(RUNS):
        inputs = case.inputs_of(run)
        results = [*map(_as_tensor, scheduler.run(plan, inputs).values())]
        scheduler.to_torch(plan, module, optimizer)
        runs.append(record(results, module, optimizer, inputs))
    return runs


def _as_tensor(array):
    if str(array.dtype) == "bfloat16":  # With no input to follow, results are NumPy's.
        return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16)
    return torch.as_tensor(array)


def _distance(a, b):
    """It is 0 between NaNs, and infinite between a NaN and anything else."""
    if not a.is_floating_point():
        return (a != b) * (a.double() - b.double()).abs().clamp(min=1)
    distance = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
    return distance.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _compare(case, task, found, has_warned_of_inputs):
    """Raises `_Wrong`, or returns the reasons why some elements could not be judged."""
    doubts, noisy = set(), cache(partial(_with_rounding, case, task, found))
    trained = {name for name, _ in case.make(task)[0].named_parameters(remove_duplicate=False)}
    for run, (ours, theirs) in enumerate(zip(found, run_eagerly(case, task, ours=found), strict=True)):
        if ours.keys() != theirs.keys():
            raise _Wrong("other results or state", f"only one side has {sorted(ours.keys() ^ theirs.keys())}")
        for name, given in case.inputs_of(run).items() if has_warned_of_inputs else ():
            if not _distance(ours[f"input {name}"], given).any():  # The write need not reach the caller.
                del theirs[f"input {name}"]
        for name, right in theirs.items():
            is_trained = task == TRAINING and name.partition(":")[0] in trained
            what = "the update" if is_trained else name.split()[0] if " " in name else "state"
            others = (runs[run][name] for runs in map(noisy, range(_TRIALS)) if runs)
            try:
                doubts |= _judge(what, f"{name} of run {run}", ours[name], right, others)
            except _Wrong:
                if not (is_trained and theirs["result 0"].isnan().any()):
                    raise
                doubts.add("the loss is NaN, so its gradient is only a convention")
        if doubts:  # The next run starts from another state.
            break
    return doubts


def _judge(what, label, own, right, others):
    """`others` are PyTorch's results with other rounding. They cost time, so as few as will do are taken."""
    if (own.shape, own.dtype) != (right.shape, right.dtype):
        forms = (f"{tuple(each.shape)} {each.dtype}" for each in (own, right))
        raise _Wrong(f"shape or type of {what}", "{} is {}, not {}".format(label, *forms))
    if torch.equal(own, right):
        return set()
    doubts, tolerance, size = set(), _TOLERANCES.get(right.dtype, 0), right.double().abs().nan_to_num(0, 0)
    excess = _distance(own, right) - tolerance * size
    if what == "the update" and (excess[~right.isfinite()] > 0).any():
        doubts.add("PyTorch's gradient is not finite")
        excess = excess.masked_fill(~right.isfinite(), 0)
    is_wrong = excess > 0
    while is_wrong.any():
        if (other := next(others, None)) is None:
            shown = (each[is_wrong][:4].tolist() for each in (own, right))
            places = is_wrong.nonzero()[:4].tolist()
            raise _Wrong(f"values of {what}", "{} has {}, not {}, at {}".format(label, *shown, places))
        is_wrong &= excess > _MARGIN * _distance(other, right)
    if excess.max() > max(_SMALL, 4 * tolerance) * max(size.max(), 1):
        doubts.add("PyTorch's own result depends on rounding, or on its choice of kernel")
    return doubts


def _with_rounding(case, task, found, seed):
    """Half use PyTorch's plain attention, since its fused one gives 0 for some rows where that gives NaN."""
    try:
        with sdpa_kernel(SDPBackend.MATH) if seed % 2 else nullcontext():
            return [*run_eagerly(case, task, Rounding(seed), found)]
    except (RuntimeError, IndexError):  # Such as a probability that is now over 1.
        return []
