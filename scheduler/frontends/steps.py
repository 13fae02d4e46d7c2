"""From a traced graph to a whole program: the forward pass, and in training the gradients and the update."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch

from pykernels._internal import kind_of, pages
from scheduler.frontends.copied_optimizer import copied_state, schedule_refusals
from scheduler.frontends.graph import Graph, Source
from scheduler.frontends.idioms import name_idioms
from scheduler.frontends.memory import overlapping
from scheduler.frontends.optimizers import Update, parameters_of, refusals_of
from scheduler.frontends.refusals import Refusal, refusal_error
from scheduler.frontends.translation import Translation
from scheduler.ir import View
from scheduler.planner.assembly import aligned
from scheduler.program import Program, editor_of
from scheduler.runtime.step_names import GRADIENTS


def forward_pass(graph: Graph, is_external: bool = False) -> Translation:
    name_idioms(graph)
    forward = Translation(graph, is_external)
    if forward.refusals:
        raise refusal_error(forward.refusals)
    if not forward.results:
        raise ValueError("from_torch: the module returns no tensor")
    for name, result in zip(graph.outputs, forward.results, strict=True):
        if name:
            forward.p.output(name, forward.as_it_is_now(result))
    return forward


def training_step(graph: Graph, optimizer: torch.optim.Optimizer, part: str) -> Program:
    graph.refusals += (*refusals_of(optimizer), *schedule_refusals(optimizer), *unfollowed(graph, optimizer))
    forward, trained = forward_pass(graph), graph.trained
    p, state = forward.p, forward.state
    if part == "update":
        p = Program()
        state = {source.name: p.state(source.name, source.tensor) for source in trained}
    editor_of(p).phase = "update"
    weights = {id(each.tensor): state[each.name] for each in trained}
    update = (
        None if part == "gradients" else Update(p, optimizer, weights, copied_state(p, optimizer, trained))
    )
    found = gradients_of(forward, trained)
    if part != "step":
        slots = _gradient_slots(p, [state[source.name] for source in trained])
        for slot, gradient in zip(slots, found, strict=True) if part == "gradients" else ():
            slot[...] = gradient
        found, editor_of(p).provenance.is_part_of_a_step = slots, True
    if update:
        update.add_commands({id(each.tensor): own for each, own in zip(trained, found, strict=True)})
    if part != "update":
        forward.store_buffers()
    return p


def gradients_of(forward: Translation, trained: Sequence[Source], scale: float = 1) -> list[View]:
    p, loss = forward.p, forward.results[0]
    if loss.size != 1 or kind_of(loss.dtype) != "f":
        raise ValueError(
            f"from_torch: with an optimizer the module must return the loss first, but that result is "
            f"{loss.shape} {loss.dtype}; give it its labels, or wrap it in a module that takes the targets"
        )
    if not trained:
        raise ValueError(
            "from_torch: the loss depends on no parameter that the optimizer has and that requires grad"
        )
    try:
        seed = None if scale == 1 else np.full(loss.shape, scale, loss.dtype)
        return p.gradients(loss, [forward.state[source.name] for source in trained], seed=seed)
    except (TypeError, ValueError) as error:
        cause = (
            str(error)
            .removeprefix("gradients: ")
            .replace("y depends on wrt", "the loss depends on a parameter")
        )
        raise ValueError(f"from_torch: the module cannot be trained: {cause}") from error


def aligned_starts(sizes: Sequence[int], itemsize: int) -> list[int]:
    """Of parts of one vector, in elements, and then the vector's size."""
    return [*accumulate((aligned(size * itemsize) // itemsize for size in sizes), initial=0)]


def _gradient_slots(p: Program, parameters: Sequence[View]) -> list[View]:
    """Parts of one vector, each aligned, and channels-last as layout will make its parameter."""
    dtypes = {view.dtype for view in parameters}
    if len(dtypes) > 1:
        raise TypeError(
            f"from_torch: part needs parameters of one type, but they are {sorted(map(str, dtypes))}"
        )
    *starts, size = aligned_starts([view.size for view in parameters], parameters[0].dtype.itemsize)
    flat, slots = p.state(GRADIENTS, pages.broadcast_zeros((size,), dtypes.pop())), []
    for start, view in zip(starts, parameters, strict=True):
        order = (0, *range(2, view.ndim), 1) if view.ndim > 2 else range(view.ndim)
        stored = flat[start : start + view.size].reshape([view.shape[axis] for axis in order])
        slots.append(stored.transpose(np.argsort(order)))
    return slots


def unfollowed(graph: Graph, optimizer: torch.optim.Optimizer) -> Iterator[Refusal]:
    """The tensors that PyTorch's step would change, but that are not parameters of their own."""
    wanted = (each for each in parameters_of(optimizer) if each.requires_grad)
    for parameter, (kind, name, tensor) in overlapping(wanted, graph.sources.values()):
        if parameter is not tensor or kind != "parameter":
            reason = "it is trained but not registered as a parameter, or shares a trained one's memory"
            is_unnamed = kind == "literal"
            yield Refusal(*("a tensor", "the optimizer") if is_unnamed else (f"the {kind}", name), reason)
