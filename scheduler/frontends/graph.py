"""A traced module as a flat list of calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from scheduler.frontends.refusals import Refusal

_Kind = TypeVar("_Kind")
SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool  # What a size is while it is left open.
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Ops that are not PyTorch's.
LITERAL = "literal"  # A tensor with known values, which is its example.
REFUSED = "refused"  # A value that cannot be had. Its argument is the reason.
AFTER = "after"  # Its first argument, once its second has updated that.
SWISH = "swish"  # The op of that name, with its two attributes.


class Origin(NamedTuple):
    """The call that the module made. The calls that take its place keep this."""

    op: str = ""
    layer: str = ""
    line: str = ""
    no_grad: bool = False
    no_autocast: bool = False  # It is inside `autocast(enabled=False)`.

    @property
    def place(self) -> str:
        return " at ".join(filter(None, (self.layer or "the module itself", self.line)))

    def refused(self, reason: str = "") -> Refusal:
        return Refusal(self.op, self.place, reason)


@dataclass(eq=False)
class Node:
    """`arguments` follow the op's schema, with its defaults filled in and a node for each tensor."""

    op: str  # Such as "aten.add".
    overload: str = ""
    arguments: list[Any] = field(default_factory=list)
    example: Any = None  # A tensor with no values, or a sequence of them.
    function: Any = None  # PyTorch's overload, if it is one of its ops.
    origin: Origin = field(default_factory=Origin)

    def __repr__(self) -> str:
        return f"<{self}>"

    @property
    def schema(self) -> Any:
        return self.function._schema

    @property
    def is_composite(self) -> bool:
        """Whether eager PyTorch runs it by calling other ops."""
        return bool(self.function) and has_kernel(self.function, COMPOSITE)

    def has_tag(self, tag: Any) -> bool:
        return self.function is not None and tag in self.function.tags

    def operands(self) -> Iterator[Node]:
        return found_in(self.arguments, Node)

    def values_read(self) -> list[Node]:
        """Its operands, but for one that it only overwrites."""
        operands = [*self.operands()]
        return operands[1:] if self.op in ("aten.copy", "aten.fill", "aten.zero") else operands

    def __str__(self) -> str:
        has_out = self.function is not None and any(each.is_out for each in self.schema.arguments)
        return self.op + " with out=" * has_out


def has_kernel(function: Any, key: Any) -> bool:
    name = function.name()
    return bool(
        torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def found_in(arguments: Iterable[Any], kind: type[_Kind]) -> Iterator[_Kind]:
    """Among a call's arguments, some of which are lists."""
    for each in arguments:
        if isinstance(each, (list, tuple)):
            yield from found_in(each, kind)
        elif isinstance(each, kind):
            yield each


def needed_for(
    ends: Iterable[Node], calls: Sequence[Node], reads: Callable[[Node], Iterable[Node]] = Node.operands
) -> set[Node]:
    """The ends, and every value that they depend on. `reads` gives the operands of a call that count."""
    needed = set(ends)
    for call in reversed(calls):
        if call in needed:
            needed.update(reads(call))
    return needed


def swapped(arguments: Any, kind: type[_Kind], swap: Callable[[_Kind], Any]) -> Any:
    if isinstance(arguments, (list, tuple)):
        return [swapped(each, kind, swap) for each in arguments]
    return swap(arguments) if isinstance(arguments, kind) else arguments


def type_of(example: Any) -> str:
    """A tensor's shape and type. It is text, since a size may be a symbol, which cannot be compared."""
    return f"{example.shape} {example.dtype}" if isinstance(example, torch.Tensor) else ""


def call_node(function: Any, positional: Sequence[Any], keywords: Mapping[str, Any], example: Any) -> Node:
    schema = getattr(function, "_schema", None)
    if schema is None:
        return Node(getattr(function, "__name__", str(function)), "", list(positional), example)
    rest = [keywords.get(each.name, each.default_value) for each in schema.arguments[len(positional) :]]
    op, overload = schema.name.replace("::", "."), schema.overload_name or "default"
    return Node(op, overload, [*positional, *rest], example, function)


class Source(NamedTuple):
    """A tensor that the module reads. An attribute is one that it has not registered."""

    kind: Literal["input", "parameter", "buffer", "attribute", "literal"]
    name: str
    tensor: Any

    @property
    def is_registered(self) -> bool:
        return self.kind in ("parameter", "buffer")


@dataclass
class Graph:
    """No call writes in place. `written` has the last value of each source that the module changes."""

    sources: dict[Node, Source] = field(default_factory=dict)
    calls: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # Each result's name, or "" if it is not an output.
    written: dict[Node, Node] = field(default_factory=dict)
    # The optimizer's parameters that get a gradient, if only of 0.
    trained: list[Source] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
