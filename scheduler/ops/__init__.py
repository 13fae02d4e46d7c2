"""The op table. Importing a module registers its rows. Passes read rows, and never test an op's name."""

from scheduler.ops import (
    activations,
    convolutions,
    elementwise,
    functions,
    fused,
    indexed,
    logic,
    loops,
    matrices,
    normalizing,
    parts,
    pooling,
    random,
    reductions,
    rounding,
    rounds,
    staged,
)
