"""A traced module as a flat list of calls, and the report of what in it cannot be imported."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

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

    def operands(self) -> Iterator[Node]:
        for argument in self.arguments:
            items = argument if isinstance(argument, (list, tuple)) else [argument]
            yield from (item for item in items if isinstance(item, Node))

    def refused(self, reason: str = "") -> Refusal:
        place = " at ".join(filter(None, (self.layer or "the module itself", self.line)))
        return Refusal(
            self.op + "_" * self.is_in_place + " with out=" * self.overload.endswith("out"), place, reason
        )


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
