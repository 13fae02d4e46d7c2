"""The op table. Passes read an op's properties from its row, and never test its name."""

from scheduler.ops import (
    contractions,
    elementwise,
    fused,
    indexed,
    loops,
    normalizing,
    pooling,
    random,
    reductions,
    rounds,
)
from scheduler.ops.row import Op

OPS: dict[str, Op] = {
    row.name: row
    for family in (
        contractions,
        elementwise,
        fused,
        indexed,
        loops,
        normalizing,
        pooling,
        random,
        reductions,
        rounds,
    )
    for row in family.ROWS
}

__all__ = ["OPS", "Op"]
