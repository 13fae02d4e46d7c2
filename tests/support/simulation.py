"""Plays a plan's use of memory byte by byte, noting whose value each holds: the reference for `verify`."""

from itertools import combinations

import numpy as np

from scheduler.ir import View

ROUNDS = 3


def positions(view):
    shape, strides, offset = view.placement
    return np.array([offset + np.dot(index, strides) for index in np.ndindex(*shape)], np.int64)


def broken_rule(listing, arena):
    """The first of "bounds", "unwritten" and "overwritten" that any command breaks.

    Otherwise "holes" if a plain copy moved unwritten elements that nothing else read, and else None.
    """
    commands = listing.commands
    views = {view for command in commands for view in command.views}
    results = [View(buffer) for buffer in listing.named if buffer.role in ("output", "state")]
    bytes_of = {}
    for view in (*views, *results):
        size = view.dtype.itemsize
        bytes_of[view] = {int(position) * size + byte for position in positions(view) for byte in range(size)}
        if not bytes_of[view] <= set(range(view.buffer.nbytes)):
            return "bounds"
    workspaces = {at: (start, arena.workspace_sizes[at]) for at, start in arena.workspace_offsets.items()}
    blocks = [(offset, buffer.nbytes) for buffer, offset in arena.buffer_offsets.items()]
    if any(start + size > arena.nbytes for start, size in (*blocks, *workspaces.values())):
        return "bounds"

    def in_arena(view, among=None):
        start = arena.buffer_offsets.get(view.buffer)
        chosen = bytes_of[view] if among is None else bytes_of[view] & among
        return set() if start is None else {start + byte for byte in chosen}

    written = {
        buffer: set(range(buffer.nbytes) if buffer.role in ("input", "state", "constant") else ())
        for buffer in listing.buffers()
    }
    owners, is_overwritten, moves_holes = {}, False, False
    for at in _run(commands):
        command = commands[at]
        out, closes = command.out, command.row.flow.bracket == "close"
        start, size = workspaces.get(at, (0, 0))
        workspace = set(range(start, start + size))
        if any(a.buffer is b.buffer and bytes_of[a] & bytes_of[b] for a, b in combinations(command.outs, 2)):
            return "bounds"
        for first, second in combinations([workspace, *map(in_arena, command.outs)], 2):
            is_overwritten |= bool(first & second)
        owners |= dict.fromkeys(workspace)
        holes = set()
        for view in (*command.reads, *([out] if closes else [])):
            if not bytes_of[view] <= written[view.buffer]:
                if command.op != "copy" or command.attributes["alpha"] != 1:
                    return "unwritten"
                moves_holes, holes = True, _holes_after_copy(view, out, written[view.buffer])
            values = in_arena(view, among=written[view.buffer])
            is_overwritten |= any(owners[byte] is not view.buffer for byte in values)
            is_overwritten |= any(view.buffer is not o.buffer and values & in_arena(o) for o in command.outs)
        for each in command.outs:
            written[each.buffer] = (written[each.buffer] | bytes_of[each]) - holes
            owners |= dict.fromkeys(in_arena(each), each.buffer)
        if closes:
            written |= {buffer: set() for buffer in written if command.scope[-1] in buffer.scope}
    if any(not bytes_of[view] <= written[view.buffer] for view in results):
        return "unwritten"
    return "overwritten" if is_overwritten else "holes" if moves_holes else None


def _holes_after_copy(source, target, written):
    size = source.dtype.itemsize
    origins = np.broadcast_to(positions(source).reshape(source.shape), target.shape).ravel()
    pairs = zip(origins.tolist(), positions(target).tolist(), strict=True)
    return {to * size + byte for origin, to in pairs for byte in range(size) if origin * size not in written}


def _run(commands):
    runs = [[]]
    for at, command in enumerate(commands):
        runs[-1].append(at)
        if command.row.flow.bracket == "open":
            runs.append([])
        elif command.row.flow.bracket == "close":
            body = runs.pop()
            runs[-1] += body * ROUNDS
    return runs[0]
