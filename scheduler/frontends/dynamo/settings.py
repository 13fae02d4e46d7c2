"""The back end's options, and the little that all compiled graphs share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from scheduler.compiler import named_options
from scheduler.plan import Plan
from scheduler.planner.options import Options

OP = "torch.compile"
RECORDS: dict[int, list[Plan]] = {}  # The lists of the `record_plans` blocks that are open.
WARNED: set[tuple[str, str]] = set()  # Each op that a warning has named, with a place where it is called.


class Settings(NamedTuple):
    strict: bool = False
    freeze: bool = False
    fast_math: bool = False

    @property
    def options(self) -> Options:
        return named_options(OP, {"fast_math": self.fast_math})


def checked_settings(mode: str | None, options: Mapping[str, Any]) -> Settings:
    known = ", ".join(map(repr, Settings._fields))
    if mode is not None:
        raise ValueError(f"{OP}: mode is {mode!r}, but pykernels has no modes; its options are {known}")
    for name, value in options.items():
        if name not in Settings._fields:
            raise ValueError(f"{OP}: pykernels has no option {name!r}; it has {known}")
        if value not in (True, False):
            raise TypeError(f"{OP}: the option {name!r} is {value!r}, but must be True or False")
    return Settings(**options)
