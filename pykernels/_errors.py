"""What our errors and warnings have in common."""

import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar


class PicklableError(Exception):
    """A base for an error with its own `__init__`, which unpickling would otherwise call with the message."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self.args), vars(self)


def _rebuilt(kind: type[Exception], arguments: tuple[object, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def warn_of_assignment(owner: str, name: str, advice: str) -> None:
    """For a setter or a `__setattr__` to call."""
    warnings.warn(f"assigning to {owner}.{name} has no effect: {advice}", RuntimeWarning, stacklevel=3)


class WarnsOfAssignment:
    """Warns of an assignment that looks as if it would change what the object does, such as `A.data = new`.

    The value is still kept, and other names are free, since programs hang attributes of their own on these.
    """

    _ASSIGNMENT_ADVICE: ClassVar[Mapping[str, str]] = {}  # What to do instead, by the attribute's name.

    def _assignment_advice(self, name: str) -> str | None:
        return self._ASSIGNMENT_ADVICE.get(name)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __setattr__(self, name: str, value: object) -> None:
            advice = self._assignment_advice(name)
            if advice and sys._getframe(1).f_locals.get("self") is not self:  # noqa: SLF001
                warn_of_assignment(type(self).__name__, name, advice)
            super().__setattr__(name, value)
