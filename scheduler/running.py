"""`scheduler.run`."""

from collections.abc import Mapping

from pykernels._internal import Array
from scheduler.plan import Plan, executor_of
from scheduler.runtime.boundary import run_on


def run(
    plan: Plan,
    inputs: Mapping[str, Array] | None = None,
    *,
    outputs: Mapping[str, Array] | None = None,
    stream: object = None,
) -> dict[str, Array]:
    """Runs the plan once, and returns its results by name.

    A result is the array given for it in `outputs`, or else a new one of the first input's library. On a GPU
    this returns without waiting, unless a result is on the host.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"run: plan is a {type(plan).__name__}, but must come from scheduler.compile")
    executor = executor_of(plan)
    if executor.part and executor.handover:
        executor.handover.note_run(executor.part, stream is not None)
    if stream is None and executor.direct is not None:
        with executor.device.lock:
            results = executor.direct.run(inputs, outputs)
        if results is not None:
            return results
    return run_on(executor, inputs, outputs, stream)
