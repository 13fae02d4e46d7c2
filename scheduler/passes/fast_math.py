"""Under `fast_math`, allows Winograd's algorithm for each convolution whose engine was left to us."""

from collections.abc import Iterator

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
        if context.prepare(faster, False).kernel != context.prepare(command, False).kernel:
            timeline.put(at, faster)
            change = f"{command.op} into {command.out} uses Winograd's algorithm"
            yield Record("fast_math", change, command.source, None, (command.out.buffer.name,))
