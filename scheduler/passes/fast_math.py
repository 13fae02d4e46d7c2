"""Under `fast_math`, allows Winograd's algorithm for each convolution whose engine was left to us."""

from collections.abc import Iterator
from dataclasses import replace

from scheduler.analysis import Timeline
from scheduler.ir import Record
from scheduler.passes.context import Context


def fast_math(timeline: Timeline, context: Context) -> Iterator[Record]:
    if not context.fast_math or context.device.context is not None:
        return
    for at in timeline.positions():
        command = timeline[at]
        if command.attributes.get("engine") != "auto":
            continue
        faster = command.with_attributes(engine="winograd")
        weights = command.inputs[1]
        # Constant weights will be packed, and then it pays on fewer pixels.
        trial = replace(faster, packed_from=weights) if weights.buffer.role == "constant" else faster
        if context.prepare(trial, False).kernel.startswith("winograd"):
            timeline.put(at, faster)
            change = f"{command.op} into {command.out} may use Winograd's algorithm"
            yield Record("fast_math", change, command.source, None, (command.out.buffer.name,))
