"""From one of PyTorch's fx graphs to a flat list of calls."""

import operator
import re
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from scheduler.frontends.graph import SYMBOLS, Node, Origin, call_node, found_in
from scheduler.frontends.refusals import own_line

_READS_A_SIZE = re.compile(r"aten\.sym_(size|stride|numel|storage_offset|is_contiguous)\b")
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def own_name(name: str) -> str:
    """As the user's module has it, without the wrapper."""
    return re.sub(r"^imported_module(\.|$)", "", name)


def flattened(
    traced: Any, operands: Sequence[Node], uncopied: Container[Node]
) -> tuple[list[Node], list[Any]]:
    """Gives the calls and the results. `operands` has a node for each placeholder.

    Arithmetic on sizes is not among the calls: each size is a symbolic number in the arguments that use it.
    `uncopied` are the operands that look at a NumPy array's memory.
    """
    calls: list[Node] = []

    def results_of(traced: Any, operands: Sequence[Any], block: Origin) -> list[Any]:
        """A `no_grad` or `autocast` block is a graph of its own, which joins the list."""
        values: dict[Any, Any] = {}
        given = iter(operands)
        for step in traced.graph.nodes:
            positional, keywords = torch.fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
            name, example = str(step.target), step.meta.get("val")
            if step.op == "output":
                return list(positional[0])
            if step.op == "placeholder":
                value = next(given)
            elif step.op == "get_attr":
                value = operator.attrgetter(name)(traced)
            elif step.target is operator.getitem and not isinstance(positional[0], Node):
                value = positional[0][positional[1]]
            elif name == "wrap_with_set_grad_enabled":
                is_enabled, inner, *captured = positional
                value = results_of(inner, captured, block._replace(no_grad=not is_enabled))
            elif name == "wrap_with_autocast" and not positional[2]:  # It turns autocast off.
                value = results_of(positional[4], positional[5:], block._replace(no_autocast=True))
            elif name == "aten.lift_fresh_copy.default" and positional[0] in uncopied:
                value = positional[0]  # `from_numpy` makes no copy.
            elif _is_a_size(example) and (
                _READS_A_SIZE.match(name) or not any(found_in([positional, [*keywords.values()]], Node))
            ):
                value = example
            else:
                calls.append(value := call_node(step.target, positional, keywords, example))
                layers = step.meta.get("nn_module_stack") or {"": ("", "")}
                value.origin = block._replace(
                    op=str(value),
                    layer=own_name([*layers.values()][-1][0]),
                    line=own_line(_FRAME.findall(step.meta.get("stack_trace") or "")),
                )
            values[step] = value
        raise AssertionError("a traced graph ends with its output")

    return calls, results_of(traced, operands, Origin())


def _is_a_size(example: Any) -> bool:
    """Whether it is a number that depends on no tensor's values."""
    if isinstance(example, SYMBOLS):
        return not free_unbacked_symbols(example)
    return isinstance(example, (int, float))
