"""Products in 16 bits and int8, against our own float32 or against PyTorch in the same type."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import pykernels as pk
from benchmarks.contest import Call, Case
from benchmarks.cpu.matmul_cases import SHAPES
from benchmarks.work import CONVOLUTIONS, layers, pytorch_convolution

FLOAT32, PYTORCH = "our float32", "PyTorch"
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "int8": 1e-4}


def to_host(result: object) -> np.ndarray:
    return np.asarray(result.double() if isinstance(result, torch.Tensor) else result).astype(np.float64)


def random_tensor(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return ((values * 30).clamp(-127, 127) if dtype == "int8" else values).to(getattr(torch, dtype))


def on_arrays(kernel: Call, *tensors: torch.Tensor, **options: object) -> Call:
    """NumPy has no bfloat16 of its own, so those go through their bits."""
    arrays = [
        each.view(torch.int16).numpy().view("bfloat16") if each.dtype == torch.bfloat16 else each.numpy()
        for each in tensors
    ]
    return partial(kernel, *arrays, **options)


def matmuls(dtype: str, peer: str, small: bool) -> Iterator[Case]:
    for shape, second in itertools.product(SHAPES, "NT"):
        *batch, m, k, n = (min(size, 40) for size in shape) if small else shape
        a = random_tensor((*batch, m, k), dtype)
        b = random_tensor((*batch, k, n), dtype) if second == "N" else random_tensor((*batch, n, k), dtype).mT
        out = torch.zeros((*batch, m, n), dtype=torch.int32 if dtype == "int8" else a.dtype)
        if peer == FLOAT32:
            other = on_arrays(pk.matmul, a.float(), b.float(), out.float())
        else:
            other = partial(torch.matmul, a, b, out=out)
        name = f"{'x'.join(map(str, shape))} N{second}"
        yield Case(
            name,
            on_arrays(pk.matmul, a, b, out),
            {peer: other},
            2 * out.numel() * k,
            tolerance=TOLERANCES[dtype],
        )


def convolutions(dtype: str, peer: str, small: bool) -> Iterator[Case]:
    """int8 has only the forward one."""
    for op, layer in itertools.product(["conv2d"] if dtype == "int8" else CONVOLUTIONS, layers()):
        shapes = layer._replace(side=2).shapes(1) if small else layer.shapes(8)
        if small and np.prod(shapes[1]) > 2**16:
            continue
        x, w, y = tensors = [
            random_tensor(s, dtype).contiguous(memory_format=torch.channels_last) for s in shapes
        ]
        first, second, like_result = (tensors[role] for role in CONVOLUTIONS[op])
        out = torch.zeros_like(like_result, dtype=torch.int32 if dtype == "int8" else None)
        geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        ours = partial(on_arrays, getattr(pk, op), **geometry)
        if peer == FLOAT32:
            other = ours(first.float(), second.float(), out.float())
        else:
            other = partial(pytorch_convolution, op, layer, x, w, y)
        name = f"{op.removeprefix('conv2d_backward_')} {layer}"
        yield Case(
            name,
            ours(first, second, out),
            {peer: other},
            2 * y.numel() * w[0].numel(),
            tolerance=TOLERANCES[dtype],
        )
