"""From a traced graph to a whole program: the forward pass, and in training the gradients and the update."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from pykernels._internal import kind_of
from scheduler.frontends.graph import GRADIENTS, Graph, Refusal, Source, refusal_error
from scheduler.frontends.optimizers import Trained, Update, parameters_of, refusals_of
from scheduler.frontends.translation import Translation
from scheduler.ir import ALIGNMENT, View
from scheduler.program import Program, editor_of


def forward_pass(graph: Graph, trained: Sequence[Source]) -> Translation:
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


def training_step(graph: Graph, optimizer: torch.optim.Optimizer, part: str) -> Program:
    wanted = {id(parameter): parameter for parameter in parameters_of(optimizer) if parameter.requires_grad}
    graph.refusals += (*refusals_of(optimizer), *_unfollowed([*graph.sources.values()], [*wanted.values()]))
    # One that autograd does not reach is left as it is. One whose gradient is merely zero still decays.
    reached = {id(each.tensor) for each in graph.sources.values() if each.name in graph.reached} & {*wanted}
    trained = [
        each for each in graph.sources.values() if each.kind == "parameter" and id(each.tensor) in reached
    ]
    forward = forward_pass(graph, trained)
    p, state, found = forward.p, forward.state, _gradients(forward, trained)
    if part == "update":
        p = Program()
        editor_of(p).phase = "update"
        state = {source.name: p.state(source.name, source.tensor) for source in trained}
    if part != "step":
        slots = _gradient_slots(p, [state[source.name] for source in trained])
        for slot, gradient in zip(slots, found, strict=True) if part == "gradients" else ():
            slot[...] = gradient
        found, editor_of(p).provenance.is_part_of_a_step = slots, True
    if part != "gradients":
        members = zip(trained, found, strict=True)
        by_id = {
            id(each.tensor): Trained(each.name, state[each.name], gradient) for each, gradient in members
        }
        Update(p, optimizer, by_id).add_commands()
    if part != "update":
        forward.store_buffers()
    return p


def _gradients(forward: Translation, trained: Sequence[Source]) -> list[View]:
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
    try:
        return p.gradients(loss, [forward.state[source.name] for source in trained])
    except (TypeError, ValueError) as error:
        raise ValueError(f"from_torch: the module cannot be trained: {error}") from error


def _gradient_slots(p: Program, parameters: Sequence[View]) -> list[View]:
    """Parts of one vector, each aligned, and channels-last as layout will make its parameter."""
    dtypes = {view.dtype for view in parameters}
    if len(dtypes) > 1:
        raise TypeError(
            f"from_torch: part needs parameters of one type, but they are {sorted(map(str, dtypes))}"
        )
    unit = ALIGNMENT // parameters[0].dtype.itemsize
    *starts, size = np.cumsum([0, *(-(-view.size // unit) * unit for view in parameters)]).tolist()
    flat, slots = p.state(GRADIENTS, np.zeros(size, dtypes.pop())), []
    for start, view in zip(starts, parameters, strict=True):
        order = (0, *range(2, view.ndim), 1) if view.ndim > 2 else range(view.ndim)
        stored = flat[start : start + view.size].reshape([view.shape[axis] for axis in order])
        slots.append(stored.transpose(np.argsort(order)))
    return slots


def _unfollowed(sources: Sequence[Source], wanted: Sequence[torch.Tensor]) -> Iterator[Refusal]:
    """The tensors that PyTorch's step would change, but that are not parameters of their own."""
    by_storage: dict[int, list[torch.Tensor]] = {}
    for tensor in (each for each in wanted if each.layout == torch.strided):
        by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for kind, name, tensor in sources:
        is_dense = tensor.layout == torch.strided and tensor.numel()
        for other in by_storage.get(tensor.untyped_storage().data_ptr(), []) if is_dense else ():
            own, theirs = _bytes_of(tensor), _bytes_of(other)
            if (
                (other is not tensor or kind != "parameter")
                and own.start < theirs.stop
                and theirs.start < own.stop
            ):
                reason = "it is trained but not registered as a parameter, or shares a trained one's memory"
                yield Refusal(f"the {kind}", name, reason)


def _bytes_of(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())
