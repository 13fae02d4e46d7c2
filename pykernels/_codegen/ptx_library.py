"""The PTX of each opcode (from csrc/cuda/kernels/opcode_library.cu), ready to copy into a kernel."""

import re
from collections.abc import Sequence
from functools import cache

from pykernels import _native

_FUNCTION = re.compile(
    r"^(?:\.visible )?(\.func +(?:\([^)]*\) )?(\w+)\([^)]*\)\s*\{\n(.*?)^\})", re.MULTILINE | re.DOTALL
)
_TABLE = re.compile(r"^(\.global [^[\n]* (\w+)\[.*;)", re.MULTILINE)
_ARGUMENT = re.compile(r"mov\.b\d+ (%\w+), (ARGUMENT\d);")
_RESULT = re.compile(r"mov\.b\d+ RESULT, (%\w+);")
_TARGETS = re.compile(r"^\s*(?:\{\s*)?(?:@!?%\w+ )?[a-z][\w.:]*\s+(\{[^}]*\}|[^,;[\n]*),", re.MULTILINE)
_REGISTER = re.compile(r"%\w+")


@cache
def _definitions() -> dict[str, tuple[str, str]]:
    """By name, the whole text of each table and function, and a function's body."""
    library = _native.opcode_library()
    tables = {name: (text, "") for text, name in _TABLE.findall(library)}
    return tables | {name: (text, body) for text, name, body in _FUNCTION.findall(library)}


@cache
def _template(name: str) -> str:
    """The placeholders take the place of its own registers where that is safe.

    ptxas would remove those moves too, but the emulator would count them.
    """
    body = re.sub(r"\s*//.*", "", _definitions()[name][1])
    written = [each for targets in _TARGETS.findall(body) for each in _REGISTER.findall(targets)]
    renamed: dict[str, str] = {}

    def without_move(move: re.Match[str], placeholder: str, is_safe: bool) -> str:
        if is_safe:
            renamed[move[1]] = placeholder
        return "" if is_safe else move[0]

    body = _ARGUMENT.sub(lambda move: without_move(move, move[2], written.count(move[1]) == 1), body)
    is_only = body.count("RESULT") == 1
    body = _RESULT.sub(lambda move: without_move(move, "RESULT", is_only and move[1] not in renamed), body)
    body = _REGISTER.sub(lambda register: renamed.get(register[0], register[0]), body)
    body = body.rstrip().removesuffix("ret;")
    return "{\n" + (body.replace("\tret;", "\tbra $end;") + "\n$end:" if "\tret;" in body else body) + "\n}"


def inlined(name: str, result: str, arguments: Sequence[str]) -> str:
    """The registers must not have names such as nvcc gives, and `result` must be a new one."""
    text = _template(name).replace("RESULT", result).replace("$", f"${result[1:]}_")
    for number, argument in enumerate(arguments):
        text = text.replace(f"ARGUMENT{number}", argument)
    return text


def used_by(text: str) -> list[str]:
    """The tables and the functions that copied bodies refer to."""
    return [whole for name, (whole, _) in _definitions().items() if name.startswith("_") and name in text]
