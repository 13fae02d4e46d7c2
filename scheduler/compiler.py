"""From a program to a plan."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import DTypeLike

from scheduler.plan import Plan, checked_plan, shared_executor
from scheduler.planner import compile_listing
from scheduler.planner.options import Options, checked_options
from scheduler.program import Program, editor_of
from scheduler.runtime.sharing import check_names, device_for, shared_orders, with_state


def compile(
    program: Program,
    device: str = "cpu",
    *,
    optimize: bool = True,
    disable: str | Iterable[str] = (),
    max_inplace_grad_add: int = 8,
    memory_budget: int | str | None = None,
    saved_dtype: DTypeLike | None = None,
    share_state: Plan | None = None,
    tune: bool = False,
    fast_math: bool = False,
) -> Plan:
    """Plans the program's memory and prepares its kernels for `device`. The program is not changed.

    `memory_budget` limits `plan.memory.total`, by recomputing some values. It is bytes, or text such as
    "2GiB". `saved_dtype` is a 16-bit type in which to store the values that the backward pass needs.

    `share_state` is a plan whose state of the same names is used in place of the program's initial state. Its
    equal constants are shared too.

    `fast_math` lets the CPU use Winograd's algorithm for 3x3 convolutions, which rounds differently and can
    spread a NaN. On a GPU, `tune` chooses each product's kernel by timing it.

    `optimize=False` gives every buffer its own memory, and `disable` names passes to leave out. A gradient
    that is a sum of fewer than `max_inplace_grad_add` terms is added up in place.
    """
    if not isinstance(program, Program):
        raise TypeError(
            f"compile: program is a {type(program).__name__}, but must be a scheduler.Program; "
            "scheduler.from_torch makes one of a PyTorch module"
        )
    editor, shared = editor_of(program), shared_executor("compile", share_state)
    options = checked_options(
        optimize, disable, max_inplace_grad_add, tune, memory_budget, saved_dtype, fast_math
    )
    if shared and (frozen := editor.provenance.frozen_state.intersection(shared.all_state)):
        raise ValueError(
            f"compile: converting made constants of {sorted(frozen)}, so they cannot come from "
            "share_state; build the program from the trained arrays, and convert that"
        )
    listing = editor.listing()
    if shared and (imported := editor.provenance.imported):
        check_names(imported, editor.named, shared)
        listing = with_state(listing, {buffer for buffer in imported if buffer.name in shared.all_state})
    listing = listing.detached()
    place, orders = device_for("compile", device, shared), shared_orders("compile: ", listing, shared)
    return checked_plan("compile", compile_listing(listing, place, options, orders), place, shared)


def named_options(op: str, given: Mapping[str, Any]) -> Options:
    """From keywords of `compile` that were given to something else."""
    parameters = inspect.signature(compile).parameters
    defaults = {name: parameters[name].default for name in inspect.signature(checked_options).parameters}
    for name in given:
        if name not in defaults:
            raise TypeError(f"{op}: there is no option {name!r}; it takes compile's {', '.join(defaults)}")
    return checked_options(**defaults | dict(given))
