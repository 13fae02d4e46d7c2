"""Programs from PyTorch modules, and trained state back to them. PyTorch is imported on the first call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from pykernels._internal import Array
from scheduler.frontends.train_step import TrainStep
from scheduler.plan import Plan
from scheduler.program import Program

if TYPE_CHECKING:
    import torch


def from_torch(
    module: torch.nn.Module,
    inputs: Mapping[str, Array] | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    part: Literal["step", "gradients", "update"] = "step",
    kwargs: Mapping[str, object] | None = None,
    outputs: Iterable[str] | None = None,
) -> Program:
    """What `module` does to arrays like `inputs`, in that order, in the mode that it is now in.

    `kwargs` are passed by name. Arrays among them are inputs, and other values are fixed. The first result
    is the output "output", unless `outputs` names the result's fields to give. With an optimizer the first
    result is the loss, and the program is a training step, whose learning rate is the state "lr". `part`
    gives half of that step: the two halves meet in the state "gradients". What cannot be imported is
    listed, all of it, in one `ValueError`.
    """
    _need_torch("from_torch")
    from scheduler.frontends.importing import import_module

    return import_module(module, {} if inputs is None else inputs, kwargs, outputs, optimizer, part)


def to_torch(plan: Plan, module: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Copies the plan's state into the module that it came from, and into the optimizer if one is given."""
    _need_torch("to_torch")
    from scheduler.frontends.writing_back import write_back

    write_back(plan, module, optimizer)


def _need_torch(op: str) -> None:
    if find_spec("torch") is None:
        raise ImportError(f"{op} needs PyTorch; install it, or pykernels[torch]")
