"""Leaves the inputs' sizes symbolic in a trace, and finds the sizes for which that trace is right."""

import dis
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from scheduler.frontends.graph import found_in
from scheduler.inspection.slots import is_installed, names_in

_STANDS_FOR = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_TYPE_NAMES = {each.__name__ for each in _STANDS_FOR.values()}
_KNOW_SYMBOLS, _HELPERS = {"torch", "sympy", "scheduler"}, {*sys.stdlib_module_names, "numpy"}
_UNHASHABLE = "a symbolic size cannot be hashed"


def free_axes(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """For `torch.export`, which always fixes sizes of 0 and 1, and may fix any other."""
    return [{axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size > 1} for x in tensors]


def equate_sizes(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> None:
    """Gives the two the same symbols."""
    for a, b in zip(first, second, strict=True):
        for own, other in zip((*a.shape, *a.stride()), (*b.shape, *b.stride()), strict=True):
            bool(own == other)  # A comparison that has been looked at becomes a condition of the trace.


class SymbolsAsNumbers(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Keeps the user's code from taking another path because a size is a symbol.

    There `isinstance(x.shape[0], int)` is true, and turning a size into text fixes it. Hashing one ends
    the trace, even if the error is caught, since a cache might otherwise keep the symbol.
    """

    def __enter__(self) -> Any:
        self._is_hashed, self._patches = False, ExitStack()
        for kind, plain in _STANDS_FOR.items():
            for name, method in ("__repr__", _text), ("__format__", _text), ("__hash__", self._hash):
                self._patches.enter_context(patch.object(kind, name, _for_users(kind, name, method, plain)))
        _disguise(True)
        return super().__enter__()

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        _disguise(False)
        self._patches.close()
        if self._is_hashed:
            raise TypeError(_UNHASHABLE)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        _disguise(False)  # It would only slow PyTorch's own code down.
        try:
            return function(*arguments, **(keywords or {}))
        finally:
            _disguise(True)

    def _hash(self, symbol: Any, plain: type) -> NoReturn:
        self._is_hashed = True
        raise TypeError(_UNHASHABLE)


def _text(symbol: Any, plain: type, spec: str = "") -> str:
    return format(plain(symbol), spec)


def _for_users(kind: type, name: str, method: Callable[..., Any], plain: type) -> Callable[..., Any]:
    original = getattr(kind, name)

    def either(symbol: Any, *rest: Any) -> Any:
        return method(symbol, plain, *rest) if _is_users(sys._getframe(1)) else original(symbol, *rest)

    return either


def _disguise(is_on: bool) -> None:
    for kind in _STANDS_FOR:
        if is_on:
            kind.__getattribute__ = _attribute
        elif "__getattribute__" in vars(kind):
            del kind.__getattribute__


def _attribute(symbol: Any, name: str) -> Any:
    if name == "__class__" and _is_users(sys._getframe(1)):  # `isinstance` asks for it before it says no.
        return _STANDS_FOR.get(type(symbol), type(symbol))
    return object.__getattribute__(symbol, name)


def _is_users(frame: FrameType) -> bool:
    """The standard library and NumPy act for their caller."""
    while (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in _HELPERS and frame.f_back:
        frame = frame.f_back
    return package not in _KNOW_SYMBOLS


def compares_types(function: object) -> bool:
    """Whether it is the user's own, and may ask `type(n) is int`, to which a symbol cannot say yes."""
    names = set(names_in(function))
    if "type" not in names or names.isdisjoint(_TYPE_NAMES) or is_installed(function):
        return False
    lines, pending = defaultdict(set), [function.__code__]  # type: ignore[attr-defined]
    for code in pending:
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        starts, line = dict(dis.findlinestarts(code)), None
        for step in dis.get_instructions(code):
            line = starts.get(step.offset, line)
            if step.opname == "LOAD_GLOBAL":
                lines[line].add(step.argval)
    return any("type" in each and not each.isdisjoint(_TYPE_NAMES) for each in lines.values())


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
