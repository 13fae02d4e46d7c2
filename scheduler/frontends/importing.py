"""`from_torch`: the forward pass, and with an optimizer the backward pass and the update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from pykernels._arrays import Array
from pykernels._dtypes import as_dtype, kind_of
from scheduler.buffers import ALIGNMENT
from scheduler.frontends.capture import capture
from scheduler.frontends.graph import Graph, Source, refusal_error
from scheduler.frontends.optimizers import Trained, Update, parameters_of, refusals_of
from scheduler.frontends.translation import Translation
from scheduler.program import Program
from scheduler.views import View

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
    if optimizer is not None:
        graph.refusals += refusals_of(optimizer)
        return _training(graph, optimizer, part)
    forward = _forward(graph, [])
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
        if not hasattr(array, "shape") or not hasattr(array, "dtype"):
            raise TypeError(
                f"from_torch: the input {name!r} is a {type(array).__name__}, but must be an array"
            )
        dtype = getattr(torch, str(as_dtype("from_torch", f"the input {name!r}", array.dtype)))
        examples[name] = torch.empty(tuple(array.shape), dtype=dtype, device=device)
    return examples


def _forward(graph: Graph, trained: Sequence[Source]) -> Translation:
    forward = Translation(graph, {source.name for source in trained})
    if forward.refusals:
        raise refusal_error(forward.refusals)
    if not forward.results:
        raise ValueError("from_torch: the module returns no tensor")
    for number, result in enumerate(forward.results):
        is_state = result.buffer.role == "state"  # It is returned as it was before the update.
        forward.p.output(
            f"output.{number}" if number else "output", forward.p.copy(result) if is_state else result
        )
    return forward


def _training(graph: Graph, optimizer: torch.optim.Optimizer, part: str) -> Program:
    wanted = {id(parameter) for parameter in parameters_of(optimizer) if parameter.requires_grad}
    trained = [
        each for each in graph.sources.values() if each.kind == "parameter" and id(each.tensor) in wanted
    ]
    while True:  # Twice, if the loss does not depend on them all. PyTorch leaves those as they are.
        forward = _forward(graph, trained)
        gradients = _gradients(forward, trained)
        if all(gradient is not None for gradient in gradients):
            break
        trained = [
            source for source, gradient in zip(trained, gradients, strict=True) if gradient is not None
        ]
    p, state, found = forward.p, forward.state, [each for each in gradients if each is not None]
    if part == "update":
        p = Program()
        p._phase, state = "update", {source.name: p.state(source.name, source.tensor) for source in trained}
    if part != "step":
        slots = _gradient_slots(p, [state[source.name] for source in trained])
        for slot, gradient in zip(slots, found, strict=True) if part == "gradients" else ():
            slot[...] = gradient
        found = slots
    if part != "gradients":
        members = zip(trained, found, strict=True)
        by_id = {
            id(each.tensor): Trained(each.name, state[each.name], gradient) for each, gradient in members
        }
        Update(p, optimizer, by_id).add_commands()
    if part != "update":
        forward.store_buffers()
    return p


def _gradients(forward: Translation, trained: Sequence[Source]) -> list[View | None]:
    """None for those that the loss does not depend on."""
    p, loss = forward.p, forward.results[0]
    if loss.size != 1 or kind_of(loss.dtype) != "f":
        raise ValueError(
            f"from_torch: with an optimizer the module must return the loss first, but that result is "
            f"{loss.shape} {loss.dtype}; wrap it in a module that also takes the targets"
        )
    if not trained:
        raise ValueError(
            "from_torch: the loss depends on no parameter that the optimizer has and that requires grad"
        )
    gradients = p.gradients(loss, [forward.state[source.name] for source in trained])
    computed = {command.out.buffer for command in p._commands if not command.row.constant}
    return [gradient if gradient.buffer in computed else None for gradient in gradients]


def _gradient_slots(p: Program, parameters: Sequence[View]) -> list[View]:
    """Parts of one vector, each aligned, and channels-last as layout will make its parameter."""
    dtypes = {view.dtype for view in parameters}
    if len(dtypes) > 1:
        raise TypeError(
            f"from_torch: part needs parameters of one type, but they are {sorted(map(str, dtypes))}"
        )
    unit = ALIGNMENT // parameters[0].dtype.itemsize
    *starts, size = np.cumsum([0, *(-(-view.size // unit) * unit for view in parameters)]).tolist()
    flat, slots = p.state("gradients", np.zeros(size, dtypes.pop())), []
    for start, view in zip(starts, parameters, strict=True):
        order = (0, *range(2, view.ndim), 1) if view.ndim > 2 else range(view.ndim)
        stored = flat[start : start + view.size].reshape([view.shape[axis] for axis in order])
        slots.append(stored.transpose(np.argsort(order)))
    return slots
