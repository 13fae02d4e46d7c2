"""Runs PyTorch's code on tensors that have no values, and notes the ops that it calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from scheduler.frontends.graph import LITERAL, Node, call_node, swapped
from scheduler.frontends.refusals import first_line


def by_schema(function: Any, body: Callable[..., Any], *arguments: Any) -> Any:
    """Default keywords are left out, since a schema gives types and layouts as bare numbers."""
    pairs = list(zip(function._schema.arguments, arguments, strict=True))
    keywords = {
        each.name: value
        for each, value in pairs
        if each.kwarg_only and not (type(value) is type(each.default_value) and value == each.default_value)
    }
    return body(*(value for each, value in pairs if not each.kwarg_only), **keywords)


def fake_mode_of(nodes: Iterable[Node]) -> Any:
    examples = (each for node in nodes for each in tree_leaves(node.example))
    return next((each.fake_mode for each in examples if isinstance(each, FakeTensor)), nullcontext())


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self.calls: list[Node] = []
        self._fake_mode = fake_mode
        self._nodes: dict[int, tuple[Node, Any]] = {}  # With the tensor, so that no `id` is used twice.

    @contextmanager
    def recording(self) -> Iterator[None]:
        """What PyTorch raises becomes a `ValueError` that gives the reason for a refusal."""
        try:
            with torch.no_grad(), self._fake_mode, self:
                yield
        except Exception as error:
            cause = first_line(error)
            if "DataDependent" in type(error).__name__:
                cause = "what it does depends on a tensor's values"
            raise ValueError(cause or "PyTorch cannot decompose this form of it") from error

    def know(self, tensor: Any, node: Node) -> None:
        self._nodes[id(tensor)] = node, tensor

    def as_nodes(self, tensors: Any) -> Any:
        return tree_map_only(torch.Tensor, self.node_of, tensors)

    def node_of(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            if isinstance(tensor, FakeTensor):
                raise ValueError("PyTorch's decomposition makes a tensor that cannot be traced")
            self.add(Node(LITERAL, example=tensor))
        return self._nodes[id(tensor)][0]

    def run(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return function(*arguments, **keywords)

    def add(self, node: Node) -> None:
        self.calls.append(node)
        self.know(node.example, node)
        for index, part in enumerate(node.example) if isinstance(node.example, (list, tuple)) else ():
            if isinstance(part, torch.Tensor):
                self.add(Node("getitem", "", [node, index], part))

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.ops.prim.device.default:
            return function(*arguments)
        given = swapped(arguments, torch.Tensor, self.node_of)
        named = {name: swapped(each, torch.Tensor, self.node_of) for name, each in (keywords or {}).items()}
        if torch.Tag.inplace_view in function.tags:  # The tensor is about to get another shape.
            for node in self.calls:
                node.example = (
                    torch.ops.aten.alias(node.example) if node.example is arguments[0] else node.example
                )
        result = self.run(function, arguments, keywords or {})
        if not isinstance(result, (int, float, torch.device, torch.layout, torch.Size)):
            self.add(call_node(function, given, named, result))
        return result
