"""Offsets in one arena, from lifetimes."""

from collections.abc import Collection, Iterable, Sequence

from pykernels._internal import native
from scheduler.ir.literals import as_integer

_MAX_TOTAL = 2**62
_CAPACITY_STEPS = 5 * 10**9  # Several seconds of search, before giving up on a capacity.


def pack(blocks: Iterable[Sequence[int]], *, alignment: int = 1, capacity: int | None = None) -> list[int]:
    """An offset for each `(start, end, size)`, such that blocks alive together share no bytes.

    Lifetimes are half-open. With a `capacity`, a `ValueError` says whether the blocks cannot fit in it, or
    the search gave up. The search counts steps, so the same arguments always give the same result.
    """
    if not isinstance(blocks, Iterable):
        raise TypeError(f"pack: blocks is {blocks!r}, but must be a list of (start, end, size)")
    checked = [_checked(index, block) for index, block in enumerate(blocks)]
    if (alignment := as_integer("pack", "alignment", alignment)) < 1:
        raise ValueError(f"pack: alignment is {alignment}, but must be at least 1")
    if sum(size + alignment for _, _, size in checked) > _MAX_TOTAL:
        raise ValueError("pack: the sizes add up to more than 2**62")
    limit = _MAX_TOTAL if capacity is None else as_integer("pack", "capacity", capacity)
    offsets, needed, bound = native.pack_blocks(checked, alignment, limit, _CAPACITY_STEPS)
    if bound > limit:
        alive = native.peak_bytes(checked)
        reason = f"{alive} are alive at once" if alive > limit else f"every packing takes at least {bound}"
        raise ValueError(f"pack: the blocks cannot fit in {limit} bytes, since {reason}")
    if needed > limit:
        raise ValueError(f"pack: gave up on fitting {limit} bytes; the best packing found takes {needed}")
    return offsets


def height(blocks: Sequence[tuple[int, int, int]], offsets: Sequence[int]) -> int:
    placed = zip(blocks, offsets, strict=True)
    return max((offset + size for (start, end, size), offset in placed if end > start), default=0)


def _checked(index: int, block: Sequence[int]) -> tuple[int, int, int]:
    if type(block) is tuple and len(block) == 3:  # The usual case, which a large program has many of.
        start, end, size = block
        if type(start) is type(end) is type(size) is int and 0 <= start <= end < 2**63 and size >= 0:
            return start, end, size
    if not isinstance(block, Collection) or len(block) != 3:
        raise TypeError(f"pack: block {index} is {block!r}, but must be (start, end, size)")
    start, end, size = (as_integer("pack", f"a value of block {index}", value) for value in block)
    if end < start or size < 0:
        raise ValueError(f"pack: block {index} is {block!r}, but needs start <= end and size >= 0")
    return start, end, size
