"""Traces a module with `torch.export`, which runs it on tensors that have no values."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from scheduler.frontends.graph import (
    Graph,
    Node,
    Refusal,
    Source,
    call_node,
    own_line,
    storage_of,
    without_out,
)
from scheduler.frontends.untraced import watching_attributes, watching_gradients


def named_tensors(module: torch.nn.Module) -> Iterator[Source]:
    """In the order of `state_dict`, but with tied tensors under each of their names."""
    for name, tensor in module.named_parameters(remove_duplicate=False):
        yield Source("parameter", name, tensor)
    for name, tensor in module.named_buffers(remove_duplicate=False):
        yield Source("buffer", name, tensor)


def capture(module: torch.nn.Module, examples: Mapping[str, torch.Tensor], is_training: bool) -> Graph:
    graph, replaced = Graph({}, [], [], []), set[str]()
    gradients = watching_gradients(module, graph) if is_training else nullcontext()
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            watching_attributes(module, replaced),
            gradients,
        ):
            exported = torch.export.export(module, tuple(examples.values()), strict=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        cause += " If the module uses .data, use .detach() instead." * ("fake tensor" in cause)
        raise ValueError(
            f"from_torch: PyTorch could not trace the module on the inputs {list(examples)}: "
            f"{type(error).__name__}: {cause}"
        ) from error
    operands = _add_sources(graph, exported, module, examples)
    for kind, name, _ in graph.sources.values():
        if kind == "attribute" and name in replaced:
            graph.refusals.append(Refusal("replacing the attribute", name, "register it as a buffer"))
    results = _add_calls(graph, exported.graph_module, operands, None)
    for spec, result in zip(exported.graph_signature.output_specs, results, strict=True):
        if spec.kind.name != "USER_OUTPUT":
            graph.refusals.append(Node(f"assigning to {spec.target}").refused())
        elif isinstance(result, Node):
            graph.results.append(result)
    return graph


def _add_sources(
    graph: Graph, exported: Any, module: torch.nn.Module, examples: Mapping[str, torch.Tensor]
) -> list[Node]:
    """A node for each placeholder. Tied tensors share one, under their first name."""
    registered = {source.name: source for source in named_tensors(module)}
    firsts = {id(source.tensor): source for source in reversed(registered.values())}
    given, nodes, operands = iter(examples.items()), dict[int, Node](), []
    for spec, placeholder in zip(exported.graph_signature.input_specs, exported.graph.nodes, strict=False):
        if spec.kind.name == "USER_INPUT":
            source = Source("input", *next(given))
        elif spec.target in registered:
            source = firsts[id(registered[spec.target].tensor)]
        else:
            is_literal = spec.target.rpartition(".")[2].startswith("lifted_tensor")
            source = Source(
                "literal" if is_literal else "attribute", spec.target, exported.constants[spec.target]
            )
        if id(source.tensor) not in nodes:
            example = placeholder.meta["val"]
            nodes[id(source.tensor)] = node = Node(source.kind, example=example, memory=storage_of(example))
            graph.sources[node] = source
        operands.append(nodes[id(source.tensor)])
    return operands


def _add_calls(graph: Graph, traced: Any, operands: Sequence[Any], no_grad: object) -> list[Any]:
    """Returns the results. A `no_grad` block is a graph of its own, whose calls join the same list."""
    values: dict[Any, Any] = {}
    given = iter(operands)
    for step in traced.graph.nodes:
        positional, keywords = torch.fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
        if step.op == "output":
            return list(positional[0])
        if step.op in ("placeholder", "get_attr"):
            values[step] = (
                next(given) if step.op == "placeholder" else operator.attrgetter(step.target)(traced)
            )
        elif step.target is operator.getitem and not isinstance(positional[0], Node):
            values[step] = positional[0][positional[1]]
        elif str(step.target) == "wrap_with_set_grad_enabled":
            is_enabled, block, *captured = positional
            values[step] = _add_calls(graph, block, captured, None if is_enabled else no_grad or step)
        elif str(step.target) == "wrap_with_autocast" and not positional[2]:  # It turns autocast off.
            values[step] = _add_calls(graph, positional[4], positional[5:], no_grad)
        else:
            graph.calls += without_out(_call(step, positional, keywords, no_grad))
            values[step] = graph.calls[-1]
    raise AssertionError("a traced graph ends with its output")


def _call(step: Any, positional: Sequence[Any], keywords: Mapping[str, Any], no_grad: object) -> Node:
    node = call_node(step.target, positional, keywords, step.meta.get("val"))
    layers = step.meta.get("nn_module_stack") or {"": ("", "")}
    frames = re.findall(r'File "(.*)", line (\d+)', step.meta.get("stack_trace") or "")
    node.layer, node.line, node.no_grad = [*layers.values()][-1][0], own_line(frames), no_grad
    return node
