"""From a module to a graph with no writes in place, and word of what it changes that a plan would not."""

from collections.abc import Collection, Mapping

import torch

from scheduler.frontends.graph import Graph, Node, Refusal, listed, overlapping
from scheduler.frontends.tracing.exporting import Trace, trace
from scheduler.frontends.tracing.replaying import Replay

_REGISTER = "register it as a buffer"
_IGNORE_OLD_VALUES = ("aten.copy", "aten.fill", "aten.zero")  # Of their first operand.


def capture(
    module: torch.nn.Module, examples: Mapping[str, torch.Tensor], optimized: Collection[str] | None
) -> Graph:
    """`optimized` names the optimizer's parameters, and is None without one."""
    traced = trace(module, examples, optimized)
    findings, graph = traced.findings, traced.findings.graph
    trained = {
        node: each
        for node, each in traced.sources.items()
        if each.kind == "parameter" and each.name in findings.reached
    }
    replay = Replay(traced, trained)
    graph.calls, graph.results, last_values = replay.next_call()
    read = {*graph.results, *last_values, *last_values.values()}
    read.update(operand for call in graph.calls for operand in call.operands())
    # The second call has literals of its own.
    graph.sources = {
        node: each for node, each in traced.sources.items() if node in read or each.kind != "literal"
    }
    graph.trained = [*trained.values()]
    scratch = _note_writes(graph, last_values, trained)
    repeats = not findings.is_repeating or replay.repeats(graph, last_values)
    _note_changes(traced, repeats, scratch)
    return graph


def _note_writes(graph: Graph, last_values: Mapping[Node, Node], trained: Collection[Node]) -> list[str]:
    """Gives the attributes that are overwritten before they are read, and so need not be state."""
    shared = overlapping([graph.sources[node].tensor for node in last_values], graph.sources.values())
    is_shared, scratch = {id(tensor) for tensor, each in shared if each.tensor is not tensor}, []
    for node, last in last_values.items():
        kind, name, tensor = graph.sources[node]
        if kind == "input":
            graph.warnings.append(
                f"forward changes its input {name!r} in place, with {last.origin.op} in {last.origin.place}, "
                "but a plan leaves its inputs alone; if you need the new value, return it"
            )
        elif node in trained or id(tensor) in is_shared:
            reason = "it is trained" if node in trained else "it shares its memory"
            graph.refusals.append(Refusal(f"changing the {kind} in place", name, reason))
        elif kind in ("parameter", "buffer"):
            graph.written[node] = last
        elif any(node in [*call.operands()][call.op in _IGNORE_OLD_VALUES :] for call in graph.calls):
            graph.refusals.append(Refusal("changing the attribute in place", name, _REGISTER))
        else:
            scratch.append(name)
    return scratch


def _note_changes(traced: Trace, repeats: bool, scratch: list[str]) -> None:
    """A change that the second call does not make again is a cache, and does no harm."""
    graph, draws, outcomes = traced.findings.graph, traced.findings.draws, traced.findings.outcomes
    changes = [each for each in (*outcomes[-1].changes, *scratch) if each not in draws]
    if draws:
        graph.warnings.append(
            f"forward draws from {listed(draws)}, but every run repeats what it drew while it was traced; "
            "draw with PyTorch, and choose with torch.where"
        )
    buffers = {each.name for each in graph.sources.values() if each.kind == "buffer"}
    # Such a buffer cannot be state. Both calls' tensors look at such an array's memory, so they seem equal.
    if traced.findings.is_repeating and not (buffers | traced.arrays).isdisjoint(changes):
        repeats = False
    causes = [*outcomes[0].changes, *changes] or outcomes[0].assigned
    if not repeats and causes:
        for name in causes:
            remedy = "give it a copy, of the shape and type that it had" if name in buffers else _REGISTER
            reason = f"the next call finds something else; {remedy}"
            graph.refusals.append(
                Refusal(f"replacing the {'buffer' if name in buffers else 'attribute'}", name, reason)
            )
    elif not repeats:
        graph.warnings.append(
            "forward computes something else on each call, as it would with a clock or an iterator, "
            "but every run repeats the first; pass what varies as an input"
        )
    elif changes:
        graph.warnings.append(
            f"forward changes {listed(changes)}, which a plan leaves alone, so every run is like the "
            f"module's next call; if you read it, or a later call does, {_REGISTER} or return it"
        )
