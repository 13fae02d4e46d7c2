"""The large constants that plans hold on one device, so that the next plan there can use an equal one."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from scheduler.ir.values import Digest


@dataclass(frozen=True, eq=False)
class Held:
    """Each plan that uses the memory keeps this alive."""

    digest: Digest  # Of the values before they were packed.
    block: Any
    offset: int
    nbytes: int


class HeldConstants:
    def __init__(self) -> None:
        self._held: WeakKeyDictionary[Held, None] = WeakKeyDictionary()

    def add(self, held: Held) -> None:
        self._held[held] = None

    def by_digest(self) -> dict[Digest, list[Held]]:
        """Those that there are now, though another thread may be adding more."""
        found = defaultdict(list)
        for reference in self._held.keyrefs():
            if held := reference():
                found[held.digest].append(held)
        return dict(found)
