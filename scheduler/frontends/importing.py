"""`from_torch`: checks its arguments, and takes a module from tracing to a program."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import numpy as np
import torch

from pykernels._internal import Array, as_dtype
from scheduler.frontends.copied_optimizer import warnings_of
from scheduler.frontends.graph import Graph
from scheduler.frontends.optimizers import parameters_of
from scheduler.frontends.refusals import Refusal
from scheduler.frontends.steps import forward_pass, training_step
from scheduler.frontends.tracing import Arguments, allocated, capture, hooks_on, named_tensors
from scheduler.inspection import warn
from scheduler.program import Program
from scheduler.runtime.step_names import STEP_STATE

_PARTS = ("step", "gradients", "update")


def check_module(op: str, module: object, optimizer: object) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"{op}: module is a {type(module).__name__}, but must be a torch.nn.Module")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"{op}: optimizer is {optimizer!r}, but must be an object such as torch.optim.SGD(...)"
        )


def import_module(
    module: torch.nn.Module,
    positional: Mapping[str, Array],
    keywords: Mapping[str, object] | None,
    outputs: Iterable[str] | None,
    optimizer: torch.optim.Optimizer | None,
    part: str,
) -> Program:
    check_module("from_torch", module, optimizer)
    if part not in _PARTS or (part != "step" and optimizer is None):
        raise ValueError(
            f"from_torch: part is {part!r}, but must be 'step', or with an optimizer one of {_PARTS}"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError(
            "from_torch: PyTorch could not trace the module, since it is TorchScript; give the original"
        )
    inputs, misplaced = _inputs(positional, keywords), [*_misplaced(module, list(positional))]
    with torch.inference_mode(False):
        arguments = Arguments(examples_for(module, inputs), keywords, _output_names(outputs))
        try:
            with allocated(module, arguments, inputs) as failures:
                graph = capture(module, arguments, optimizer and _names_in(optimizer, module))
        except ValueError as error:
            error.args = ("; ".join([str(error), *misplaced]),)
            raise
        graph.refusals[:0] = failures if graph.refusals else ()
        graph.refusals += () if all(map(is_plainly_laid_out, inputs.values())) else layout_refusals(graph)
        if optimizer is None:
            (forward := forward_pass(graph)).store_buffers()
            program = forward.p
        else:
            graph.refusals += (*hooks_on(module), *_taken_names(module, inputs))
            graph.warnings += warnings_of(optimizer) if part != "gradients" else ()
            program = training_step(graph, optimizer, part)
    for message in dict.fromkeys((*misplaced, *graph.warnings)):
        warn(f"from_torch: {message}")
    return program


def is_plainly_laid_out(array: Array) -> bool:
    if not isinstance(array, torch.Tensor):
        return True
    return array.layout == torch.strided and not array.storage_offset() and bool(array.is_contiguous())


def layout_refusals(graph: Graph) -> list[Refusal]:
    """They hold unless every input is plainly laid out."""
    reason = "a program knows only its inputs' values, and one of the examples is not contiguous"
    return [node.origin.refused(reason) for node in graph.calls if "as_strided" in node.origin.op]


def _taken_names(module: torch.nn.Module, inputs: Mapping[str, Array]) -> Iterator[Refusal]:
    for name in (*inputs, *(each.name for each in named_tensors(module))):
        if name in STEP_STATE:
            yield Refusal("a name that the step needs for its own state", name)


def _names_in(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> set[str]:
    own = set(map(id, parameters_of(optimizer)))
    return {name for name, parameter in module.named_parameters() if id(parameter) in own}


def _inputs(positional: Mapping[str, Array], keywords: Mapping[str, object] | None) -> dict[str, Array]:
    if not isinstance(positional, Mapping):
        raise TypeError(
            f"from_torch: inputs is a {type(positional).__name__}, but must be a dict of example arrays"
        )
    if not isinstance(keywords := {} if keywords is None else keywords, Mapping):
        raise TypeError(f"from_torch: kwargs is a {type(keywords).__name__}, but must be a dict")
    for name in keywords:
        if not isinstance(name, str):
            raise TypeError(f"from_torch: a name in kwargs is {name!r}, but must be a str")
        if name in positional:
            raise ValueError(f"from_torch: {name!r} is in both inputs and kwargs; give it once")
    return {**positional, **{name: value for name, value in keywords.items() if _is_array(value)}}


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, (np.generic, type))


def _output_names(outputs: Iterable[str] | None) -> list[str] | None:
    if outputs is None:
        return None
    names = [*outputs] if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"from_torch: outputs is {outputs!r}, but must name fields of the module's result")
    return names


def examples_for(module: torch.nn.Module, inputs: Mapping[str, Array]) -> dict[str, torch.Tensor]:
    """New tensors, since tracing would take one array that is given twice for one input."""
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
        if isinstance(array, torch.Tensor) and array.layout == torch.strided:
            # Its strides decide whether `contiguous` and `reshape` copy, which a later write shows.
            examples[name] = torch.empty_strided(array.shape, array.stride(), dtype=dtype, device=device)
        else:
            examples[name] = torch.empty(tuple(array.shape), dtype=dtype, device=device)
    return examples


def _misplaced(module: torch.nn.Module, names: list[str]) -> Iterator[str]:
    parameters = list(inspect.signature(module.forward).parameters)
    for name, parameter in zip(names, parameters, strict=False):
        if name != parameter and name in parameters:
            yield f"inputs go by their order, so {name!r} is given as the module's {parameter!r}; use kwargs="
