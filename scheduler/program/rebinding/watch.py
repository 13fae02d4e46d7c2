"""Compares the user's variables before and after a loop's body, and warns of values that a round loses."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from types import FrameType, FunctionType
from typing import Any

import numpy as np

from scheduler.inspection import warn
from scheduler.inspection.slots import is_a
from scheduler.ir import Command, View
from scheduler.ir.regions import covers, is_same, overlaps
from scheduler.program.rebinding.bytecode import ANY_ITEM, Key, Mention, mentions
from scheduler.program.rebinding.variables import Snapshot, Variable
from scheduler.program.rounds import whole_of

# Calling an object runs these, though the caller's code names only the object.
_CALLED_UNNAMED = ("__call__", "forward", "__func__", "__wrapped__", "func", "fget")
_MOST_LISTED = 8


class Watch:
    """Made by the generator behind a `with` statement, as that begins."""

    def __init__(self) -> None:
        self._starts = {frame: frame.f_lasti for frame in _with_frames(sys._getframe(2))}  # noqa: SLF001
        self._before = Snapshot(list(self._starts))
        self._assigned: set[Key] = set()  # Found with `_first_mentions`.

    def finish(self, body: Sequence[Command], reported: set[str]) -> None:
        """`reported` has the names that loops inside this one have warned of."""
        changes = [each for root in self._before.roots for each in self._before.changes(root, root.value)]
        changes = [(old, new, key) for old, new, key in changes if not _is_unchanged(old.value, new)]
        swapped = {id(old.value) for old, _, _ in changes} & {id(new) for _, new, _ in changes}
        lost = {}
        for old, new, key in changes:
            if isinstance(old.value, View):
                is_swapped = id(old.value) in swapped and id(new) in swapped
                is_lost = is_swapped or self._needs_view(old, new, key, body)
            elif old.value is None:  # As in `m = x if m is None else 0.9 * m + x`.
                is_lost = isinstance(new, View) and self._is_read_first(key) is True
            else:
                is_read = self._is_read_first(key)
                is_lost = isinstance(new, View) if is_read is None else is_read
                if isinstance(new, np.ndarray):  # `array[0] = 1` also reads the name first.
                    is_lost &= key in self._assigned or key[0] == "item"
            if is_lost and str(old) not in reported:
                lost[str(old)] = old.value
        reported.update(lost)
        if lost:
            warn(_message(lost))

    def _needs_view(self, old: Variable, new: Any, key: Key, body: Sequence[Command]) -> bool:
        view = whole_of(old.value)
        is_older = isinstance(new, View) and bool(body) and len(new.buffer.scope) < len(body[0].scope)
        if not _is_used(view, body, counts_writes=is_older):
            return False
        # The commands may have reached it by another name, as after `t = x`.
        others = (each for each in self._before.all if is_a(each.value, View) and str(each) != str(old))
        has_alias = any(overlaps(whole_of(each.value), view) for each in others)
        return not has_alias or self._is_read_first(key) is not False

    def _is_read_first(self, key: Key) -> bool | None:
        """Whether the body's code reads it before assigning it. None if it never names it."""
        first = self._first_mentions
        return first.get(key, first.get(ANY_ITEM) if key[0] == "item" else None)

    @cached_property
    def _first_mentions(self) -> dict[Key, bool]:
        """A function counts as run where it is first named."""
        functions: dict[Key, list[FunctionType]] = defaultdict(list)
        for each in self._before.all:
            if is_a(each.value, FunctionType) and self._before.is_users(each.value):
                named = each
                while named.owner and (named.key[0] == "item" or named.key[1] in _CALLED_UNNAMED):
                    functions[named.key].append(each.value)
                    named = named.owner
                functions[named.key].append(each.value)
        first: dict[Key, bool] = {}
        pending = list(self._body_mentions())[::-1]
        while pending:
            mention = pending.pop()
            first.setdefault(mention.key, mention.is_read)
            if not mention.is_read:
                self._assigned.add(mention.key)
            for function in functions.pop(mention.key, ()):
                pending += [each for each in reversed(mentions(function.__code__)) if not each.is_local]
        return first

    def _body_mentions(self) -> Iterator[Mention]:
        for frame, start in self._starts.items():
            end = frame.f_lasti if frame.f_lasti > start else sys.maxsize
            yield from (each for each in mentions(frame.f_code) if start < each.offset <= end)


def _with_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """That of the `with` statement, and of any context manager of the user's that it goes through."""
    while frame:
        if frame.f_globals.get("__name__") != "contextlib":
            yield frame
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            if not is_generator and frame.f_code.co_name != "__enter__":
                return
        frame = frame.f_back


def _is_unchanged(old: Any, new: Any) -> bool:
    if isinstance(old, View) and isinstance(new, View):
        return is_same(whole_of(old), whole_of(new)) and old.shape == new.shape
    if isinstance(old, View) or isinstance(new, View):
        return False
    try:
        return bool(np.shape(old) == np.shape(new) and np.all((old == new) | ((old != old) & (new != new))))
    except (TypeError, ValueError):  # Arrays of records or objects, which no command could use.
        return True


def _is_used(view: View, body: Sequence[Command], counts_writes: bool) -> bool:
    """Whether a round reads what the view held when that round began."""
    for command in body:
        if any(overlaps(each, view) for each in (command.views if counts_writes else command.reads)):
            return True
        if any(covers(out, view) for out in command.outs):
            break
    return False


def _message(lost: dict[str, Any]) -> str:
    """`lost` has what each name held before the loop."""
    names = list(lost)[:_MOST_LISTED]
    listed = ", ".join(map("`{}`".format, names)) + " and others" * (len(lost) > len(names))
    writes = ", ".join(f"`{name}[...] = ...`" for name in names)
    message = (
        f"loop: the body rebinds {listed}, but its Python runs only once, so every round starts again from "
        f"what was there before the loop. To carry a value to the next round, write it in place: {writes}."
    )
    views = [name for name in lost if isinstance(lost[name], View)]
    if other := next((name for name in names if name not in views), None):
        first = "..." if lost[other] is None else other
        message += f" It must first be made a view, before the loop: `{other} = p.copy({first})`."
    return message + " To swap two views, first take a `.copy()` of one." * (len(views) > 1)
