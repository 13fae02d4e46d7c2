"""How far apart checkpoints are. Any spacing costs one more forward pass, so the leanest is the best.

Even segments need the checkpoints and one tape. But a checkpoint is free once its segment is undone, so if
the two share a *pool*, earlier segments can be longer, and 30% less memory serves.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, count, takewhile
from math import isqrt, prod
from typing import NamedTuple

from pykernels._internal import DType
from scheduler.ir import Buffer, View
from scheduler.ir.geometry import Shape

_LENGTHS_TRIED = 32  # On each side of the square root, since the last segment's rounding matters.
_MOST_SEGMENTS = 2**13  # Compiling takes time for each. A loop that would need more is cut again.
_ALIGNED = 16  # Elements. Each part of a pool starts at a multiple of this.


class Spacing(NamedTuple):
    ends: Sequence[int]  # The rounds up to the end of each segment. The first is the longest.
    nbytes: int
    pool: Buffer | None = None  # It holds the checkpoints and tapes that have its type.


def even_spacing(rounds: int, checkpoint_bytes: int, row_bytes: int) -> Spacing:
    def nbytes(length: int) -> int:
        return -(-rounds // length) * checkpoint_bytes + length * row_bytes

    about = min(isqrt(rounds * checkpoint_bytes // max(row_bytes, 1)), rounds)
    length = min(range(max(1, about - _LENGTHS_TRIED), min(rounds, about + _LENGTHS_TRIED) + 1), key=nbytes)
    length = max(length, -(-rounds // _MOST_SEGMENTS))
    return Spacing([*range(length, rounds, length), rounds], nbytes(length))


def pooled_spacing(rounds: int, carried: Sequence[Buffer], tapes: Sequence[Buffer]) -> Spacing:
    """The first axis of each tape is that of the rounds."""
    shares = Counter[DType]()
    for tape in tapes:
        shares[tape.dtype] += tape.nbytes
    dtype = max(shares, key=shares.__getitem__)
    checkpoint = sum(_room(each.shape) for each in carried if each.dtype == dtype)
    row = max(1, sum(_room(each.shape[1:]) for each in tapes if each.dtype == dtype))

    def ends_in(size: int) -> Iterator[int]:
        """A segment's own checkpoint is restored before its tape is filled."""
        left = takewhile(lambda free: free >= max(row, checkpoint), (size - n * checkpoint for n in count()))
        return accumulate(free // row for free in left)

    def is_enough(units: int) -> bool:
        return any(end >= rounds for end in ends_in(units * _ALIGNED))

    most = even_spacing(rounds, checkpoint, row).nbytes // _ALIGNED + 1
    size = _ALIGNED * bisect_left(range(most), True, lo=most // 2, key=is_enough)
    ends = [*takewhile(lambda end: end < rounds, ends_in(size)), rounds]
    others = sum(len(ends) * each.nbytes for each in carried if each.dtype != dtype)
    others += sum(ends[0] * each.nbytes // rounds for each in tapes if each.dtype != dtype)
    pool = Buffer(f"{tapes[0].name}:pool", (size,), dtype, scope=tapes[0].scope)
    return Spacing(ends, pool.nbytes + others, pool)


def tables_in(pool: Buffer, rows: int, shapes: Mapping[Buffer, Shape], from_end: bool) -> dict[Buffer, View]:
    """A table for each buffer of the pool's type. The rows of one number lie together."""
    own = {buffer: shape for buffer, shape in shapes.items() if buffer.dtype == pool.dtype}
    starts = [0, *accumulate(map(_room, own.values()))]
    size = rows * starts[-1]
    block = View(pool)[pool.size - size : pool.size] if from_end else View(pool)[:size]
    block = block.reshape(rows, starts[-1])[:: -1 if from_end else 1]
    return {
        buffer: block[:, start : start + prod(shape)].reshape(rows, *shape)
        for (buffer, shape), start in zip(own.items(), starts, strict=False)
    }


def _room(shape: Shape) -> int:
    return -(-prod(shape) // _ALIGNED) * _ALIGNED
