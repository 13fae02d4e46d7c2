"""What the report says about a plan, as JSON for its scripts to draw."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

from scheduler.ir import Buffer, Command, Listing
from scheduler.planner import Compiled
from scheduler.planner.assembly import PlannedBuffer, aligned, lifetimes
from scheduler.report.explanation import explain

Json: TypeAlias = dict[str, Any]


def contents(compiled: Compiled, device: str) -> Json:
    source, options, listing, assembly = compiled
    unshared = list(_unshared(source))
    arena = max((b.offset + b.nbytes for b in unshared if b.offset is not None), default=0)
    return {
        "device": device,
        "optimize": options.optimize,
        "disabled": options.disable,
        "total": assembly.memory.total,
        "before": _side(source, unshared, [""] * len(source.commands), arena),
        "after": _side(listing, assembly.buffers, assembly.kernels, assembly.memory.arena),
        "records": [
            {
                "pass": r.pass_name,
                "change": r.change,
                "source": r.source,
                "refusal": r.refusal,
                "buffers": r.buffers,
            }
            for r in listing.records
        ],
        "explanation": explain(compiled),
    }


def _unshared(listing: Listing) -> Iterator[PlannedBuffer]:
    """Each temporary in memory of its own. There is no workspace, since no kernel has been chosen."""
    top = 0
    for buffer, life in lifetimes(listing).items():
        is_in_arena = buffer.role == "temporary"
        yield PlannedBuffer(buffer.name, buffer.role, buffer.nbytes, *life, top if is_in_arena else None)
        top += aligned(buffer.nbytes) if is_in_arena else 0


def _side(listing: Listing, buffers: Sequence[PlannedBuffer], kernels: Sequence[str], arena: int) -> Json:
    return {
        "arena": arena,
        "live": _live_bytes(buffers, len(listing.commands)),
        "buffers": list(_described(buffers, listing)),
        "loops": list(_loops(listing.commands)),
        "commands": [
            {"text": repr(command), "source": command.source, "phase": command.phase, "kernel": kernel}
            for command, kernel in zip(listing.commands, kernels, strict=True)
        ],
    }


def _live_bytes(buffers: Sequence[PlannedBuffer], commands: int) -> list[int]:
    """In the arena, at each command."""
    changes = [0] * (commands + 1)
    for buffer in buffers:
        if buffer.offset is not None:
            changes[buffer.start] += buffer.nbytes
            changes[buffer.end] -= buffer.nbytes
    return list(accumulate(changes[:-1]))


def _described(buffers: Sequence[PlannedBuffer], listing: Listing) -> Iterator[Json]:
    first_write: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for at, command in enumerate(listing.commands):
        for out in command.outs:
            first_write.setdefault(out.buffer, at)
        last_use |= {view.buffer: at for view in command.views}
    # Names can repeat, and namesakes are planned in the listing's order.
    namesakes: dict[tuple[str, str], deque[Buffer]] = defaultdict(deque)
    for buffer in listing.buffers():
        namesakes[buffer.name, buffer.role].append(buffer)

    for planned in buffers:
        if planned.role == "workspace":
            yield vars(planned) | {"type": None, "firstWrite": planned.start, "lastUse": planned.start}
        else:
            buffer = namesakes[planned.name, planned.role].popleft()
            yield vars(planned) | {
                "type": f"{buffer.shape} {buffer.dtype}",
                "firstWrite": first_write.get(buffer),
                "lastUse": last_use.get(buffer),
            }


def _loops(commands: Sequence[Command]) -> Iterator[Json]:
    opened: list[tuple[int, list[int]]] = []  # Where each loop starts, and its exits so far.
    for at, command in enumerate(commands):
        if command.row.flow.bracket == "open":
            opened.append((at, []))
        elif command.row.flow.bracket == "exit":
            opened[-1][1].append(at)
        elif command.row.flow.bracket == "close":
            start, exits = opened.pop()
            rounds = commands[start].attributes["rounds"]
            yield {"start": start, "end": at + 1, "rounds": rounds, "depth": len(opened), "exits": exits}
