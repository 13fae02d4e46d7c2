"""Runs small elementwise commands and sums in few launches, on a device where a launch is dear.

Commands that need each other, at the same index only, become one *job*. Jobs that do not need each other run
side by side in one launch.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from scheduler.analysis import Position, Timeline
from scheduler.devices.base import prepare_all
from scheduler.ir import Command, Listing, Record, Scope
from scheduler.ir.regions import covers, overlaps
from scheduler.ops.bundled import as_jobs, bundled, chained, jobs_of, sums_of
from scheduler.ops.loops import rounds_by_scope
from scheduler.ops.staged import can_stage, members_of, total_of
from scheduler.passes.bundle.jobs import Job
from scheduler.passes.bundle.placing import Launch, placed
from scheduler.passes.context import Context
from scheduler.passes.stage import MOST_BUNDLED, why_not_together, why_too_wide
from scheduler.passes.workspace import count_workspaces

_LEAST_SAVED = 12  # Launches in a run, of about 2 microseconds each: what `stage` asks its code to save.
_MOST_STRIDED = 2**15  # A larger pass between layouts needs its own kernel's tiles.
_LEAST_SUMS = 4  # A long sum takes two jobs, so a few are better left to their own kernels.


def bundle(timeline: Timeline, context: Context) -> Iterator[Record]:
    if not (words := context.device.bundle_words()):
        return
    listing, movable = timeline.listing(), _movable(timeline)
    rounds = rounds_by_scope(listing.commands)

    def launches_of(commands: Iterable[Command]) -> int:
        return sum(rounds[command.scope] for command in commands)

    if not movable or launches_of(movable) < _LEAST_SAVED:
        return
    commands, jobs, originals = list[Command](), set[Command](), dict[Command, Command]()
    for command in listing.commands:
        parts = as_jobs(command) if command in movable else [command]
        commands += parts
        jobs.update(parts if command in movable else ())
        if len(parts) == 1:  # A job that is only part of a command cannot stand for it.
            originals[parts[0]] = command
    of_jobs = Timeline(Listing(tuple(commands), listing.named))
    fixed = [command for command in commands if command not in jobs]
    launches = dict(zip(fixed, prepare_all(fixed, context.prepare), strict=True))
    of_jobs.occupancy.add_workspaces(own.workspace_bytes if (own := launches.get(c)) else 0 for c in commands)

    def as_command(launch: Launch) -> Command:
        first, *others = (command for job in launch.jobs for command in job.commands)
        if not others and first in originals and not sums_of(first):
            return originals[first]
        return bundled([_chained(job) for job in sorted(launch.jobs, key=lambda job: job.places)])

    order = placed(of_jobs, jobs, words)
    commands = [as_command(each) if isinstance(each, Launch) else each for each in order]
    if launches_of(listing.commands) - launches_of(commands) < _LEAST_SAVED:
        return
    if refusal := context.device.why_no_staging():
        yield Record("bundle", "small commands share launches", commands[0].source, refusal)
        return
    timeline.reset(Listing(tuple(commands), listing.named))
    count_workspaces(timeline, context)
    for command in filter(jobs_of, commands):
        ops = Counter(member.op for job in jobs_of(command) for member in members_of(job))
        listed = ", ".join(op if count == 1 else f"{count} {op}" for op, count in ops.items())
        yield Record("bundle", f"one launch runs {listed}", command.source)


def _chained(job: Job) -> Command:
    return chained(job.commands, lambda out: out.buffer in job.users)


def _movable(timeline: Timeline) -> set[Command]:
    found, sums, with_holes = set[Command](), dict[Scope, list[Command]](), set[Position]()
    for at in timeline.positions():
        command = timeline[at]
        if _may_copy_holes(timeline, at, with_holes):
            with_holes.add(at)
        if at in with_holes or not all(0 < view.size <= MOST_BUNDLED for view in command.views):
            continue
        if _is_sum(command):
            sums.setdefault(command.scope, []).append(command)
        elif command.staging or _suits_code(command):
            found.update([command] * (command.out.size < _MOST_STRIDED or _has_one_layout(command)))
    return found.union(*(each for each in sums.values() if len(each) >= _LEAST_SUMS))


def _is_sum(command: Command) -> bool:
    if command.staging:
        return command.staging.summed is not None
    if command.out.size > 1 or not command.inputs or any(overlaps(v, command.out) for v in command.inputs):
        return False
    plain = command.with_attributes(beta=0) if command.beta else command
    return total_of(plain, command.inputs[0].shape) is not None


def _suits_code(command: Command) -> bool:
    return can_stage(command) and not (
        why_too_wide(command) or why_not_together(command.inputs, command.outs)
    )


def _has_one_layout(command: Command) -> bool:
    whole = (view.placement for view in command.views if view.shape == command.out.shape)
    return len({each.order for each in whole if each}) == 1


def _may_copy_holes(timeline: Timeline, at: Position, earlier: set[Position]) -> bool:
    """Only a plain copy may move elements that nothing wrote, so such a copy must stay one."""
    if not timeline[at].is_assignment or (source := timeline[at].inputs[0]).buffer.is_filled_before_run:
        return False
    write = timeline.last_write(source, at)
    return write is None or write.command is None or write.at in earlier or not covers(write.view, source)
