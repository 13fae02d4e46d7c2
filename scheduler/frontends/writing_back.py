"""`to_torch`: a plan's state, copied into a module and its optimizer."""

import numpy as np
import torch

from pykernels._internal import as_dtype, in_library_of, on_host
from scheduler.frontends.importing import check_module
from scheduler.frontends.optimizers import parameters_of
from scheduler.frontends.tracing import named_tensors
from scheduler.plan import Plan, executor_of
from scheduler.runtime.step_names import MOMENTS, RATE, STEP, is_step_state


def write_back(plan: Plan, module: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    """All is checked before anything is written."""
    if not isinstance(plan, Plan):
        raise TypeError(f"to_torch: plan is a {type(plan).__name__}, but must be a plan")
    check_module("to_torch", module, optimizer)
    tensors = {name: tensor for _, name, tensor in named_tensors(module)}
    names = [name for name in executor_of(plan).all_state if name in tensors or not is_step_state(name)]
    if unknown := [name for name in names if name not in tensors]:
        raise ValueError(
            f"to_torch: the module has no {unknown[0]!r}, which the plan has as state; "
            "give the very module that from_torch was given"
        )
    for name in names:
        own, target = executor_of(plan).all_state[name], tensors[name]
        if (own.shape, own.dtype) != (tuple(target.shape), as_dtype("to_torch", repr(name), target.dtype)):
            raise (TypeError if own.shape == target.shape else ValueError)(
                f"to_torch: {name!r} is {own.shape} {own.dtype} in the plan, "
                f"but {tuple(target.shape)} {target.dtype} in the module"
            )
    if optimizer is not None:
        _check_optimizer(plan, optimizer, {name: tensors[name] for name in names})
    plan.synchronize()
    with torch.no_grad(), executor_of(plan).device.lock:
        for name in names:
            tensors[name].copy_(_tensor(plan, name))
        if optimizer is not None:
            _write_optimizer(plan, optimizer, {id(tensors[name]): name for name in names})


def _tensor(plan: Plan, name: str) -> torch.Tensor:
    executor = executor_of(plan)
    values = on_host("to_torch", name, executor.device.expose(executor.all_state_arrays[name]))
    return in_library_of(torch.empty(0, device="cpu"), np.array(values, order="C"))


def _check_optimizer(plan: Plan, optimizer: torch.optim.Optimizer, tensors: dict[str, torch.Tensor]) -> None:
    state, parameters = executor_of(plan).all_state, set(map(id, parameters_of(optimizer)))
    if RATE not in state:
        raise ValueError(
            "to_torch: an optimizer is given, but the plan has none; of two parts, give the update's"
        )
    kept = MOMENTS[:1] if isinstance(optimizer, torch.optim.SGD) else MOMENTS[1:]
    moments = [name.rpartition(":")[::2] for name in state if name not in tensors and ":" in name]
    if (
        state[RATE].size != len(optimizer.param_groups)
        or (STEP in state and state[STEP].size != len(parameters))
        or any(key not in kept or id(tensors.get(name)) not in parameters for name, key in moments)
    ):
        raise ValueError("to_torch: the optimizer has another kind, or other parameters, than the plan's")


def _write_optimizer(plan: Plan, optimizer: torch.optim.Optimizer, names: dict[int, str]) -> None:
    rates = _tensor(plan, RATE).reshape(-1)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if (
            torch.as_tensor(group["lr"], dtype=rate.dtype, device="cpu") != rate
        ):  # Or it would only be rounded.
            group["lr"] = torch.full_like(group["lr"], rate) if torch.is_tensor(group["lr"]) else float(rate)
    steps = _tensor(plan, STEP).tolist() if STEP in executor_of(plan).all_state else None
    for place, parameter in enumerate(parameters_of(optimizer)):
        keys = [key for key in MOMENTS if f"{names.get(id(parameter))}:{key}" in executor_of(plan).all_state]
        if not keys or (steps and not steps[place]):
            continue
        known = optimizer.state[parameter]
        for key in keys:
            known[key] = torch.empty_like(parameter).copy_(_tensor(plan, f"{names[id(parameter)]}:{key}"))
        if steps and not isinstance(optimizer, torch.optim.SGD):
            known["step"] = torch.full_like(known.get("step", torch.zeros((), device="cpu")), steps[place])
