"""The shapes, layers and matrices that both devices are timed on."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.spatial import Delaunay, KDTree

from examples.conjugate_gradients import laplacian

# (batch..., M, K, N)
OBLONG_SHAPES = [
    (1, 4096, 4096),
    (32, 4096, 4096),
    (4096, 64, 4096),
    (3136, 576, 64),
    (511, 769, 1023),
    (96, 128, 64, 128),
]


class Layer(NamedTuple):
    side: int
    channels: int
    filters: int
    taps: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    @property
    def padding(self) -> int:
        return self.dilation * (self.taps // 2)

    def shapes(self, batch: int) -> tuple[tuple[int, ...], ...]:
        """Of x, w and y."""
        out_side = (self.side - 1) // self.stride + 1
        return (
            (batch, self.channels, self.side, self.side),
            (self.filters, self.channels // self.groups, self.taps, self.taps),
            (batch, self.filters, out_side, out_side),
        )

    def __str__(self) -> str:
        extras = [f" {name} {value}" for name, value in list(self._asdict().items())[4:] if value != 1]
        return f"{self.side}^2 {self.channels}->{self.filters} {self.taps}x{self.taps}{''.join(extras)}"


def layers() -> Iterator[Layer]:
    """ResNet-50's distinct ones, a depthwise one and a dilated one."""
    yield Layer(224, 3, 64, 7, stride=2)
    yield from (Layer(56, 64, 64, 1), Layer(56, 64, 64, 3), Layer(56, 64, 256, 1), Layer(56, 256, 64, 1))
    for side, width in ((28, 128), (14, 256), (7, 512)):
        yield Layer(2 * side, 2 * width, width, 1)
        yield Layer(2 * side, width, width, 3, stride=2)
        yield Layer(2 * side, 2 * width, 4 * width, 1, stride=2)
        yield from (
            Layer(side, width, 4 * width, 1),
            Layer(side, 4 * width, width, 1),
            Layer(side, width, width, 3),
        )
    yield Layer(56, 144, 144, 3, groups=144)
    yield Layer(28, 128, 128, 3, dilation=2)


# Which of x, w and y are each kernel's two operands and its result.
CONVOLUTIONS = {"conv2d": (0, 1, 2), "conv2d_backward_data": (2, 1, 0), "conv2d_backward_filter": (2, 0, 1)}


def pytorch_convolution(
    op: str, layer: Layer, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor
) -> torch.Tensor:
    geometry = ([layer.stride] * 2, [layer.padding] * 2, [layer.dilation] * 2, False, [0, 0], layer.groups)
    if op == "conv2d":
        return torch.convolution(x, w, None, *geometry)
    result = CONVOLUTIONS[op][2]
    return torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [result == 0, result == 1, False])[
        result
    ]


# The transitions of a five-state hidden Markov model, from the Shonan staging challenge.
FIVE_STATES = [[1, 0, 0, 1, 0], [0, 0, 1, 0, 0], [0, 1, 0, 0, 0], [0, 0, 1, 1, 1], [0, 0, 1, 0, 1]]


def power_law_graph(nodes: int) -> scipy.sparse.sparray:
    """Eight edges a node. Both in-degrees and out-degrees have a tail with exponent 2.25."""
    rng = np.random.default_rng(0)
    ends = [rng.permutation(nodes)[(nodes * rng.random(8 * nodes) ** 5).astype(int)] for _ in range(2)]
    return scipy.sparse.coo_array((rng.random(8 * nodes), ends), shape=(nodes, nodes))


def prepared(source: object) -> scipy.sparse.csr_array:
    """In single precision, with 32-bit indices."""
    matrix = scipy.sparse.csr_array(source)
    matrix = matrix.astype(np.complex64 if matrix.dtype.kind == "c" else np.float32)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return matrix


def small_matrices(folder: Path | None) -> Iterator[tuple[str, scipy.sparse.csr_array]]:
    yield "5x5", prepared(FIVE_STATES)
    for path in sorted(folder.glob("*.mtx")) if folder else ():
        yield path.stem, prepared(scipy.io.mmread(path))


def large_matrices(small: bool) -> Iterator[tuple[str, scipy.sparse.csr_array]]:
    yield "Laplacian", prepared(laplacian(30 if small else 1000))
    yield "power-law graph", prepared(power_law_graph(1000 if small else 1_000_000))


def linked(pairs: np.ndarray, nodes: int) -> scipy.sparse.csr_array:
    links = scipy.sparse.csr_array((np.ones(pairs.shape[1], np.float32), pairs), shape=(nodes, nodes))
    return links + links.T + scipy.sparse.eye_array(nodes, dtype=np.float32)


def triangles(side: int) -> scipy.sparse.csr_array:
    """Which nodes are neighbours, where each square of a grid is cut along either diagonal at random."""
    rng = np.random.default_rng(0)
    node = rng.permutation(side * side).reshape(side, side)
    rises = rng.random((side - 1, side - 1)) < 0.5
    cuts = np.where(rises, node[1:, :-1], node[:-1, :-1]), np.where(rises, node[:-1, 1:], node[1:, 1:])
    pairs = (node[:-1], node[1:]), (node[:, :-1], node[:, 1:]), cuts
    return linked(np.hstack([np.reshape(pair, (2, -1)) for pair in pairs]), side * side)


def point_cloud(nodes: int) -> scipy.sparse.csr_array:
    """Random points in a cube, each with about as many neighbours as a node has among tetrahedra."""
    radius = (14 / nodes / (4 / 3 * np.pi)) ** (1 / 3)
    pairs = KDTree(np.random.default_rng(0).random((nodes, 3))).query_pairs(radius, output_type="ndarray")
    return linked(pairs.T, nodes)


def in_a_narrow_band(links: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    order = reverse_cuthill_mckee(links, symmetric_mode=True)
    return links[order][:, order]


def meshes(small: bool) -> Iterator[tuple[str, scipy.sparse.csr_array]]:
    """Which nodes are neighbours, in a 3-D grid and among triangles that are numbered for a narrow band."""
    side, nodes = (10, 1000) if small else (100, 500_000)
    line = scipy.sparse.eye_array(side, k=1)
    yield "3-D grid", prepared(scipy.sparse.kronsum(scipy.sparse.kronsum(line, line), line))
    starts, others = Delaunay(np.random.default_rng(0).random((nodes, 2))).vertex_neighbor_vertices
    yield (
        "triangles",
        prepared(in_a_narrow_band(scipy.sparse.csr_array((np.ones(len(others)), others, starts)))),
    )


def unstructured_matrices(small: bool) -> Iterator[tuple[str, scipy.sparse.csr_array]]:
    """A million rows, with random values. A shuffled mesh's numbers say nothing of where its nodes lie."""
    rng, side = np.random.default_rng(0), 30 if small else 1000
    nodes = side * side

    def with_values(pattern: object) -> scipy.sparse.csr_array:
        matrix = prepared(pattern)
        matrix.sort_indices()
        matrix.data = rng.standard_normal(matrix.nnz, np.float32)
        return matrix

    ends = rng.integers(nodes, size=(2, 10 * nodes))
    yield "uniform", with_values(scipy.sparse.coo_array((np.ones(10 * nodes), ends), shape=(nodes, nodes)))
    yield "power-law graph", with_values(power_law_graph(nodes))
    for name, links in (("2-D mesh", triangles(side)), ("3-D mesh", point_cloud(nodes))):
        yield f"{name}, shuffled", with_values(links)
        yield f"{name}, banded", with_values(in_a_narrow_band(links))


def matrices(small: bool, folder: Path | None) -> Iterator[tuple[str, scipy.sparse.csr_array]]:
    yield from small_matrices(folder)
    yield from large_matrices(small)
