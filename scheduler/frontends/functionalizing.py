"""Turns calls that write in place, and `no_grad` blocks, into calls that only give new values.

Functionalization knows nothing of gradients. So here a detached tensor is not a view but a twin, with a
base of its own, and a write to either of the two is repeated on the other.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from scheduler.frontends.aliasing import Aliases, Tensor
from scheduler.frontends.aten import DECOMPOSITIONS, RULES, find
from scheduler.frontends.graph import AFTER, REFUSED, Node, Origin, call_node, found_in, needed_for, swapped
from scheduler.frontends.recording import fake_mode_of
from scheduler.frontends.refusals import Refusal

_aten = torch.ops.aten
_NORMS = re.compile(r"aten\.(batch_norm|instance_norm|native_batch_norm|_native_batch_norm_legit)")
_STATISTICS, _UPDATES_THEM = slice(3, 5), 5  # Among those ops' arguments.
_PASSES_NO_GRADIENT = re.compile(rf"aten\.(detach|\w+_like|new_\w+)|{AFTER}")
_OTHER_GRADIENTS = ("aten.as_strided_", "aten.as_strided_scatter")


def is_write(node: Node) -> bool:
    """The norms' schemas do not say when they update running statistics."""
    if _NORMS.fullmatch(node.op) and node.overload != "no_stats":
        return bool(node.arguments[_UPDATES_THEM] and any(node.arguments[_STATISTICS]))
    return node.function is not None and node.schema.is_mutable


def _is_view_op(node: Node) -> bool:
    return any(each.alias_info for each in node.schema.returns)


def _may_give_a_view(node: Node) -> bool:
    """An op that calls others may do so whatever its schema says, as dropout and einsum do."""
    is_arithmetic = len([*node.operands()]) > 1 and (find(RULES, node) or find(DECOMPOSITIONS, node))
    return node.function is not None and (_is_view_op(node) or (node.is_composite and not is_arithmetic))


def near_writes(calls: Sequence[Node]) -> set[Node]:
    """The values that may share memory with one that is written. Following a view is slow."""
    pending = [each for call in calls if is_write(call) for each in _written_by(call)]
    neighbours = defaultdict(list)
    for call in calls if pending else ():
        is_joined = call.op == "getitem" or _may_give_a_view(call)
        for operand in _written_by(call) if is_write(call) else call.operands() if is_joined else ():
            neighbours[call].append(operand)
            neighbours[operand].append(call)
    found = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours[node]
    return found


def _written_by(call: Node) -> Iterator[Node]:
    """`set_` also makes its first operand a view of another."""
    if _NORMS.fullmatch(call.op):
        return found_in(call.arguments[_STATISTICS], Node)
    pairs = zip(call.schema.arguments, call.arguments, strict=True)
    is_restrided = call.has_tag(torch.Tag.inplace_view)
    return found_in([value for each, value in pairs if each.alias_info or is_restrided], Node)


class Functionalizer:
    """Takes a trace's calls in order. With `follows_views` false, none of them may write.

    It may instead be the calls whose views matter, as `near_writes` gives them.
    """

    def __init__(
        self, sources: Collection[Node], fake_mode: Any, follows_views: bool | set[Node] = True
    ) -> None:
        self.tracked: set[Node] = set()  # The values that depend on a trained parameter, for autograd.
        self._aliases, self._follows_views = Aliases(fake_mode), follows_views
        self._tensors: dict[Node, Any] = {each: Tensor(each) for each in sources}
        self._traced: set[Node] = set()  # These stay even if nothing reads them, so that each is examined.
        self._origin, self._noted = Origin(), 0
        self._twins: dict[Tensor, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # By the first's base.
        self._unseen: set[Node] = set()  # Values that autograd takes for the ones that they replaced.
        self._under_no_grad: dict[Tensor, Tensor] = {}

    def add(self, node: Node) -> None:
        self._origin = node.origin
        arguments = swapped(node.arguments, Node, self._tensors.__getitem__)
        try:
            self._tensors[node] = self._result_of(node, arguments)
        except ValueError as error:
            self._tensors[node] = self._kept(Node(REFUSED, example=node.example), [str(error)])
        self._note_new_calls()

    def value_of(self, node: Node) -> Node:
        """What a source, or a call's result, holds by now."""
        return self._value(self._tensors[node])

    def overwrite(self, source: Node, value: Node) -> None:
        self._write(self._tensors[source], value)

    def calls_for(self, ends: Iterable[Node]) -> list[Node]:
        needed = needed_for([*ends, *self._traced], self._aliases.calls)
        return [each for each in self._aliases.calls if each in needed]

    def refusals_for(self, differentiated: Iterable[Node]) -> Iterator[Refusal]:
        """The changes that autograd does not see, and that a gradient of those values would go through."""
        reached = self.tracked.intersection(differentiated)
        for node in (each for each in reversed(self._aliases.calls) if each in reached):
            reached.update(self.tracked.intersection(node.values_read()))
            if node in self._unseen:
                yield node.origin.refused(
                    "under no_grad or through detach, it changes a tensor that has a gradient"
                )

    def _result_of(self, node: Node, arguments: list[Any]) -> Any:
        if node.op == "getitem" and isinstance(arguments[0], list):
            return arguments[0][arguments[1]]
        if node.op in ("aten.detach", "aten.detach_"):
            return self._twin_of(arguments[0])
        given = swapped(arguments, Tensor, self._without_gradient) if node.origin.no_grad else arguments
        if node.op in _OTHER_GRADIENTS and self._is_tracked(given[0]):
            raise ValueError("PyTorch gives its first operand another gradient than its result implies")
        if node.has_tag(torch.Tag.inplace_view):
            result = self._restrided(node, arguments)
        elif is_write(node):
            result = (self._norm if _NORMS.fullmatch(node.op) else self._in_place)(node, given)
        elif (self._follows(node) or node.origin.no_grad) and _may_give_a_view(node):
            result = self._viewed(node, given)
        else:
            result = self._kept(node, given)
        # An op that returns its very operand, as `to` may, leaves it its gradient even under no_grad.
        originals = dict(zip(found_in(given, Tensor), found_in(arguments, Tensor), strict=True))
        return swapped(result, Tensor, lambda each: originals.get(each, each))

    def _follows(self, node: Node) -> bool:
        return node in self._follows_views if isinstance(self._follows_views, set) else self._follows_views

    def _kept(self, node: Node, arguments: Sequence[Any]) -> Any:
        """The call as it was traced, on the values that its operands now have."""
        call = replace(node, arguments=swapped(arguments, Tensor, self._value))
        self._aliases.calls.append(call)
        self._traced.add(call)
        if not isinstance(call.example, (list, tuple)):
            return Tensor(call)
        parts = [Node("getitem", "", [call, index], each) for index, each in enumerate(call.example)]
        self._aliases.calls += parts
        return list(map(Tensor, parts))

    def _viewed(self, node: Node, arguments: list[Any]) -> Any:
        try:
            result = self._aliases.run_call(node.function, arguments)
        except ValueError:
            if _is_view_op(node) and self._follows(node):
                raise
            return self._kept(node, arguments)  # It cannot be decomposed, so only a rule can take it.
        operands = {*found_in(arguments, Tensor)}
        has_view = any(each.viewed or each in operands for each in found_in([result], Tensor))
        return result if has_view else self._kept(node, arguments)

    def _restrided(self, node: Node, arguments: list[Any]) -> Any:
        result = self._aliases.run_call(node.function, arguments)
        if node.origin.no_grad and self._is_tracked(arguments[0]):
            self._unseen.add(self._value(result))
        return result

    def _in_place(self, node: Node, arguments: list[Any]) -> Any:
        """It runs on stand-ins that share no memory, so that it reads all its operands before it writes."""
        spares = {each: Tensor(self._value(each)) for each in found_in(arguments, Tensor)}
        result = self._aliases.run_call(node.function, swapped(arguments, Tensor, spares.__getitem__))
        values = {target: self._value(spare) for target, spare in spares.items()}
        for target, value in values.items():
            old = spares[target].first_value
            if value is old:
                continue
            if "out=" in str(node) and value.op == "aten._to_copy":
                raise ValueError("its out has another type than its result")
            if value.example.shape == old.example.shape:
                self._traced.add(value)
                self._write(target, value)
            elif old.example.numel() or target.viewed:
                raise ValueError("its out has another shape than its result")
            else:  # An empty `out` is resized. Later calls read this call's result.
                del spares[target]
        originals = {spare: target for target, spare in spares.items()}
        return swapped(result, Tensor, lambda each: originals.get(each, each))

    def _norm(self, node: Node, arguments: list[Any]) -> Any:
        """Its rule updates the running statistics in place, so it is given copies of them."""
        statistics = [*found_in(arguments[_STATISTICS], Tensor)]
        copies = {each: self._made(_aten.copy.default, *[self._value(each)] * 2) for each in statistics}
        arguments = [*arguments]
        arguments[_STATISTICS] = swapped(arguments[_STATISTICS], Tensor, copies.__getitem__)
        result = self._kept(node, arguments)
        update = next(found_in([result], Tensor)).first_value
        for target, copy in copies.items():
            self._aliases.calls.append(updated := Node(AFTER, "", [copy, update], copy.example))
            self._write(target, updated)
        return result

    def _write(self, target: Tensor, value: Node, twinned_with: Tensor | None = None) -> None:
        self._aliases.write(target, value)
        for own, twin in self._twins[target.base]:
            if twin.base is twinned_with:
                continue
            repeated = self._detached(own)
            if self._is_tracked(twin.base):
                self._unseen.add(repeated := self._made(_aten.alias.default, repeated))
                self.tracked.add(repeated)
            self._write(twin, repeated, target.base)

    def _twin_of(self, tensor: Tensor) -> Tensor:
        twin = Tensor(self._detached(tensor), is_invertible=tensor.is_invertible)
        self._twins[tensor.base].append((tensor, twin))
        self._twins[twin].append((twin, tensor))
        return twin

    def _without_gradient(self, tensor: Tensor) -> Tensor:
        if tensor not in self._under_no_grad and self._is_tracked(tensor):
            self._under_no_grad[tensor] = self._twin_of(tensor)
        return self._under_no_grad.get(tensor, tensor)

    def _detached(self, tensor: Tensor) -> Node:
        value = self._value(tensor)
        return self._made(_aten.detach.default, value) if value in self.tracked else value

    def _made(self, function: Any, *operands: Node) -> Node:
        """A call whose result is like its first operand. A recorder tells nodes apart by their examples."""
        node = call_node(function, operands, {}, operands[0].example.detach())
        self._aliases.calls.append(node)
        return node

    def _is_tracked(self, tensor: Tensor) -> bool:
        return self._value(tensor) in self.tracked

    def _value(self, tensor: Tensor) -> Node:
        value = self._aliases.value_of(tensor)
        self._note_new_calls()
        return value

    def _note_new_calls(self) -> None:
        for node in self._aliases.calls[self._noted :]:
            node.origin, dtype = self._origin, getattr(node.example, "dtype", torch.float32)
            has_gradient = (dtype.is_floating_point or dtype.is_complex) and not self.tracked.isdisjoint(
                node.operands()
            )
            if has_gradient and not _PASSES_NO_GRADIENT.fullmatch(node.op):
                self.tracked.add(node)
        self._noted = len(self._aliases.calls)


def without_writes(operands: Collection[Node], calls: list[Node], results: Any) -> tuple[list[Node], Any]:
    """For the calls that one call decomposes into, which must leave its operands as they are."""
    if not any(map(is_write, calls)):
        return calls, results
    functionalizer = Functionalizer(operands, fake_mode_of(calls))
    functionalizer.tracked.update(operands)
    for call in calls:
        functionalizer.add(call)
    if any(functionalizer.value_of(each) is not each for each in operands):
        raise ValueError("it changes one of its operands")
    results = swapped(results, Node, functionalizer.value_of)
    for refusal in functionalizer.refusals_for(found_in([results], Node)):
        raise ValueError(refusal.reason)
    return functionalizer.calls_for(found_in([results], Node)), results
