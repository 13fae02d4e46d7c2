"""Rules for those of PyTorch's ops that have rows or kernels here. The rest are decomposed into them."""

from scheduler.frontends.aten import (
    activations,
    arithmetic,
    attention,
    decompositions,
    indexing,
    layers,
    losses,
    norms,
    pools,
    random,
    reductions,
    shapes,
    sparse,
    transformers,
)
from scheduler.frontends.aten.call import DECOMPOSITIONS, RULES, Call, Missing, find
