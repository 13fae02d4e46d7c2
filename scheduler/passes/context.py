"""A pass edits a `Timeline`, and gives a `Record` for each change and each refusal."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from pykernels._internal import DType
from scheduler.analysis import Timeline
from scheduler.devices.base import Device, Preparer
from scheduler.ir import Command, Record
from scheduler.ir.geometry import Order

_Option = TypeVar("_Option")


@dataclass
class MemoryPressure:
    """How far the passes that can trade time for memory should go. A budget may raise the level."""

    budget: int | None = None
    level: int = 0
    has_next_level: bool = False  # Some pass had a leaner option than the one that it was given.

    def choose(self, fastest_first: Sequence[_Option]) -> _Option:
        self.has_next_level |= self.level + 1 < len(fastest_first)
        return fastest_first[min(self.level, len(fastest_first) - 1)]


class Recomputation(NamedTuple):
    """The list with some commands repeated, and a record of each."""

    commands: tuple[Command, ...]
    records: tuple[Record, ...]


@dataclass(frozen=True)
class Context:
    """All that a pass may know beyond the command list."""

    device: Device
    prepare: Preparer  # The device's, with its results remembered.
    runs: Callable[[str], bool]  # Whether the options leave a pass, or a part of one, switched on.
    max_inplace_grad_add: int
    fast_math: bool
    saved_dtype: DType | None = None
    # The layout that shared state already has, by name.
    state_orders: Mapping[str, Order] = field(default_factory=dict)
    pressure: MemoryPressure = field(default_factory=MemoryPressure)
    recomputation: Recomputation | None = None  # What meets the memory budget.


Pass: TypeAlias = Callable[[Timeline, Context], Iterable[Record]]


class CannotRewrite(Exception):
    """Ends a pass's work on one place. Its text is the reason that `explain()` shows."""


def first_refusal(conditions: Iterable[Callable[..., str | None]], *arguments: object) -> str | None:
    for condition in conditions:
        if refusal := condition(*arguments):
            return refusal
    return None
