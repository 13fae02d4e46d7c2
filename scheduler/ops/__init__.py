"""The op table. Passes read an op's properties from its row, and never test its name."""

from scheduler.ops import (
    activations,
    convolutions,
    elementwise,
    fused,
    indexed,
    loops,
    matrices,
    normalizing,
    pooling,
    random,
    reductions,
    rounds,
)
from scheduler.ops.row import Op

_FAMILIES = (
    activations,
    convolutions,
    elementwise,
    fused,
    indexed,
    loops,
    matrices,
    normalizing,
    pooling,
    random,
    reductions,
    rounds,
)
OPS: dict[str, Op] = {row.name: row for family in _FAMILIES for row in family.ROWS}

__all__ = ["OPS", "Op"]
