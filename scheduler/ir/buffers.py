"""A buffer: memory that a program names, with no address yet."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scheduler.ir.geometry import Order, Placement, Shape
from scheduler.ir.values import LEAST_SHARED, Digest, Origin, digest_of

if TYPE_CHECKING:
    from scheduler.ir.builder import Builder

ALIGNMENT = 256  # Of each buffer that a plan places.

Role: TypeAlias = Literal["input", "output", "constant", "state", "temporary", "workspace"]
Scope: TypeAlias = tuple[int, ...]  # The numbers of the loops around something, outermost first.


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    role: Role = "temporary"
    scope: Scope = ()  # It holds nothing from one round of these loops to the next.
    contiguous: bool = False
    donated: bool = False
    order: Order | None = None  # Chosen by layout. Until then, views are reasoned about in C order.
    initial: NDArray[Any] | None = field(default=None, repr=False)
    origin: Origin | None = field(default=None, repr=False)  # Of a constant that a pass made from another.
    program: Builder | None = field(default=None, repr=False)  # Where operators on its views add commands.

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def axes(self) -> Order:
        """In the order of memory, outermost first."""
        return self.order or tuple(range(len(self.shape)))

    @cached_property
    def placement(self) -> Placement:
        return Placement.dense(self.shape, self.order)

    @cached_property
    def digest(self) -> Digest:
        """Of `initial`, which it outlasts."""
        assert self.initial is not None
        return digest_of(self.initial)

    def rename(self, name: str) -> None:
        """For a temporary that has just been made."""
        object.__setattr__(self, "name", name)

    def detach(self) -> None:
        """For a buffer of a program that will not be used again."""
        object.__setattr__(self, "program", None)

    def forget_initial(self) -> None:
        """Once a plan holds the values. A program's own buffers keep theirs, and so do small ones."""
        if self.program is None and self.initial is not None and self.nbytes >= LEAST_SHARED:
            self.digest  # noqa: B018
            object.__setattr__(self, "initial", None)

    def leave_program(self) -> None:
        """For one whose program will not be used again."""
        object.__setattr__(self, "program", None)
        object.__setattr__(self, "initial", None)

    @property
    def is_read_only(self) -> bool:
        return self.role == "constant" or (self.role == "input" and not self.donated)

    @property
    def is_filled_before_run(self) -> bool:
        return self.role in ("input", "constant", "state")

    @property
    def is_needed_after_run(self) -> bool:
        return self.is_read_only or self.role in ("state", "output")


def encloses(outer: Scope, inner: Scope) -> bool:
    return inner[: len(outer)] == outer
