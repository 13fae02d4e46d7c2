"""The options that steer `compile`, once they are checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from scheduler.literals import as_integer

_OPTIONAL = ("specialize", "simplify", "fuse", "addto", "reorder", "merge", "pack", "graph")
_PARTS = ("merge.left", "merge.right", "merge.assignments", "merge.in_place")
_NAMES = (*_OPTIONAL, "layout", *_PARTS)
_RESERVED = ("recompute",)  # It never runs, so disabling it is harmless.


@dataclass(frozen=True)
class Options:
    optimize: bool
    disable: tuple[str, ...]
    max_inplace_grad_add: int
    tune: bool

    def runs(self, name: str) -> bool:
        return name not in self.disable and (self.optimize or name not in _OPTIONAL)


def checked_options(
    optimize: bool, disable: str | Iterable[str], max_inplace_grad_add: int, tune: bool
) -> Options:
    max_terms = as_integer("compile", "max_inplace_grad_add", max_inplace_grad_add)
    if max_terms < 0:
        raise ValueError(f"compile: max_inplace_grad_add is {max_terms}, but may not be negative")
    if not isinstance(disable, Iterable):
        raise TypeError(f"compile: disable is {disable!r}, but must be a list of the names of passes")
    names = [disable] if isinstance(disable, str) else list(disable)
    for name in names:
        if name not in _NAMES + _RESERVED:
            raise ValueError(f"compile: disable has {name!r}, but the passes are {', '.join(_NAMES)}")
    return Options(bool(optimize), tuple(sorted(set(names))), max_terms, bool(tune))
