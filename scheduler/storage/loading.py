"""A file's program is compiled again, by this release and for this device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO

from pykernels._internal import checked_engine
from scheduler.devices import Device
from scheduler.inspection import warn
from scheduler.ir import Command, Listing, Record
from scheduler.planner import Compiled, compile_listing
from scheduler.planner.budget import OverBudget
from scheduler.runtime.executor import Executor
from scheduler.runtime.sharing import shared_orders, with_state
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


def compile_file(file: BinaryIO, place: Device, shared: Executor | None) -> Compiled:
    source, options = read_plan(Reader(file))
    if shared:
        source = _following(shared, source)
    listing, orders = _with_engines_of(place, source), shared_orders("", source, shared)
    try:
        compiled = compile_listing(listing, place, options, orders)
    except OverBudget as error:  # Other kernels may need more workspace, and the file must still open.
        message = f"the plan needs {error.enough} bytes, over its memory_budget of {options.memory_budget}"
        warn(f"load: here {message}")
        compiled = compile_listing(listing, place, replace(options, memory_budget=error.enough), orders)
    return compiled._replace(source=source)  # Saving it again keeps the engines that the program asked for.


def _following(shared: Executor, source: Listing) -> Listing:
    """A file does not say which constants are a module's weights, so they are known by their names."""
    taken = {buffer.name for buffer in source.named if buffer.role != "output"}
    constants = (each for each in source.buffers() if each.role == "constant" and each.name not in taken)
    weights = {each.name: each for each in constants if each.name in shared.all_state}
    for name, own in weights.items():
        if own.dtype != shared.all_state[name].dtype:
            raise ValueError(
                f"{name!r} is a {own.dtype} constant in it, as in a converted program, so it cannot come "
                f"from share_state, where it is {shared.all_state[name].dtype}"
            )
    return with_state(source, set(weights.values()))


def _with_engines_of(place: Device, source: Listing) -> Listing:
    """Where the device lacks a convolution's engine, our usual kernels compute the same formula."""
    if place.context is None:
        absent, name, device = "cudnn", "cuDNN", "the CPU"
    else:
        absent, name, device = "winograd", "Winograd's algorithm", "a GPU"
        if any(each.attributes.get("engine") == "cudnn" for each in source.commands):
            checked_engine("load", "cudnn")

    def lacks_engine(command: Command) -> bool:
        return command.attributes.get("engine") == absent

    lacking = list(filter(lacks_engine, source.commands))
    if not lacking:
        return source
    commands = (
        each.with_attributes(engine="auto") if lacks_engine(each) else each for each in source.commands
    )
    records = (
        Record("load", f"{each.op} by {name}", each.source, f"the plan is on {device}") for each in lacking
    )
    return replace(source, commands=tuple(commands), records=tuple(records))
