"""A traced module as a flat list of calls, and the report of what in it cannot be imported."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# The state that an imported program may have beside its module's and each parameter's moments.
RATE, STEP, GRADIENTS, RANDOM_KEY = OWN_STATE = "lr", "step", "gradients", "random_key"


class Refusal(NamedTuple):
    op: str
    place: str
    reason: str = ""


@dataclass(eq=False)
class Node:
    """`arguments` follow the op's schema, with its defaults filled in and a node for each tensor."""

    op: str  # Such as "aten.add". The form that works in place has the same name.
    overload: str = ""
    arguments: list[Any] = field(default_factory=list)
    example: Any = None  # A tensor with no values, or a sequence of them.
    memory: Hashable = None  # The same for tensors that PyTorch keeps in one storage.
    is_in_place: bool = False
    no_grad: Hashable = None  # The same for the calls of one `no_grad` block.
    layer: str = ""
    line: str = ""
    function: Any = None  # PyTorch's overload, if it is one of its ops.

    @property
    def has_out(self) -> bool:
        return self.function is not None and any(each.is_out for each in self.function._schema.arguments)

    def operands(self) -> Iterator[Node]:
        for argument in self.arguments:
            items = argument if isinstance(argument, (list, tuple)) else [argument]
            yield from (item for item in items if isinstance(item, Node))

    def refused(self, reason: str = "") -> Refusal:
        place = " at ".join(filter(None, (self.layer or "the module itself", self.line)))
        return Refusal(str(self), place, reason)

    def __str__(self) -> str:
        return self.op + "_" * self.is_in_place + " with out=" * self.has_out

    def memory_of(self, result: Any) -> Hashable:
        """Of one of its results: an operand's, if it is a view of that."""
        if self.op == "getitem":
            return self.arguments[0].memory_of(result)  # type: ignore[no-any-return]
        own = storage_of(result)
        return next((each.memory for each in self.operands() if storage_of(each.example) == own), own)


def call_node(function: Any, positional: Sequence[Any], keywords: Mapping[str, Any], example: Any) -> Node:
    node = Node(getattr(function, "__name__", str(function)), "", list(positional), example)
    schema = getattr(function, "_schema", None)
    if schema is not None:
        node.op, node.overload = schema.name.replace("::", "."), schema.overload_name or "default"
        node.function = function
        node.arguments += [
            keywords.get(each.name, each.default_value) for each in schema.arguments[len(positional) :]
        ]
    # The parts of a split share their memory.
    node.memory = node.memory_of(example[0] if isinstance(example, (list, tuple)) and example else example)
    target = positional[0] if positional else None
    if schema is None or not isinstance(target, Node):
        return node
    # Dropout that drops nothing returns its input, though some versions of PyTorch trace it as a copy.
    if re.fullmatch(r"aten\.(feature_)?(alpha_)?dropout", node.op) and not all(node.arguments[1:]):
        node.memory = target.memory
    node.op = re.sub(r"__i(and|or|xor)__", r"bitwise_\1_", node.op)
    node.op = re.sub(r"__i([lr]shift)__", r"__\1___", node.op)
    # After `as_strided_`, autograd gives the tensor's older views another gradient. So that keeps its name.
    if node.op.endswith("_") and not re.search(r"[a-z]__$|as_strided_$", node.op):
        is_in_place = torch.Tag.inplace_view not in function.tags  # t_, say, changes only strides.
        if is_in_place or target.op not in ("parameter", "buffer", "attribute"):
            node.op, node.is_in_place, node.memory = node.op[:-1], is_in_place, target.memory
    return node


@cache
def plain_overload(op: str, function: Any) -> Any:
    """The overload of `op` that does what `function` does, but neither in place nor to an `out`."""

    def types(overload: Any, with_out: bool = True) -> list[str]:
        return [str(each.type) for each in overload._schema.arguments if with_out or not each.is_out]

    wanted = types(function, with_out=False)
    if function._schema.name.replace("::", ".") == op and wanted == types(function):
        return function
    packet = getattr(torch.ops.aten, op.removeprefix("aten."), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    known = (each for each in overloads if torch._C._dispatch_has_kernel(each.name()))
    return next((each for each in known if types(each) == types(each, False) == wanted), None)


def without_out(node: Node) -> list[Node]:
    """A call with `out=` becomes a plain one and a copy, unless `out` would change its shape or type."""
    plain = node.has_out and isinstance(node.example, torch.Tensor) and plain_overload(node.op, node.function)
    if not plain or any(each.example.dtype != node.example.dtype for each in node.operands()):
        return [node]
    *arguments, out = node.arguments
    if out.example.shape != node.example.shape:
        return [node]
    overload = plain._schema.overload_name or "default"
    value = replace(node, overload=overload, arguments=arguments, function=plain, memory=object())
    copy = {"op": "aten.copy", "overload": "default", "function": torch.ops.aten.copy.default}
    return [value, replace(node, **copy, arguments=[out, value, False], memory=out.memory, is_in_place=True)]


def storage_of(example: Any) -> Hashable:
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return StorageWeakRef(example.untyped_storage()).cdata if is_dense else object()


class Source(NamedTuple):
    """A tensor that the module reads. An attribute is one that it has not registered."""

    kind: Literal["input", "parameter", "buffer", "attribute", "literal"]
    name: str
    tensor: Any


@dataclass
class Graph:
    sources: dict[Node, Source]
    calls: list[Node]
    results: list[Node]
    refusals: list[Refusal]
    reached: set[str] = field(default_factory=set)  # In training, the parameters that get a gradient.


def own_line(frames: Iterable[tuple[str, object]]) -> str:
    """The innermost that is not PyTorch's."""
    own = [f"{os.path.basename(path)}:{line}" for path, line in frames if not path.startswith(_TORCH_FOLDER)]
    return own[-1] if own else ""


def refusal_error(refusals: list[Refusal]) -> ValueError:
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for op, place, reason in refusals:
        places[f"{op} ({reason})" if reason else op][place] = None
    lines = (f"  {what}, in {'; '.join(found)}" for what, found in places.items())
    return ValueError("\n".join(["from_torch: the module cannot be imported, because of:", *lines]))
