"""The op table. Importing a module registers its rows. Passes read rows, and never test an op's name."""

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
