"""Writes out a schedule as commands. Each time that a value is made, it gets a buffer of its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from scheduler.analysis import Timeline
from scheduler.ir import Buffer, Command, Record, View
from scheduler.ops.bounds import as_checked
from scheduler.passes.context import Context, Recomputation
from scheduler.passes.recompute.eviction import Schedule, Step
from scheduler.passes.recompute.values import Value, Values


def recompute(timeline: Timeline, context: Context) -> Sequence[Record]:
    """The planner has chosen what to repeat, since that depends on what the later passes achieve."""
    if context.recomputation is None:
        return ()
    timeline.reset(replace(timeline.listing(), commands=context.recomputation.commands))
    return context.recomputation.records


def rewritten(schedule: Schedule) -> Recomputation:
    values, steps = schedule.values, _needed(schedule)
    places: dict[Value, Buffer] = {}
    uses: Counter[Buffer] = Counter()
    commands = []
    for step in steps:
        command = values.commands[step.at]
        sources = {value.buffer: places[value] for value in step.reads}
        for value in step.results:
            buffer = value.buffer
            if value.previous and value not in step.copied:
                places[value] = places[value.previous]
                continue
            places[value] = replace(buffer, name=f"{buffer.name}@{uses[buffer]}") if uses[buffer] else buffer
            uses[buffer] += 1
            if value.previous:
                commands.append(command.copy_beside(View(sources[buffer]), View(places[value])))
        targets = {value.buffer: places[value] for value in step.results}
        command = command if step.now == step.at else _repeat(command, targets)
        commands.append(_moved(command, sources | targets))
    return Recomputation(tuple(commands), tuple(_records(values, steps)))


def _needed(schedule: Schedule) -> list[Step]:
    """Without the runs and copies that nothing reads, as when a value is dropped before its first use."""
    wanted: set[Value] = set()
    steps = []
    for step in reversed(schedule.steps):
        command = schedule.values.commands[step.at]
        has_effect = command.can_stop or any(
            out.buffer.role != "temporary" or out.buffer.scope != command.scope for out in command.outs
        )
        is_delayed = step.results and all(value.deadline > step.at and value.uses for value in step.results)
        if wanted.isdisjoint(step.results) and (step.now != step.at or (is_delayed and not has_effect)):
            continue
        steps.append(step._replace(copied=[value for value in step.copied if value.previous in wanted]))
        wanted.difference_update(step.results)
        wanted.update(step.reads)
    return steps[::-1]


def _repeat(command: Command, targets: dict[Buffer, Buffer]) -> Command:
    """Its other results go to scratch, since their buffers may hold something newer."""
    for index, out in enumerate(command.outs):
        if out.buffer not in targets:
            command = command.with_result(index, command.scratch_like(out), 0)
    return as_checked(command) if command.row.flow.bounds else command


def _moved(command: Command, places: dict[Buffer, Buffer]) -> Command:
    def placed(view: View) -> View:
        buffer = places.get(view.buffer, view.buffer)
        return view if buffer is view.buffer else View(buffer).through(view.steps)

    return command if all(old is new for old, new in places.items()) else command.with_views(placed)


def _repeats(values: Values, steps: list[Step]) -> Iterator[tuple[int, int, int]]:
    """Each command that runs more than once: its number, its further runs, and their arithmetic."""
    for at, runs in sorted(Counter(step.at for step in steps).items()):
        if runs > 1:
            command = values.commands[at]
            yield at, runs - 1, (runs - 1) * command.row.cost(command)


def _records(values: Values, steps: list[Step]) -> Iterator[Record]:
    for at, repeats, operations in _repeats(values, steps):
        command, results = values.commands[at], values.results[at]
        names, nbytes = tuple(each.buffer.name for each in results), sum(each.nbytes for each in results)
        often = "once" if repeats == 1 else f"{repeats} times"
        change = (
            f"{', '.join(names)} ({nbytes:,} bytes) is dropped, and made again by {command.op} {often}, "
            f"for {operations:,} operations"
        )
        figures = {"bytes": nbytes, "repeats": repeats, "operations": operations}
        yield Record("recompute", change, command.source, None, names, figures, command.name)
