"""The arguments of `TrainStep`, once they are checked."""

import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from pykernels._internal import BFLOAT16, FLOAT32, DType, as_dtype, context_for
from scheduler.frontends.importing import check_module
from scheduler.frontends.refusals import listed
from scheduler.frontends.tracing import named_tensors
from scheduler.ir.literals import as_integer

OP = "TrainStep"


class Recipe(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    dtype: DType | None
    max_grad_norm: float | None
    accumulate: int
    process_group: Any

    @property
    def rank(self) -> int:
        return 0 if self.process_group is None else int(self.process_group.rank())

    @property
    def batches_an_update(self) -> int:
        return self.accumulate * (1 if self.process_group is None else int(self.process_group.size()))


def checked_recipe(
    model: Any, optimizer: Any, dtype: object, max_grad_norm: object, accumulate: object, process_group: Any
) -> Recipe:
    check_module(OP, model, optimizer)
    if optimizer is None:
        raise TypeError(f"{OP}: optimizer is None, but must be an object such as torch.optim.SGD(...)")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError(f"{OP}: LBFGS calls the model again within a step, which it cannot do here")
    if isinstance(model, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
        raise TypeError(f"{OP}: model is a {type(model).__name__}; give model.module, and a process_group")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"{OP}: model is TorchScript, which PyTorch cannot trace; give the original")
    if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
        raise TypeError(
            f"{OP}: process_group is {process_group!r}, but must be one that this process belongs to, "
            "such as torch.distributed.group.WORLD"
        )
    if (count := as_integer(OP, "accumulate", accumulate)) < 1:
        raise ValueError(f"{OP}: accumulate is {count}, but must be at least 1")
    model = getattr(model, "_orig_mod", model)  # What torch.compile has wrapped.
    return Recipe(model, optimizer, narrow_type(dtype), _checked_norm(max_grad_norm), count, process_group)


def narrow_type(dtype: object) -> DType | None:
    found = (
        FLOAT32 if dtype is None else as_dtype(OP, "dtype", dtype, (np.dtype("float16"), BFLOAT16, FLOAT32))
    )
    return None if found == FLOAT32 else found


def _checked_norm(norm: object) -> float | None:
    if norm is None:
        return None
    if isinstance(norm, bool) or not isinstance(norm, numbers.Real):
        raise TypeError(f"{OP}: max_grad_norm is {norm!r}, but must be a number or None")
    if not float(norm) > 0:
        raise ValueError(f"{OP}: max_grad_norm is {norm}, but must be above 0; for no clipping, give None")
    return float(norm)


def place_of(model: torch.nn.Module, wanted: object) -> torch.device:
    """The device of the model's parameters. `wanted` is the option `device`, which must agree if given."""
    if lazy := [each.name for each in named_tensors(model) if torch.nn.parameter.is_lazy(each.tensor)]:
        raise ValueError(f"{OP}: {listed(lazy)} has no shape yet; call the model once first")
    places = {parameter.device: name for name, parameter in model.named_parameters()}
    if len(places) != 1:
        found = " and ".join(f"{name!r} is on {place}" for place, name in places.items()) or "it has none"
        raise ValueError(f"{OP}: the model's parameters must be on one device, but {found}")
    (place,) = places
    if wanted is not None and context_for(OP, str(wanted)) is not context_for(OP, str(place)):
        raise TypeError(
            f"{OP}: device is {wanted!r}, but a step works in the model's own tensors, which are on {place}; "
            "move them with model.to"
        )
    return place
