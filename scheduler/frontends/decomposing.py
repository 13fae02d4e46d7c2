"""Writes one call as calls of simpler ops, by running a decomposition on tensors that have no values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from scheduler.frontends.aten import DECOMPOSITIONS, RULES, find
from scheduler.frontends.graph import Node, call_node, plain_overload, storage_of

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Their gradient is 0 at the margin, but their decompositions clamp, which before PyTorch 2.14 passes it on.
_HINGES = {"aten.multi_margin_loss", "aten.multilabel_margin_loss_forward"}
LITERAL = "literal"  # The op of a node that is a tensor with known values, which is its example.


def decompositions_of(node: Node) -> Iterator[Callable[..., Any]]:
    """Best first. Each takes the node's arguments in order, and may decline with `NotImplemented`."""
    if own := find(DECOMPOSITIONS, node):
        yield own
    function = node.function and not node.has_out and plain_overload(node.op, node.function)
    if not function:
        return
    # Eager PyTorch runs this one too, so its gradient is PyTorch's.
    if torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE):
        yield partial(_by_schema, function, partial(function._op_dk, _COMPOSITE))
    elif theirs := decomposition_table.get(function) or getattr(function, "impl_aten", None):  # Of a prim.
        yield partial(_by_schema, function, theirs)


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
    is_aten = node.op.startswith("aten.") and torch.Tag.nondeterministic_seeded not in node.function.tags
    return is_aten and isinstance(node.example, torch.Tensor) and not any(node.operands())


def evaluated(node: Node) -> torch.Tensor:
    arguments = tree_map_only(torch.device, lambda _: torch.device("cpu"), node.arguments)
    return _by_schema(node.function, node.function, *arguments).to(node.example.dtype)


def decomposed(node: Node, decomposition: Callable[..., Any]) -> tuple[list[Node], Any]:
    """The calls that it makes, and its results, with a node for each tensor."""
    recorder, examples = (
        _Recorder(node),
        tree_leaves([node.example, *(each.example for each in node.operands())]),
    )
    arguments = tree_map_only(Node, lambda each: each.example, node.arguments)
    arguments = [
        list(each) if isinstance(each, list) else each for each in arguments
    ]  # A traced one is frozen.
    fake_mode = next((each.fake_mode for each in examples if isinstance(each, FakeTensor)), nullcontext())
    try:
        # With no autograd, ops such as linear reach the recorder whole, and so find their rules.
        with torch.inference_mode(), fake_mode, recorder:
            results = decomposition(*arguments)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if "DataDependent" in type(error).__name__:
            cause = "what it does depends on a tensor's values"
        raise ValueError(cause or "PyTorch cannot decompose this form of it") from error
    for call in recorder.calls if node.op in _HINGES else ():
        if call.op == "aten.clamp_min":
            call.op, call.function, call.arguments = (
                "aten.relu",
                torch.ops.aten.relu.default,
                call.arguments[:1],
            )
    return recorder.calls, recorder.as_nodes(results)


def _by_schema(function: Any, body: Callable[..., Any], *arguments: Any) -> Any:
    """Default keywords are left out, since a schema gives types and layouts as bare numbers."""
    pairs = list(zip(function._schema.arguments, arguments, strict=True))
    keywords = {
        each.name: value
        for each, value in pairs
        if each.kwarg_only and not (type(value) is type(each.default_value) and value == each.default_value)
    }
    return body(*(value for each, value in pairs if not each.kwarg_only), **keywords)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, outer: Node) -> None:
        super().__init__()
        self.calls: list[Node] = []
        self._nodes = {id(each.example): each for each in outer.operands()}
        self._alive: list[torch.Tensor] = []  # So that no `id` is used twice.

    def as_nodes(self, tensors: Any) -> Any:
        return tree_map_only(torch.Tensor, self._node_of, tensors)

    def _node_of(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            if isinstance(tensor, FakeTensor):
                raise ValueError("PyTorch's decomposition makes a tensor that cannot be traced")
            self._add(Node(LITERAL, example=tensor, memory=storage_of(tensor)))
        return self._nodes[id(tensor)]

    def _add(self, node: Node) -> None:
        self.calls.append(node)
        self._alive.append(node.example)
        self._nodes[id(node.example)] = node
        for index, part in enumerate(node.example) if isinstance(node.example, (list, tuple)) else ():
            if isinstance(part, torch.Tensor):
                self._add(Node("getitem", "", [node, index], part, node.memory_of(part)))

    def __torch_dispatch__(
        self,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        given, named = self.as_nodes((list(arguments), dict(keywords or {})))
        if torch.Tag.inplace_view in function.tags:  # The tensor is about to get another shape.
            for node in self.calls:
                node.example = (
                    torch.ops.aten.alias(node.example) if node.example is arguments[0] else node.example
                )
        result = function(*arguments, **keywords or {})
        if not isinstance(result, (int, float, torch.device, torch.layout, torch.Size)):
            self._add(call_node(function, given, named, result))
        return result
