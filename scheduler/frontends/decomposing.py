"""Writes one call as calls of simpler ops, by running a decomposition on tensors that have no values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_map_only

from scheduler.frontends.aten import DECOMPOSITIONS, RULES, find
from scheduler.frontends.functionalizing import without_writes
from scheduler.frontends.graph import COMPOSITE, LITERAL, Node, swapped
from scheduler.frontends.recording import Recorder, by_schema, fake_mode_of

# Their gradient is 0 at the margin, but their decompositions clamp, which before PyTorch 2.14 passes it on.
_HINGES = {"aten.multi_margin_loss", "aten.multilabel_margin_loss_forward"}


def decompositions_of(node: Node) -> Iterator[Callable[..., Any]]:
    """Best first. Each takes the node's arguments in order, and may decline with `NotImplemented`."""
    if own := find(DECOMPOSITIONS, node):
        yield own
    function = node.function
    if node.is_composite:  # Eager PyTorch runs this one too, so its gradient is PyTorch's.
        yield partial(by_schema, function, partial(function._op_dk, COMPOSITE))
    elif theirs := decomposition_table.get(function) or getattr(function, "impl_aten", None):  # Of a prim.
        yield partial(by_schema, function, theirs)


def is_covered(node: Node, callers: tuple[Any, ...] = ()) -> bool:
    """Whether it leads to rules. This is for a call whose operands are lost, so it cannot be tried."""
    if node.op == LITERAL or find(RULES, node) or is_known_now(node):
        return True
    for decomposition in decompositions_of(node) if node.function not in callers else ():
        try:
            return all(
                is_covered(each, (*callers, node.function)) for each in decomposed(node, decomposition)[0]
            )
        except ValueError:  # It needs the sizes that were lost.
            return True
    return False


def is_known_now(node: Node) -> bool:
    """Whether it makes a tensor from numbers alone, as `arange` does."""
    is_aten = node.op.startswith("aten.") and not node.has_tag(torch.Tag.nondeterministic_seeded)
    return is_aten and isinstance(node.example, torch.Tensor) and not any(node.operands())


def evaluated(node: Node) -> torch.Tensor:
    arguments = tree_map_only(torch.device, lambda _: torch.device("cpu"), node.arguments)
    return by_schema(node.function, node.function, *arguments).to(node.example.dtype)


def decomposed(node: Node, decomposition: Callable[..., Any]) -> tuple[list[Node], Any]:
    """The calls that it makes, none of them in place, and its results, with a node for each tensor."""
    operands = [*node.operands()]
    recorder = Recorder(fake_mode_of([node, *operands]))
    for operand in operands:
        recorder.know(operand.example, operand)
    # With no autograd, ops such as linear reach the recorder whole, and so find their rules.
    with recorder.recording(), torch._C._AutoDispatchBelowAutograd():
        results = decomposition(*swapped(node.arguments, Node, lambda each: each.example))
    for call in recorder.calls if node.op in _HINGES else ():
        if call.op == "aten.clamp_min":
            call.op, call.function, call.arguments = (
                "aten.relu",
                torch.ops.aten.relu.default,
                call.arguments[:1],
            )
    results = recorder.as_nodes(results)
    return without_writes(operands, recorder.calls, results)
