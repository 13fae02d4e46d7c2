"""A file's program is compiled again, by this release and for this device."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO

from pykernels._internal import uses_cudnn
from scheduler.devices import Device
from scheduler.ir import Command, Listing, Record
from scheduler.planner import Compiled, compile_listing
from scheduler.planner.budget import OverBudget
from scheduler.storage.container import Reader
from scheduler.storage.reading import read_plan


@contextmanager
def errors_naming(label: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"load: cannot use {label}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"load: there is not enough memory for {label} ({error})") from None


def compile_file(file: BinaryIO, place: Device) -> Compiled:
    source, options = read_plan(Reader(file))
    listing = _with_engines_of(place, source)
    try:
        compiled = compile_listing(listing, place, options, {})
    except OverBudget as error:  # Other kernels may need more workspace, and the file must still open.
        message = f"the plan needs {error.enough} bytes, over its memory_budget of {options.memory_budget}"
        warnings.warn(f"load: here {message}", RuntimeWarning, stacklevel=4)
        compiled = compile_listing(listing, place, replace(options, memory_budget=error.enough), {})
    return compiled._replace(source=source)  # Saving it again keeps the engines that the program asked for.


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
