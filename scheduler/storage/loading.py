"""From a file to a plan: its program is compiled again, by this release and for this device."""

from __future__ import annotations

import io
import os
import warnings
from dataclasses import replace
from typing import BinaryIO

from pykernels._cuda import uses_cudnn
from scheduler.budget import OverBudget
from scheduler.commands import Command, Listing, Record
from scheduler.compiler import compile_listing
from scheduler.devices import Device, open_device
from scheduler.files import FilePath, check_path
from scheduler.options import Options
from scheduler.plan import Plan
from scheduler.storage.container import Reader
from scheduler.storage.replay import read_plan


def load(path: FilePath, device: str = "cpu") -> Plan:
    """The plan that `plan.save` wrote, with the state that it had then, on any device.

    A file that is truncated, damaged, invalid or too new is a `ValueError`.
    """
    check_path("load", path)
    with open(path, "rb") as file:
        return _load(file, repr(os.fspath(path)), device)


def from_bytes(data: bytes, device: str) -> Plan:
    """Pickles refer to this function by its module and name."""
    return _load(io.BytesIO(data), "a pickled plan", device)


def _load(file: BinaryIO, label: str, device: str) -> Plan:
    place = open_device("load", device)
    try:
        source, options = read_plan(Reader(file))
        plan = _compiled(_with_engines_of(place, source), place, options)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"load: cannot use {label}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"load: there is not enough memory for {label} ({error})") from None
    plan._source = source  # Saving it again keeps the engines that the program asked for.
    return plan


def _compiled(source: Listing, place: Device, options: Options) -> Plan:
    """Other kernels may need more workspace than those that it was saved with, and it must still open."""
    try:
        return compile_listing(source, place, options, None)
    except OverBudget as error:
        message = f"the plan needs {error.enough} bytes, over its memory_budget of {options.memory_budget}"
        warnings.warn(f"load: here {message}", RuntimeWarning, stacklevel=4)
        return compile_listing(source, place, replace(options, memory_budget=error.enough), None)


def _with_engines_of(place: Device, source: Listing) -> Listing:
    """The CPU has no cuDNN, so there our own kernels compute the same formula."""

    def wants_cudnn(command: Command) -> bool:
        return command.attributes.get("engine") == "cudnn"

    wanting = list(filter(wants_cudnn, source.commands))
    if not wanting or (place.context is not None and uses_cudnn("load", "cudnn")):
        return source
    commands = (
        each.with_attributes(engine="auto") if wants_cudnn(each) else each for each in source.commands
    )
    records = (
        Record("load", f"{each.op} by cuDNN", each.source, "the plan is on the CPU") for each in wanting
    )
    return replace(source, commands=tuple(commands), records=tuple(records))
