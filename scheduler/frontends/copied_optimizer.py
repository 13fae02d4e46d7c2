"""An optimizer's state, copied into a program that `from_torch` makes.

That is "lr", with a value for each parameter group if there are several; "step", with a count for each of
the optimizer's parameters; and each parameter's own, such as "fc.weight:momentum_buffer".
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from pykernels._internal import as_dtype, pages
from scheduler.frontends.graph import Source
from scheduler.frontends.optimizers import OPTIONS, UpdateState, moment_keys, setting, step_counts
from scheduler.frontends.refusals import Refusal
from scheduler.program import Program
from scheduler.runtime.step_names import RATE, STEP


def copied_state(p: Program, optimizer: torch.optim.Optimizer, trained: Sequence[Source]) -> UpdateState:
    groups, names = optimizer.param_groups, {id(each.tensor): each.name for each in trained}
    is_double = any(each.tensor.dtype == torch.float64 for each in trained)
    values = np.array([float(group["lr"]) for group in groups], np.float64 if is_double else np.float32)
    rates = p.state(RATE, values if len(groups) > 1 else values.reshape(())).reshape(-1)
    settings = [
        {"lr": rates[number]} | {key: setting(group, key) for key in OPTIONS}
        for number, group in enumerate(groups)
    ]
    steps, moments = None, {}
    if any("betas" in group or (group["momentum"] and group["dampening"]) for group in groups):
        steps = p.state(STEP, np.array(step_counts(optimizer), np.int64))
    for group in groups:
        for parameter in (each for each in group["params"] if id(each) in names):
            known, name = optimizer.state.get(parameter, {}), names[id(parameter)]
            zeros = pages.broadcast_zeros(parameter.shape, as_dtype("from_torch", name, parameter.dtype))
            moments[id(parameter)] = [
                p.state(f"{name}:{key}", zeros if known.get(key) is None else known[key])
                for key in moment_keys(group)
            ]
    return UpdateState(settings, steps, moments)


def schedule_refusals(optimizer: torch.optim.Optimizer) -> Iterator[Refusal]:
    if any("max_momentum" in group for group in optimizer.param_groups):
        yield Refusal("a schedule of momentum", "the optimizer", "give its scheduler cycle_momentum=False")


def warnings_of(optimizer: torch.optim.Optimizer) -> Iterator[str]:
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    now = f"the learning rate stays {rates if len(rates) > 1 else rates[0]}" + ", so nothing trains" * (
        not any(rates)
    )
    if any("initial_lr" in group for group in optimizer.param_groups):
        yield (
            f"a PyTorch scheduler does not reach a plan: {now}, unless you assign "
            f'plan.state["{RATE}"] = schedule.get_last_lr() after each schedule.step()'
        )
    elif not any(rates):
        yield f'{now}, unless you assign plan.state["{RATE}"]'
