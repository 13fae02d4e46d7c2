"""The names that a random module's source uses."""

from math import inf, nan

import numpy as np
import torch
from torch import nn, tensor
from torch.nn import functional as F

__all__ = ["F", "bf16", "draw", "f16", "f32", "f64", "filled", "i32", "i64", "inf", "loss", "nan", "nn"]
__all__ += ["tensor", "torch"]

f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
i64, i32 = torch.int64, torch.int32
_SPECIAL = {
    "zeros": [0.0, -0.0],
    "extreme": [1e-30, -1e-12, 1e-8, 40.0, -40.0, 800.0, -800.0, 1e12, -1e15],
    "nonfinite": [inf, -inf, nan, 0.0],
}


def draw(seed, shape, dtype=f64, kind="normal", layout="contiguous"):
    rng = np.random.default_rng(seed)
    if layout == "expanded":
        return draw(seed, (1, *shape[1:]), dtype, kind).expand(shape)
    if layout == "transposed":
        return draw(seed, shape[::-1], dtype, kind).permute(*reversed(range(len(shape))))
    if layout == "sliced":
        return draw(seed, (*shape[:-1], 2 * shape[-1] + 1), dtype, kind)[..., 1::2]
    if layout == "channels last":
        return draw(seed, (shape[0], *shape[2:], shape[1]), dtype, kind).movedim(-1, 1)
    if not dtype.is_floating_point:
        values = rng.integers(0, 2, shape) if dtype == torch.bool else rng.integers(-4, 6, shape)
    elif kind == "ties":
        values = rng.integers(-2, 3, shape) / 2
    else:
        values = rng.standard_normal(shape)
        if kind in _SPECIAL:
            values = np.where(rng.random(shape) < 0.3, rng.choice(_SPECIAL[kind], shape), values)
    return torch.tensor(values, dtype=dtype)


def filled(seed, layer, dtype=f64):
    """The layer with random weights and statistics, since the usual ones and zeros would hide faults."""
    rng = np.random.default_rng(seed)
    for name, each in layer.to(dtype).state_dict().items():
        if each.is_floating_point():
            each.copy_(tensor(rng.uniform(0.5 if "running_var" in name else -1, 1, each.shape)))
    return layer


def loss(*terms):
    """Each element has its own weight. It is one product, since each call costs time to trace."""
    joined = torch.cat([each.flatten() for each in terms]) if terms[1:] else terms[0].flatten()
    joined = joined if joined.dtype == f64 else joined.double()
    return joined @ torch.linspace(-0.7, 1.9, len(joined), dtype=f64)
