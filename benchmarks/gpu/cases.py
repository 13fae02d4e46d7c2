"""The kernels against cuBLAS, cuDNN and cuSPARSE, through PyTorch and CuPy."""

import importlib
import itertools
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import scipy.sparse
import torch

import pykernels as pk
from benchmarks import work
from benchmarks.contest import Case
from benchmarks.gpu import card
from benchmarks.gpu.card import IS_REHEARSAL, Rotation, copies_for, ours

SHAPES = [*((size,) * 3 for size in (1024, 2048, 4096, 8192)), *work.OBLONG_SHAPES]
LAYERS = list(work.layers())
BATCH = 128


def _tolerance(dtype: torch.dtype, tf32: bool = False) -> float:
    return max(4 * torch.finfo(dtype).eps, 5e-3 if tf32 else 1e-3)


def matmul_case(shape: tuple[int, ...], layouts: tuple[str, str], dtype: torch.dtype, tf32: bool) -> Case:
    *batch, m, k, n = shape
    a, b = (
        card.random((*batch, columns, rows), dtype).mT
        if layout == "T"
        else card.random((*batch, rows, columns), dtype)
        for (rows, columns), layout in zip(((m, k), (k, n)), layouts, strict=True)
    )
    out = card.random((*batch, m, n), dtype)
    sets = [(a.clone(), b.clone(), out.clone()) for _ in copies_for(a.nbytes + b.nbytes + out.nbytes)]
    peers = {"PyTorch": Rotation(lambda a, b, out: torch.matmul(a, b, out=out), sets)}
    if dtype != torch.bfloat16 and not tf32:
        cupy, _ = card.cupy_modules()
        peers["CuPy"] = Rotation(
            lambda a, b, out: cupy.matmul(a, b, out=out), [list(map(cupy.from_dlpack, each)) for each in sets]
        )
    own = Rotation(partial(pk.matmul, tf32=tf32), [list(map(ours, each)) for each in sets])
    name = f"{'x'.join(map(str, shape))} {''.join(layouts)}"
    return Case(name, own, peers, 2 * out.numel() * k, tolerance=_tolerance(dtype, tf32))


def matmuls(
    dtype: torch.dtype, tf32: bool, shapes: Iterable[tuple[int, ...]] = SHAPES, layouts: str = "NT"
) -> Iterator[Case]:
    for shape, first, second in itertools.product(shapes, layouts, layouts):
        shrunk = (*(2 for _ in shape[:-3]), *(min(size, 24) for size in shape[-3:]))
        yield matmul_case(shrunk if IS_REHEARSAL else shape, (first, second), dtype, tf32)


def conv_case(op: str, layer: work.Layer, beta: int, dtype: torch.dtype) -> Case:
    """One peer is cuDNN with algorithm search, and the other is cuDNN with its own beta."""
    shapes = layer.shapes(1 if IS_REHEARSAL else BATCH)
    tensors = [
        (card.random(shape, dtype) / 4).contiguous(memory_format=torch.channels_last) for shape in shapes
    ]
    roles, sets, our_sets = work.CONVOLUTIONS[op], [], []

    def reset() -> None:
        sets[:] = [
            [tensor.clone() for tensor in tensors] for _ in copies_for(sum(each.nbytes for each in tensors))
        ]
        our_sets[:] = [[ours(each[role]) for role in roles] for each in sets]

    def through_pytorch(index: int) -> torch.Tensor:
        result = work.pytorch_convolution(op, layer, *sets[index])
        return sets[index][roles[2]].add_(result) if beta else result

    def through_us(engine: str, index: int) -> object:
        return getattr(pk, op)(*our_sets[index], **geometry, beta=beta, engine=engine)

    reset()
    geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    turns = [(index,) for index in range(len(sets))]
    peers = {
        "PyTorch": Rotation(through_pytorch, turns),
        "engine=cudnn": Rotation(partial(through_us, "cudnn"), turns),
    }
    operations = 2 * tensors[2].numel() * tensors[1][0].numel()
    return Case(
        f"{layer}, beta {beta}",
        Rotation(partial(through_us, "native"), turns),
        peers,
        operations,
        reset,
        4 * _tolerance(dtype),
    )


def convolutions(
    op: str, beta: int, dtype: torch.dtype, layers: Iterable[work.Layer] = LAYERS
) -> Iterator[Case]:
    for layer in layers:
        if IS_REHEARSAL and layer.groups == 1:
            layer = layer._replace(channels=min(layer.channels, 16), filters=16)
        yield conv_case(op, layer._replace(side=4) if IS_REHEARSAL else layer, beta, dtype)


def sparse_products(matrices: Iterable[tuple[str, scipy.sparse.csr_array]]) -> Iterator[Case]:
    cupy, sparse = card.cupy_modules()
    # Unlike `a @ x`, this writes to an array that it is given, as ours does.
    product = (lambda a, x, out: a @ x) if IS_REHEARSAL else importlib.import_module("cupyx.cusparse").spmv
    for name, matrix in matrices:
        x = np.random.default_rng(0).standard_normal(matrix.shape[1]).astype(matrix.dtype)
        out = np.zeros(matrix.shape[0], matrix.dtype)
        nbytes = sum(array.nbytes for array in (matrix.data, matrix.indices, matrix.indptr, x, out))
        vectors = [[torch.from_numpy(each).to(card.DEVICE) for each in (x, out)] for _ in copies_for(nbytes)]
        own = Rotation(
            pk.spmv, [(pk.SparseMatrix(matrix, device="cuda"), *map(ours, each)) for each in vectors]
        )
        sets = [(sparse.csr_matrix(matrix), *map(cupy.from_dlpack, each)) for each in vectors]
        theirs = Rotation(product, sets)
        yield Case(name, own, {"CuPy": theirs}, nbytes)


def small_call(library: str) -> Case:
    arrays = [card.random((8, 8), torch.float32) for _ in range(3)]
    peer = torch if library == "PyTorch" else card.cupy_modules()[0]
    a, b, out = map(peer.from_dlpack, arrays)
    return Case(
        "8x8",
        partial(pk.matmul, *map(ours, (a, b, out))),
        {library: partial(peer.matmul, a, b, out=out)},
        1024,
    )
