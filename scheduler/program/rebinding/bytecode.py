"""The variables, attributes and items that Python code reads and assigns, in the order that it is written."""

import dis
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple, TypeAlias

Key: TypeAlias = tuple[Literal["variable", "attribute", "item"], object]
ANY_ITEM: Key = ("item", ...)  # Its index is a variable, or counts from the end.

_VARIABLE = re.compile(r"(LOAD|STORE)_(FAST|NAME|GLOBAL|DEREF)(?!_AND_CLEAR)")
_ATTRIBUTE = re.compile(r"(LOAD|STORE)_(ATTR|METHOD|SUPER_ATTR)")
_NO_OPERAND = ("COPY", "DUP_TOP_TWO", "EXTENDED_ARG")  # `a[i] += 1` copies `a` and `i` before it reads.


class Mention(NamedTuple):
    offset: int
    key: Key
    is_read: bool
    is_local: bool = False  # No other code sees that variable.


@lru_cache(maxsize=256)
def mentions(code: CodeType) -> Sequence[Mention]:
    return tuple(_mentions(code))


def _mentions(code: CodeType) -> Iterator[Mention]:
    index: Key | None = None  # What the last instruction would be as an index.
    for each in dis.get_instructions(code):
        name, value = each.opname, each.argval
        if name in _NO_OPERAND:
            continue
        item, index = index, None
        if variables := _VARIABLE.findall(name):  # One instruction may stand for two.
            for (action, place), variable in zip(variables, value if variables[1:] else [value], strict=True):
                yield Mention(each.offset, ("variable", variable), action == "LOAD", place == "FAST")
            index = ANY_ITEM
        elif attribute := _ATTRIBUTE.fullmatch(name):
            yield Mention(each.offset, ("attribute", value), attribute[1] == "LOAD")
            index = ANY_ITEM
        elif isinstance(value, CodeType):  # A comprehension, a lambda or a function.
            yield from (inner._replace(offset=each.offset) for inner in mentions(value) if not inner.is_local)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(value, (int, str, tuple)):
            index = ANY_ITEM if isinstance(value, int) and value < 0 else ("item", value)
        elif item and (
            name in ("BINARY_SUBSCR", "STORE_SUBSCR") or (name, each.argrepr) == ("BINARY_OP", "[]")
        ):
            yield Mention(each.offset, item, name != "STORE_SUBSCR")
