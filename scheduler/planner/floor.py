"""A total of memory that no recomputing, reordering or merging can get under."""

from scheduler.ir import Buffer, Command, Listing


def least_total(listing: Listing) -> int:
    """Of a list that is laid out: what lies outside the arena, and the temporaries of one command."""
    kept = (each for each in listing.buffers() if each.role in ("state", "output", "constant"))
    outside = sum(each.nbytes for each in kept if each.role != "constant" or each.size > 1)
    group_of = _merge_groups(listing)

    def needs(command: Command) -> int:
        sizes: dict[Buffer, int] = {}
        for view in command.views:
            if (group := group_of.get(view.buffer, view.buffer)).role == "temporary":
                sizes[group] = max(sizes.get(group, 0), view.nbytes)
        return sum(sizes.values())

    return outside + max(map(needs, filter(_stays, listing.commands)), default=0)


def _stays(command: Command) -> bool:
    """`merge` can drop a copy, and `stage` can join elementwise commands and the sum that follows them."""
    row = command.row
    return row.algebra.expression is None and row.operands.in_place is None and command.out.size > 1


def _merge_groups(listing: Listing) -> dict[Buffer, Buffer]:
    """One buffer for all that might be merged together. It is a temporary only if they all are."""
    leaders: dict[Buffer, Buffer] = {}

    def find(buffer: Buffer) -> Buffer:
        while (leader := leaders.setdefault(buffer, buffer)) is not buffer:
            leaders[buffer] = leaders[leader]
            buffer = leader
        return buffer

    for command in listing.commands:
        for view in command.inputs[command.row.operands.in_place or slice(0)]:
            if (view.shape, view.dtype) == (command.out.shape, command.out.dtype):
                first, second = find(view.buffer), find(command.out.buffer)
                leader = second if first.role == "temporary" else first
                leaders[first] = leaders[second] = leader
    return {buffer: find(buffer) for buffer in list(leaders)}
