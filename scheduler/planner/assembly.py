"""From the final command list to what runs: a launch for each command, and an address for each view."""

from dataclasses import dataclass
from itertools import accumulate

from pykernels._internal import native
from scheduler.analysis import Timeline
from scheduler.ir import ALIGNMENT, Buffer, Command, Listing, Role, View
from scheduler.ir.regions import last_placed
from scheduler.planner.packing import height, pack
from scheduler.verify import Arena

ARENA = 0  # The first block of memory. Each buffer outside the arena is a block of its own.


@dataclass(frozen=True)
class PlannedBuffer:
    """One block of a plan's memory, as `plan.buffers` lists them.

    It has a `name` and a size, `nbytes`. Its `role` is "input", "output", "constant", "state", "temporary" or
    "workspace". It is live from the command numbered `start` up to, but not including, the one numbered
    `end`. `offset` is its place in the arena in bytes, or None if it lies outside the arena.
    """

    name: str
    role: Role
    nbytes: int
    start: int
    end: int
    offset: int | None


@dataclass(frozen=True)
class Memory:
    """The bytes that a plan needs, as `plan.memory` gives them.

    `arena` is the one allocation that holds all temporaries and workspace. `lower_bound` is the most of those
    that are live at once. `total` is the arena plus the state, constants and outputs.
    """

    arena: int
    lower_bound: int
    total: int


@dataclass(frozen=True)
class Assembly:
    script: native.Script
    blocks: tuple[Buffer, ...]  # What follows the arena in a run's list of memory.
    kernels: tuple[str, ...]
    buffers: tuple[PlannedBuffer, ...]
    memory: Memory
    arena: Arena  # As the script has it.


def assemble(listing: Listing, launches: list[native.Launch | None], share_memory: bool) -> Assembly:
    lives = lifetimes(listing)
    temporaries = [buffer for buffer in lives if buffer.role == "temporary"]
    outside = tuple(buffer for buffer in lives if buffer.role != "temporary")
    workspaces = {
        at: size for at, launch in enumerate(launches) if launch and (size := launch.workspace_bytes)
    }

    blocks = [(*lives[buffer], buffer.nbytes) for buffer in temporaries]
    blocks += [(at, at + 1, size) for at, size in workspaces.items()]
    if share_memory:
        offsets = pack(blocks, alignment=ALIGNMENT)
    else:
        offsets = [0, *accumulate(aligned(size) for _, _, size in blocks)][:-1]
    buffer_offsets = dict(zip(temporaries, offsets, strict=False))
    workspace_offsets = dict(zip(workspaces, offsets[len(temporaries) :], strict=True))

    starts = {buffer: (ARENA, offset) for buffer, offset in buffer_offsets.items()}
    starts |= {buffer: (block, 0) for block, buffer in enumerate(outside, ARENA + 1)}
    planned = [
        PlannedBuffer(b.name, b.role, b.nbytes, *life, buffer_offsets.get(b)) for b, life in lives.items()
    ]
    planned += [
        PlannedBuffer(f"workspace{at}", "workspace", size, at, at + 1, workspace_offsets[at])
        for at, size in workspaces.items()
    ]
    arena = height(blocks, offsets)
    total = arena + sum(buffer.nbytes for buffer in outside if buffer.role != "input")
    script = _script(listing.commands, launches, starts, workspace_offsets)
    kernels = tuple(launch.kernel if launch else "" for launch in launches)
    memory, sizes = (
        Memory(arena, native.peak_bytes(blocks), total),
        [workspaces.get(at, 0) for at in range(len(launches))],
    )
    places = Arena(arena, buffer_offsets, workspace_offsets, sizes)
    return Assembly(script, outside, kernels, tuple(planned), memory, places)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lifetimes(listing: Listing) -> dict[Buffer, tuple[int, int]]:
    timeline, lives = Timeline(listing), {}
    for buffer in timeline.buffers():
        used = [int(use.at) for use in timeline.of_buffer(buffer) if 0 <= use.at < timeline.after_run]
        start, end = (used[0], used[-1] + 1) if used else (0, 0)
        lives[buffer] = start, timeline.after_run if buffer.role == "output" else end
    return lives


def _script(
    commands: tuple[Command, ...],
    launches: list[native.Launch | None],
    starts: dict[Buffer, tuple[int, int]],
    workspace_offsets: dict[int, int],
) -> native.Script:
    def address(view: View) -> tuple[int, int]:
        block, start = starts[view.buffer]
        return block, start + last_placed(view)[1].offset * view.dtype.itemsize

    script = native.Script()
    for at, (command, launch) in enumerate(zip(commands, launches, strict=True)):
        if launch is not None:
            operands = list(map(address, command.views))
            script.add_call(launch, operands, (ARENA, workspace_offsets.get(at, 0)), f"run: {command.label}")
        elif command.row.flow.bracket == "open":
            script.begin_loop(command.attributes["rounds"], address(command.out))
        elif command.row.flow.bracket == "exit":
            script.add_exit(address(command.inputs[0]))
        else:
            stops = [(address(view), view.dtype, command.attributes["below"]) for view in command.inputs]
            script.end_loop(stops[0] if stops else None)
    return script
