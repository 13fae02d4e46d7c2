"""Says what cannot be imported, by the user's own names and lines."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(__file__) + os.sep


class Refusal(NamedTuple):
    op: str
    place: str
    reason: str = ""


def is_pytorchs(path: str) -> bool:
    return path.startswith(_TORCH_FOLDER)


def own_line(frames: Iterable[tuple[str, object]]) -> str:
    """The innermost that is the user's."""
    own = [(path, line) for path, line in frames if not (is_pytorchs(path) or path.startswith(_OWN_FOLDER))]
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def listed(names: Iterable[str]) -> str:
    first, *rest = map(repr, dict.fromkeys(names))
    return ", ".join([first, *rest[:4]]) + f" and {len(rest) - 4} more" * (len(rest) > 4)


def refusal_error(refusals: list[Refusal]) -> ValueError:
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for op, place, reason in refusals:
        places[f"{op} ({reason})" if reason else op][place] = None
    lines = (f"  {what}, in {'; '.join(found)}" for what, found in places.items())
    return ValueError("\n".join(["from_torch: the module cannot be imported, because of:", *lines]))
