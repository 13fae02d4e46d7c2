"""Leaves the inputs' sizes symbolic in a trace, and finds the sizes for which that trace is right."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from scheduler.frontends.graph import found_in

_STANDS_FOR = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_KNOW_SYMBOLS = {*sys.stdlib_module_names, "torch", "sympy", "scheduler"}


def free_axes(tensors: Sequence[torch.Tensor]) -> list[dict[int, Any]]:
    """For `torch.export`, which always fixes sizes of 0 and 1, and may fix any other."""
    return [{axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size > 1} for x in tensors]


def equate_sizes(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> None:
    """Gives the two the same symbols."""
    for a, b in zip(first, second, strict=True):
        for own, other in zip((*a.shape, *a.stride()), (*b.shape, *b.stride()), strict=True):
            bool(own == other)  # A comparison that has been looked at becomes a condition of the trace.


@contextmanager
def symbols_as_numbers() -> Iterator[None]:
    """In the user's code `isinstance(x.shape[0], int)` is then true, as it is in a real call."""

    def attribute(symbol: Any, name: str) -> Any:
        if name == "__class__":  # `isinstance` asks for this before it gives False.
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__") == "abc":
                caller = caller.f_back or caller
            if str(caller.f_globals.get("__name__")).partition(".")[0] not in _KNOW_SYMBOLS:
                return _STANDS_FOR.get(type(symbol), type(symbol))
        return object.__getattribute__(symbol, name)

    with ExitStack() as patches:
        for kind in _STANDS_FOR:
            patches.enter_context(patch.object(kind, "__getattribute__", attribute))
        yield


def conditions_on(examples: Sequence[Any]) -> list[Any]:
    """All that PyTorch assumed of these inputs' sizes, in the order in which it is safe to test."""
    numbers = [(x.shape, x.stride()) for x in examples]
    if (symbol := next(found_in(numbers, torch.SymInt), None)) is None:
        return []
    known, conditions = symbol.node.shape_env, []
    for each, bounds in known.var_to_range.items():
        conditions += [each >= bounds.lower] if bounds.lower.is_Integer else []
        conditions += [each <= bounds.upper] if bounds.upper.is_Integer else []
    conditions += [guard.expr for guard in known.guards]
    conditions += [each.expr for deferred in known.deferred_runtime_asserts.values() for each in deferred]
    return [*dict.fromkeys(map(known.replace, conditions))]
