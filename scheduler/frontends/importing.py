"""`from_torch`: checks its arguments, and takes a module from tracing to a program."""

import inspect
import warnings
from collections.abc import Mapping
from itertools import chain

import torch

from pykernels._internal import Array, as_dtype
from scheduler.frontends.capture import capture, named_tensors
from scheduler.frontends.graph import OWN_STATE, Refusal
from scheduler.frontends.steps import forward_pass, training_step
from scheduler.program import Program

_PARTS = ("step", "gradients", "update")


def check_module(op: str, module: object, optimizer: object) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"{op}: module is a {type(module).__name__}, but must be a torch.nn.Module")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"{op}: optimizer is {optimizer!r}, but must be an object such as torch.optim.SGD(...)"
        )


def import_module(
    module: torch.nn.Module, inputs: Mapping[str, Array], optimizer: torch.optim.Optimizer | None, part: str
) -> Program:
    check_module("from_torch", module, optimizer)
    if part not in _PARTS or (part != "step" and optimizer is None):
        raise ValueError(
            f"from_torch: part is {part!r}, but must be 'step', or with an optimizer one of {_PARTS}"
        )
    graph = capture(module, _examples(module, inputs), optimizer is not None)
    _warn_of_misplaced(module, list(inputs))
    tensors = (each for each in inputs.values() if isinstance(each, torch.Tensor))
    if any(
        each.layout != torch.strided or each.storage_offset() or not each.is_contiguous() for each in tensors
    ):
        reason = "a program knows only its inputs' values, and one of the examples is not contiguous"
        graph.refusals += (node.refused(reason) for node in graph.calls if "as_strided" in node.op)
    if optimizer is not None:
        taken = (
            name for name in (*inputs, *(each.name for each in named_tensors(module))) if name in OWN_STATE
        )
        graph.refusals += (Refusal("a name that the step needs for its own state", name) for name in taken)
        return training_step(graph, optimizer, part)
    forward = forward_pass(graph, [])
    forward.store_buffers()
    return forward.p


def _examples(module: torch.nn.Module, inputs: Mapping[str, Array]) -> dict[str, torch.Tensor]:
    """New tensors, since tracing would take one array that is given twice for one input."""
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"from_torch: inputs is a {type(inputs).__name__}, but must be a dict of example arrays"
        )
    device = next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)
    examples = {}
    for name, array in inputs.items():
        if not isinstance(name, str):
            raise TypeError(f"from_torch: an input's name is {name!r}, but must be a str")
        if not hasattr(array, "shape") or not hasattr(array, "dtype"):
            raise TypeError(
                f"from_torch: the input {name!r} is a {type(array).__name__}, but must be an array"
            )
        dtype = array.dtype  # One of PyTorch's that programs lack is refused later, with all else.
        if not isinstance(dtype, torch.dtype):
            dtype = getattr(torch, str(as_dtype("from_torch", f"the input {name!r}", dtype)))
        examples[name] = torch.empty(tuple(array.shape), dtype=dtype, device=device)
    return examples


def _warn_of_misplaced(module: torch.nn.Module, names: list[str]) -> None:
    parameters = list(inspect.signature(module.forward).parameters)
    for name, parameter in zip(names, parameters, strict=False):
        if name != parameter and name in parameters:
            message = f"inputs go by their order, so {name!r} is given as the module's {parameter!r}"
            warnings.warn(f"from_torch: {message}", RuntimeWarning, stacklevel=4)
