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
    """Traces `module`, in its present train or eval mode, and returns it as a program.

    `inputs` maps names to example arrays, which are passed to the module in that order and fix the shapes and
    types. `kwargs` are passed by name: arrays among them are inputs too, and other values are fixed. The
    first result is the output "output", unless `outputs` names the fields of the result to return.

    With an `optimizer`, the first result must be the loss, and the program is a whole training step whose
    learning rate is the state "lr". `part="gradients"` and `part="update"` give the two halves of that step,
    which meet in the state "gradients".

    One `ValueError` lists everything that cannot be imported.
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
