"""Traces a module with `torch.export`, which runs it on tensors that have no values."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from scheduler.frontends.graph import Graph, Node, Refusal, Source, own_line
from scheduler.frontends.untraced import watching_attributes, watching_gradients


def named_tensors(module: torch.nn.Module) -> Iterator[Source]:
    """In the order of `state_dict`, but with tied tensors under each of their names."""
    for name, tensor in module.named_parameters(remove_duplicate=False):
        yield Source("parameter", name, tensor)
    for name, tensor in module.named_buffers(remove_duplicate=False):
        yield Source("buffer", name, tensor)


def capture(module: torch.nn.Module, examples: Mapping[str, torch.Tensor], is_training: bool) -> Graph:
    graph, replaced = Graph({}, [], [], []), set[str]()
    gradients = watching_gradients(module, graph.refusals) if is_training else nullcontext()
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
            nodes[id(source.tensor)] = node = Node(source.kind, example=example, memory=_memory_of(example))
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
            values[step] = node = _call(step, positional, keywords, no_grad)
            graph.calls.append(node)
    raise AssertionError("a traced graph ends with its output")


def _call(step: Any, positional: Sequence[Any], keywords: Mapping[str, Any], no_grad: object) -> Node:
    example, layers = step.meta.get("val"), step.meta.get("nn_module_stack") or {"": ("", "")}
    name, schema = getattr(step.target, "__name__", str(step.target)), getattr(step.target, "_schema", None)
    node = Node(name, "", list(positional), example, _memory_of(example), no_grad=no_grad)
    frames = re.findall(r'File "(.*)", line (\d+)', step.meta.get("stack_trace") or "")
    node.layer, node.line = [*layers.values()][-1][0], own_line(frames)
    if schema is not None:
        node.op, node.overload = schema.name.replace("::", "."), schema.overload_name or "default"
        node.arguments += [
            keywords.get(each.name, each.default_value) for each in schema.arguments[len(positional) :]
        ]
        node.memory = next(
            (each.memory for each in node.operands() if _shares_memory(node, each)), node.memory
        )
        node.op = re.sub(r"__i(and|or|xor)__", r"bitwise_\1_", node.op)
        if node.op.endswith("_") and not node.op.endswith("__") and isinstance(target := positional[0], Node):
            is_in_place = torch.Tag.inplace_view not in step.target.tags  # t_, say, changes only strides.
            if is_in_place or target.op not in ("parameter", "buffer", "attribute"):
                node.op, node.is_in_place, node.memory = node.op[:-1], is_in_place, target.memory
    return node


def _shares_memory(node: Node, operand: Node) -> bool:
    """Dropout that drops nothing returns its input, though some versions of PyTorch trace it as a copy."""
    if re.fullmatch(r"aten\.(feature_)?(alpha_)?dropout", node.op):
        _, rate, is_training = node.arguments
        return not (rate and is_training)
    return node.memory == _memory_of(operand.example)


def _memory_of(example: Any) -> object:
    """The parts of a split share theirs."""
    tensor = example[0] if isinstance(example, (list, tuple)) and example else example
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return StorageWeakRef(tensor.untyped_storage()).cdata if is_dense else object()
