"""The commands for one call: by its rule, or else by the calls that it decomposes into."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from scheduler.frontends.aten import RULES, Call, Missing, find
from scheduler.frontends.decomposing import LITERAL, decomposed, decompositions_of, evaluated, is_known_now
from scheduler.frontends.graph import Node
from scheduler.frontends.writes import Writes
from scheduler.ir import View
from scheduler.program import Program


class NoRule(ValueError):
    """Names an op that has neither a rule nor a decomposition that leads to rules."""


def has_fixed_shape(example: Any) -> bool:
    return all(type(size) is int for size in getattr(example, "shape", ()))


def _form_of(node: Node) -> Hashable:
    arguments = tree_map_only(Node, lambda each: each.example, node.arguments)
    return node.function, repr(arguments)


@dataclass(frozen=True)
class Lowering:
    p: Program
    uniform: Callable[[int], View]
    writes: Writes  # Of the list that the call is in: the module's, or a decomposition's.
    values: dict[Node, Any]
    callers: tuple[Hashable, ...] = ()  # The forms of the calls that are being decomposed.

    def value_of(self, node: Node) -> Any:
        result = self._computed(node)
        if node in self.writes.calls:
            return self.p.copy(self._like(node.example, result), out=self.values[node.arguments[0]])
        if not isinstance(result, (list, tuple)):
            return self._aliased(node, node.memory, self._like(node.example, result))
        pairs = zip(node.example, result, strict=True)
        return [self._aliased(node, node.memory_of(each), self._like(each, part)) for each, part in pairs]

    def _computed(self, node: Node) -> Any:
        if node.op == LITERAL:
            return self.p.constant(node.example)
        if any(isinstance(each, torch.Generator) for each in node.arguments):
            raise ValueError("it has its own generator")
        if not all(map(has_fixed_shape, tree_leaves(node.example))):
            raise ValueError("the shape of its result depends on a tensor's values")
        for operand in node.operands():
            if isinstance(missing := self.values[operand], Missing):
                raise ValueError(missing.reason)
        if rule := find(RULES, node):
            call = Call(self.p, node.example, self.uniform, self.writes.used[node])
            result = rule(call, *tree_map_only(Node, self.values.__getitem__, node.arguments))
            if result is not NotImplemented:
                return result
        if is_known_now(node):
            return self.p.constant(evaluated(node))
        # An op may call itself on simpler arguments, but decompositions can also go round in a circle.
        for decomposition in decompositions_of(node) if _form_of(node) not in self.callers else ():
            calls, results = decomposed(node, decomposition)
            if results is not NotImplemented:
                return self._by_parts(node, calls, results)
        raise NoRule(node)

    def _by_parts(self, node: Node, calls: list[Node], results: Any) -> Any:
        values = {each: self.values[each] for each in node.operands()}
        writes = Writes(values, calls, [each for each in tree_leaves(results) if isinstance(each, Node)])
        if any(each.memory in writes.memory for each in values):
            raise ValueError("it changes one of its operands")
        inner = replace(self, writes=writes, values=values, callers=(*self.callers, _form_of(node)))
        for call in calls:
            try:
                values[call] = inner.value_of(call)
            except NoRule as error:  # Users do not know the prims, which are named after ops anyway.
                raise (NoRule(node) if str(error).startswith("prims.") else error) from None
        return tree_map_only(Node, values.__getitem__, results)

    def _like(self, example: Any, result: Any) -> Any:
        """Gives the result PyTorch's type."""
        if not isinstance(result, View) or example is None:
            return result
        call = Call(self.p, example, self.uniform)
        if example.layout != torch.strided:
            raise ValueError("its result is sparse")
        if result.shape != call.shape:
            raise ValueError(f"this form of it would give {result.shape}, and not {call.shape}")
        return call.typed(result)

    def _aliased(self, node: Node, memory: Hashable, result: Any) -> Any:
        """Has the result share its operands' memory just where PyTorch does, if a later write would show."""
        if not isinstance(result, View) or node.op == "getitem":
            return result
        is_written = self.writes.is_written_after(node, memory)
        for operand in node.operands():
            is_shared = self.values[operand].buffer is result.buffer
            if operand.memory == memory and is_written and not (is_shared or node.is_in_place):
                raise ValueError("its result is a view of a tensor that is changed in place")
            is_either_written = is_written or self.writes.is_written_after(node, operand.memory)
            if operand.memory != memory and is_shared and is_either_written:
                return self.p.copy(result)
        return self.p.copy(result) if is_written and result.buffer.is_read_only else result
