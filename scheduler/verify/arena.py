"""Where a plan puts things in its arena, and the rule that they are inside it and aligned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scheduler.ir.buffers import ALIGNMENT, Buffer
from scheduler.ir.commands import Command
from scheduler.verify.accesses import Accesses
from scheduler.verify.faults import fault


@dataclass(frozen=True)
class Arena:
    """In bytes. Workspaces are by command number. Every buffer but a temporary has memory of its own."""

    nbytes: int
    buffer_offsets: Mapping[Buffer, int]
    workspace_offsets: Mapping[int, int]
    workspace_sizes: Sequence[int]


def check_bounds(commands: Sequence[Command], accesses: Accesses, arena: Arena) -> None:
    def check(at: int, name: str, offset: int | None, nbytes: int) -> None:
        if offset is None:
            raise fault(commands, at, f"uses {name}, which has no place in the arena")
        if offset < 0 or offset + nbytes > arena.nbytes:
            place = f"bytes {offset} to {offset + nbytes}"
            raise fault(commands, at, f"uses {name}, whose {place} reach outside an arena of {arena.nbytes}")
        if offset % ALIGNMENT:
            raise fault(commands, at, f"uses {name}, whose offset {offset} is not aligned to {ALIGNMENT}")

    for buffer, events in accesses.items():
        if buffer.role == "temporary":
            check(events[0][0], buffer.name, arena.buffer_offsets.get(buffer), buffer.nbytes)
        elif buffer in arena.buffer_offsets:
            raise fault(
                commands, events[0][0], f"uses the {buffer.role} {buffer.name}, which is in the arena"
            )
    for at, nbytes in enumerate(arena.workspace_sizes):
        if nbytes:
            check(at, "its workspace", arena.workspace_offsets.get(at), nbytes)
