"""Leaves the inputs' sizes symbolic in a trace, and finds the sizes for which that trace is right."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from scheduler.frontends.graph import found_in

_STANDS_FOR = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_KNOW_SYMBOLS = {*sys.stdlib_module_names, "torch", "sympy", "scheduler"}


def free_axes(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """For `torch.export`, which always fixes sizes of 0 and 1, and may fix any other."""
    return [{axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size > 1} for x in tensors]


def equate_sizes(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> None:
    """Gives the two the same symbols."""
    for a, b in zip(first, second, strict=True):
        for own, other in zip((*a.shape, *a.stride()), (*b.shape, *b.stride()), strict=True):
            bool(own == other)  # A comparison that has been looked at becomes a condition of the trace.


class SymbolsAsNumbers(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """In the user's code `isinstance(x.shape[0], int)` is then true, as it is in a real call."""

    def __enter__(self) -> Any:
        _disguise(True)
        return super().__enter__()

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        _disguise(False)

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        _disguise(False)  # It would only slow PyTorch's own code down.
        try:
            return function(*arguments, **(keywords or {}))
        finally:
            _disguise(True)


def _disguise(is_on: bool) -> None:
    for kind in _STANDS_FOR:
        kind.__getattribute__ = _attribute if is_on else object.__getattribute__


def _attribute(symbol: Any, name: str) -> Any:
    if name == "__class__":  # `isinstance` asks for this before it gives False.
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == "abc":
            caller = caller.f_back or caller
        if str(caller.f_globals.get("__name__")).partition(".")[0] not in _KNOW_SYMBOLS:
            return _STANDS_FOR.get(type(symbol), type(symbol))
    return object.__getattribute__(symbol, name)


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
