"""The options that steer `compile`, once they are checked."""

import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from pykernels._internal import FLOATS, DType, as_dtype
from scheduler.devices.base import Device
from scheduler.ir.literals import as_integer
from scheduler.passes import merge
from scheduler.passes.context import Context
from scheduler.planner.pipeline import PIPELINE

_SWITCHES = dict.fromkeys(name for stage in PIPELINE for name in stage.switches)
_NAMES = (*_SWITCHES, "pack", "graph", *merge.PARTS)
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class Options:
    optimize: bool
    disable: tuple[str, ...]
    max_inplace_grad_add: int
    tune: bool
    memory_budget: int | None
    saved_dtype: DType | None
    fast_math: bool

    def runs(self, name: str) -> bool:
        """`optimize=False` keeps layout, since other strides would choose other kernels."""
        return name not in self.disable and (self.optimize or name == "layout")

    def context(self, device: Device) -> Context:
        """Without `saved_dtype` or any layout of shared state, which are the caller's to add."""
        return Context(device, cache(device.prepare), self.runs, self.max_inplace_grad_add, self.fast_math)


def checked_options(
    optimize: bool,
    disable: str | Iterable[str],
    max_inplace_grad_add: int,
    tune: bool,
    memory_budget: object,
    saved_dtype: object,
    fast_math: bool,
) -> Options:
    max_terms = as_integer("compile", "max_inplace_grad_add", max_inplace_grad_add)
    if max_terms < 0:
        raise ValueError(f"compile: max_inplace_grad_add is {max_terms}, but may not be negative")
    if not isinstance(disable, Iterable):
        raise TypeError(f"compile: disable is {disable!r}, but must be a list of the names of passes")
    names = [disable] if isinstance(disable, str) else list(disable)
    for name in names:
        if name not in _NAMES:
            raise ValueError(f"compile: disable has {name!r}, but the passes are {', '.join(_NAMES)}")
    for argument, value in (("memory_budget", memory_budget), ("saved_dtype", saved_dtype)):
        if value is not None and not optimize:
            raise ValueError(f"compile: {argument} cannot be combined with optimize=False")
    if fast_math not in (True, False):
        raise TypeError(f"compile: fast_math is {fast_math!r}, but must be True or False")
    budget = None if memory_budget is None else _as_bytes(memory_budget)
    saved = None if saved_dtype is None else as_dtype("compile", "saved_dtype", saved_dtype, FLOATS[:2])
    return Options(
        bool(optimize), tuple(sorted(set(names))), max_terms, bool(tune), budget, saved, bool(fast_math)
    )


def _as_bytes(budget: object) -> int:
    if isinstance(budget, str):
        match = re.fullmatch(r"\s*(\d{1,30}(?:\.\d{1,30})?)\s*([a-z]*)\s*", budget.lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f"compile: memory_budget is {budget!r}, but must be like '400MiB' or '1.5 GB'")
        budget = Fraction(match[1]) * _UNITS[match[2]]
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"compile: memory_budget is {budget!r}, but must be bytes, or text such as '400MiB'")
    if not 0 <= float(budget) < 2**63:
        raise ValueError(f"compile: memory_budget is {budget} bytes, but must be from 0 to 2**63")
    return int(budget) if isinstance(budget, numbers.Integral) else int(float(budget))
