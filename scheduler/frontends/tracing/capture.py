"""From a module to a graph with no writes in place, and word of what it changes that a plan would not."""

import re
from collections.abc import Collection, Iterator, Mapping

import torch

from scheduler.frontends.graph import Graph, Node, needed_for
from scheduler.frontends.memory import aliased
from scheduler.frontends.refusals import Refusal, listed
from scheduler.frontends.tracing.arguments import Arguments
from scheduler.frontends.tracing.exporting import Trace, trace
from scheduler.frontends.tracing.replaying import Repeat, Replay
from scheduler.frontends.tracing.sparse import is_sparse

_REGISTER = "register it as a buffer"
_CALL_ONCE = "call the module once before you import it"


def capture(module: torch.nn.Module, arguments: Arguments, optimized: Collection[str] | None) -> Graph:
    """`optimized` names the optimizer's parameters, and is None without one."""
    return graph_of(trace(module, arguments, optimized))[0]


def graph_of(traced: Trace, repeat: Repeat | None = None) -> tuple[Graph, Repeat]:
    """Also gives what the second call does. If `repeat` says so already, that call is not looked at."""
    findings, graph = traced.findings, traced.findings.graph
    trained = {
        node: each
        for node, each in traced.sources.items()
        if each.kind == "parameter" and each.name in findings.reached
    }
    compares = findings.is_repeating and repeat is None
    replay = Replay(traced, trained, compares)
    graph.calls, graph.results, last_values = replay.next_call()
    graph.refusals += replay.refusals_for(graph.results[:1])
    read = {*graph.results, *last_values, *last_values.values()}
    read.update(operand for call in graph.calls for operand in call.operands())
    # The second call has literals of its own, a fixed value may hold anything, and a sparse tensor is read
    # through its entries.
    held = {id(each.tensor) for each in findings.held}
    graph.sources = {
        node: each
        for node, each in traced.sources.items()
        if node in read or not (each.kind == "literal" or id(each.tensor) in held or is_sparse(each.tensor))
    }
    graph.trained = [*trained.values()]
    scratch = _note_writes(graph, last_values, trained)
    kept = [
        each.name
        for node, each in graph.sources.items()
        if id(each.tensor) in held and node not in last_values
    ]
    if kept and (ignored := _ignored_inputs(graph)):
        graph.warnings.append(
            f"no result depends on the input {listed(ignored)}, and {listed(kept)} will be constant. If "
            "those were computed from an earlier input, every run will use that one; import without them"
        )
    repeat = replay.second_call(graph, last_values) if compares else repeat or "the same"
    _note_changes(traced, repeat, scratch)
    return graph, repeat


def _note_writes(graph: Graph, last_values: Mapping[Node, Node], trained: Collection[Node]) -> list[str]:
    """Gives the attributes that are overwritten before they are read, and so need not be state."""
    shared = aliased([graph.sources[node].tensor for node in last_values], graph.sources.values())
    scratch = []
    for node, last in last_values.items():
        kind, name, tensor = graph.sources[node]
        if kind == "input":
            graph.warnings.append(
                f"forward changes its input {name!r} in place, with {last.origin.op} in {last.origin.place}, "
                "but a plan leaves its inputs alone; if you need the new value, return it"
            )
        elif node in trained or id(tensor) in shared:
            reason = "it is trained" if node in trained else "it shares its memory"
            graph.refusals.append(Refusal(f"changing the {kind} in place", name, reason))
        elif graph.sources[node].is_registered:
            graph.written[node] = last
        elif any(node in call.values_read() for call in graph.calls):
            graph.refusals.append(Refusal("changing the attribute in place", name, _REGISTER))
        else:
            scratch.append(name)
    return scratch


def _note_changes(traced: Trace, repeat: Repeat, scratch: list[str]) -> None:
    """A change that the second call does not make again is a cache, and alone does no harm."""
    findings, graph = traced.findings, traced.findings.graph
    first, last = findings.effects[0], findings.effects[-1]
    ongoing = [each for each in last.changes if each not in findings.draws]
    buffers = {each.name for each in graph.sources.values() if each.kind == "buffer"}
    for kind, name, _ in graph.sources.values():
        if f"{name}.shape" in first.changes:
            graph.refusals.append(Refusal(f"reshaping the {kind} in place", name, "use a view of it"))
    # A buffer that changes its shape or type cannot be state. And a change to a NumPy array does not show
    # in the graph, since both calls' tensors look at that array's memory.
    is_unfollowed = findings.is_repeating and not (buffers | traced.arrays).isdisjoint(ongoing)
    if findings.draws:
        graph.warnings.append(
            f"forward draws from {listed(findings.draws)}, but every run repeats what it drew while it was "
            "traced; draw with PyTorch, and choose with torch.where"
        )
    if is_unfollowed or (ongoing and repeat != "the same"):
        reason = f"the next call depends on it; {_REGISTER} that is always a tensor of one shape and type"
        graph.refusals += _replacements(ongoing, reason, findings.arguments)
    elif repeat == "a carried value" and (first.changes or first.assigned):
        remedy = _CALL_ONCE if first.changes else "assign it a copy, which shares no memory"
        reason = f"later calls depend on it; {remedy}"
        graph.refusals += _replacements(first.changes or first.assigned, reason, findings.arguments)
    elif repeat != "the same":
        remedy = (
            f"it sets {listed(first.changes)}, so {_CALL_ONCE}"
            if first.changes
            else "pass what varies as an input"
        )
        graph.warnings.append(
            f"forward computes something else on its second call, but every run repeats the first; {remedy}"
        )
    elif ongoing or scratch:
        graph.warnings.append(
            f"forward changes {listed([*ongoing, *scratch])}, which a plan leaves alone; if you read it, "
            f"or a later call does, {_REGISTER} or return it"
        )


def _replacements(paths: list[str], reason: str, arguments: Arguments) -> Iterator[Refusal]:
    """Calling the module first is no remedy for a fixed value, which would keep that call's results."""
    in_fixed = [path for path in paths if re.split(r"[.[]", path)[0] in arguments.fixed]
    yield from (Refusal("replacing the attribute", path, reason) for path in paths if path not in in_fixed)
    if in_fixed:
        rule = "a fixed value may change only by writes in place to its tensors"
        yield Refusal("replacing the attribute", listed(in_fixed), f"{rule}; see Caches in docs/importing.md")


def _ignored_inputs(graph: Graph) -> list[str]:
    needed = needed_for([*graph.results, *graph.written.values()], graph.calls)
    return [each.name for node, each in graph.sources.items() if each.kind == "input" and node not in needed]
