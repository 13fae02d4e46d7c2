"""The types of a record's fields: how each is spelled in JSON, and the strict reading of it."""

import math
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pykernels._internal import DTYPES, PicklableError


class Unknown(PicklableError, ValueError):
    """A name that this release does not have, though a later one may."""

    def __init__(self, what: str, name: object) -> None:
        super().__init__(f"this release has no {what} {reprlib.repr(name)}")


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class FieldType:
    description: str
    accepts: Callable[[Any], bool]
    decode: Callable[[Any], Any] = _unchanged
    encode: Callable[[Any], Any] = _unchanged
    is_optional: bool = False  # As an op's attribute.

    def read(self, name: str, value: Any) -> Any:
        if not self.accepts(value):
            raise ValueError(f"{name} is {reprlib.repr(value)}, but must be {self.description}")
        return self.decode(value)


class Fields:
    """One JSON object. A field that nothing takes is an error, since it may change what the others mean."""

    def __init__(self, given: Any) -> None:
        self._left: dict[str, Any] = OBJECT.read("the record", given)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, kind: FieldType) -> Any:
        if name not in self._left:
            raise ValueError(f"the field {name!r} is missing")
        return kind.read(name, self._left.pop(name))

    def get(self, name: str, kind: FieldType, default: Any) -> Any:
        return self.take(name, kind) if name in self._left else default

    def finish(self) -> None:
        if self._left:
            raise Unknown("field", next(iter(self._left)))


def list_of(item: FieldType) -> FieldType:
    return FieldType(
        f"a list in which each item is {item.description}",
        lambda value: type(value) is list and all(map(item.accepts, value)),
        lambda value: tuple(map(item.decode, value)),
        lambda value: list(map(item.encode, value)),
    )


def or_null(kind: FieldType) -> FieldType:
    return FieldType(
        f"{kind.description}, or null",
        lambda value: value is None or kind.accepts(value),
        lambda value: None if value is None else kind.decode(value),
        lambda value: None if value is None else kind.encode(value),
    )


def one_of(what: str, choices: Iterable[Any]) -> FieldType:
    """Each choice is spelled as its `str`."""
    by_name = {str(choice): choice for choice in choices}
    names = {choice: name for name, choice in by_name.items()}

    def decode(name: str) -> Any:
        if name not in by_name:
            raise Unknown(what, name)
        return by_name[name]

    return FieldType(TEXT.description, TEXT.accepts, decode, names.__getitem__)


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) or value in ("inf", "-inf", "nan", "-nan")


def _is_number(value: Any) -> bool:
    return len(value) == 2 and all(map(_is_real, value)) if type(value) is list else _is_real(value)


def _decode_number(value: Any) -> complex:
    if isinstance(value, list):
        return complex(*map(float, value))
    return float(value) if isinstance(value, str) else value


def _encode_number(value: complex) -> Any:
    if isinstance(value, complex):
        return [_encode_number(value.real), _encode_number(value.imag)]
    if isinstance(value, int):
        return int(value)
    return value if math.isfinite(value) else f"{'-' * (math.copysign(1, value) < 0)}{abs(value)}"


OBJECT = FieldType("an object", lambda value: type(value) is dict)
TEXT = FieldType("a string", lambda value: type(value) is str, encode=str)
FLAG = FieldType("true or false", lambda value: type(value) is bool, encode=bool)
INTEGER = FieldType("an integer that fits int64", lambda value: type(value) is int and abs(value) < 2**63)
COUNT = FieldType("an integer from 0 to 2**63", lambda value: INTEGER.accepts(value) and value >= 0)
COUNTS = list_of(COUNT)
NUMBER = FieldType("a number", _is_number, _decode_number, _encode_number)
DTYPE = one_of("dtype", DTYPES)
COUNT_OR_PAIR = FieldType(
    f"{COUNT.description}, or a pair of them",
    lambda value: COUNT.accepts(value) or COUNTS.accepts(value),
    lambda value: tuple(value) if isinstance(value, list) else value,
)
