"""NumPy's functions, operators and methods on views, against the same code on NumPy's arrays."""

import inspect
import math
import operator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from scipy import special

import scheduler
from pykernels._internal import on_host
from scheduler.ir import OPS
from scheduler.ir.views import FUNCTIONS
from scheduler.program.numpy_api import formulas
from tests.support.arrays import generators, pick, random_values
from tests.support.gradients import check_with_gradients
from tests.support.plans import normal, ops, program_with

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = ["bool", "int8", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128"]
REAL = TYPES[:-2]
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, np.inf, -np.inf, np.nan]
UFUNCS = {row.ufunc for row in OPS.values() if row.ufunc}
UFUNCS |= {
    getattr(special, key) if isinstance(key, str) else key for key in formulas.EXACT | formulas.ROUNDED
}
NAMES = {"np": np, "special": special}


def values(rng, shape, dtype):
    return (
        np.asarray(rng.random(shape) < 0.5)
        if dtype == "bool"
        else np.asarray(random_values(rng, shape, dtype))
    )


def listed(result):
    return [] if result is None else list(result) if isinstance(result, (tuple, list)) else [result]


def assert_agrees(found, expected, coarsest=np.float64, note=""):
    """Rounding is judged by the coarsest type on the way."""
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), note
    if expected.dtype.kind in "bi":
        np.testing.assert_array_equal(found, expected, err_msg=note)
        return
    error = 8 * float(max(np.finfo(expected.dtype).eps, np.finfo(coarsest).eps))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1) if note.startswith("sums") else 1
    np.testing.assert_allclose(found, expected, rtol=error, atol=error * float(scale), err_msg=note)


def check(function, arrays, device="cpu", note="sums", in_loop=False):
    """The results, what is left in the operands, and that a result is a copy wherever NumPy's is."""
    copies = [array.copy() for array in arrays]
    expected = listed(function(*copies))
    p = scheduler.Program()
    if in_loop:
        tables = [p.state(f"x{at}", np.stack([array] * 2)) for at, array in enumerate(arrays)]
        kept = [p.buffer((2, *np.shape(each)), np.asarray(each).dtype) for each in expected]
        with p.loop(2) as loop:
            results = listed(function(*(table[loop.index] for table in tables)))
            for table, result in zip(kept, results, strict=True):
                assert result.shape == table.shape[1:]
                table[loop.index] = result
        views, outputs = tables, [table[1] for table in kept]
    else:
        views = [p.state(f"x{at}", array) for at, array in enumerate(arrays)]
        outputs = results = listed(function(*views))
    for at, (output, result, wanted) in enumerate(zip(outputs, results, expected, strict=True)):
        p.output(str(at), output)
        for view, copy in zip(views, copies, strict=True):
            is_new = isinstance(wanted, np.ndarray) and wanted.size and not np.may_share_memory(wanted, copy)
            assert not (is_new and result.buffer is view.buffer), note
    plan = scheduler.compile(p, device)
    found = [
        on_host("test", "a result", each) for each in (*scheduler.run(plan).values(), *plan.state.values())
    ]
    found[len(expected) :] = [each[1, ...] if in_loop else each for each in found[len(expected) :]]
    floats = [array.dtype for array in arrays if array.dtype.kind in "fc"]
    coarsest = max(floats, key=lambda dtype: np.finfo(dtype).eps, default=np.float64)
    for each, wanted in zip(found, [*expected, *copies], strict=True):
        assert_agrees(each, wanted, coarsest, note)


@pytest.mark.parametrize(
    "ufunc", sorted(UFUNCS, key=lambda each: each.__name__), ids=lambda each: each.__name__
)
def test_ufuncs_on_each_type_and_on_mixed_ones(ufunc):
    rng = np.random.default_rng(list(ufunc.__name__.encode()))
    mixed = [[pick(rng, *REAL), pick(rng, *REAL)] for _ in range(4 * (ufunc.nin - 1))]
    for dtypes in [*([dtype] * ufunc.nin for dtype in REAL), *mixed]:
        arrays = [
            values(rng, shape, dtype) for shape, dtype in zip([(9, 2), (9, 1, 1)], dtypes, strict=False)
        ]
        for array in arrays:
            if array.dtype.kind == "f":
                array.flat[:9] = SPECIAL
            elif ufunc in (np.power, np.reciprocal, np.left_shift, np.right_shift) and array is arrays[-1]:
                array[...] = np.maximum(abs(array), 1)
        try:
            is_supported = str(ufunc(*arrays).dtype) in TYPES
        except TypeError:
            is_supported = False
        if is_supported:
            check(ufunc, arrays, note=str(dtypes))
        else:
            with pytest.raises(TypeError, match=ufunc.__name__):
                ufunc(*map(scheduler.Program().constant, arrays))


@pytest.mark.parametrize("dtype", TYPES[-2:])
def test_complex_functions_keep_their_digits_and_their_cuts(dtype):
    limits = np.finfo(dtype)
    parts = [
        0.0,
        -0.0,
        1,
        -1,
        1e-4,
        -3.5,
        40,
        limits.tiny * 4,
        -limits.tiny * 4,
        limits.max / 2,
        -limits.max / 2,
    ]
    for ufunc, reals, imaginaries in [
        (np.sqrt, [*parts, limits.max, np.inf, -np.inf], [*parts, limits.smallest_subnormal * 1024, np.inf]),
        (np.log, [*parts, np.inf], parts),
        (np.exp, [*parts[:7], -np.inf, np.inf, np.log(limits.max) - 0.5], parts[:7]),
        (np.negative, SPECIAL, SPECIAL),
    ]:
        z = np.empty((len(reals), len(imaginaries)), dtype)
        z.real, z.imag = np.array(reals)[:, None], imaginaries
        p, view = program_with(z=z)
        p.output("y", ufunc(view))
        found, expected = scheduler.run(scheduler.compile(p), {"z": z})["y"], ufunc(z)
        for part in (np.real, np.imag):
            np.testing.assert_allclose(
                part(found), part(expected), rtol=8 * limits.eps, atol=limits.tiny, err_msg=ufunc.__name__
            )


# x and y are (4, 3, 4), v is (4,), i is (4,) of indices that fit every axis, and m is a mask like x.
ANY_TYPE = """
x.sum(), np.sum(x, 1), x.sum((0, -1), keepdims=True), np.sum(x, ()), np.sum(x[:0], 0), np.add.reduce(x)
np.prod(v), x.prod(1), np.multiply.reduce(x[:, :2], axis=1, keepdims=True), np.prod(x[:0], 0)
x.mean(), np.mean(x, (1, 2), keepdims=True), x.var(), np.var(x, 0, ddof=1), x.std(-1, keepdims=True)
x.any(), np.all(x, 1), np.any(x[:0], 0), np.all(x[:0]), np.logical_or.reduce(x), np.count_nonzero(x, 1)
np.cumsum(x), x.cumsum(1), np.cumprod(v), np.add.accumulate(x), np.multiply.accumulate(x[:2], axis=0)
np.trace(x), np.trace(x, 1, 2, 0), np.diagonal(x, -1), np.diag(v, -1), np.diag(x[0], 1), np.diag(x[0], 7)
np.tril(x), np.triu(x, 1), np.tril(v, -1), np.triu(x, -9)
np.diff(x), np.diff(x, 2, 0), np.diff(v, prepend=y[0, 0], append=y[0, 0, 0]), np.diff(x, 0)
np.linalg.norm(x), np.linalg.norm(v), np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(x[0], "fro")
[np.linalg.norm(x, order, -1) for order in (0, 1, 2, 3, np.inf, -np.inf)]
[np.linalg.norm(x, order, (2, 1)) for order in (1, -1, np.inf, -np.inf)]
np.where(m, x, y), np.where(x, 1.5, 0), np.where(m, x, 2), np.where(m[0], np.float32(1), v)
np.select([m, m[::-1]], [x, y], 0)
np.concatenate([x, y], -1), np.concatenate([v, np.ones(2, "float32"), [1, 2]]), np.concatenate([x, v], None)
np.concatenate([x]), np.concatenate(x), np.stack([x, y], -1), np.stack([v[0], 2.0]), np.append(x, v)
np.vstack([v, y[0]]), np.hstack([v, v[0]]), np.hstack([x, y])
np.dstack([v, v]), np.column_stack([v, x[:, 0]])
np.split(x, 2) + np.array_split(x, 2, 1) + np.split(v, [1, 3]) + np.hsplit(x, 3) + np.dsplit(x, [1])
[np.pad(x, ((1, 9), (0, 2), (5, 0)), mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")]
np.pad(v, 0), np.pad(x[0], 1, constant_values=((1, 0), (0, 1))), np.pad(v, (1, 2), constant_values=v[1])
np.roll(x, 5), np.roll(x, -1, 1), np.roll(x, (1, 2, 1), (0, -1, 0)), np.roll(v, 4), np.roll(x[:0], 1, 0)
np.flip(x), np.flip(x, (0, 2)), np.flipud(x), np.fliplr(x)
np.tile(v, 1), np.tile(x, (2, 1, 1, 3)), np.tile(x, 0)
np.repeat(x, 1), np.repeat(x, 2, 1), np.repeat(v, [1, 0, 2, 3])
np.reshape(x, (2, -1)), np.reshape(x.T, -1), x.ravel(), np.ravel(x.T), np.ravel(v[::2]), x.flatten()
np.transpose(x), np.transpose(x, (1, 0, 2)), np.moveaxis(x, 0, -1), np.swapaxes(x, 0, 1), np.rollaxis(x, 2)
np.squeeze(x[:1, :, :1]), x[:1, :1].squeeze(1), np.expand_dims(x, (0, -1)), np.atleast_2d(v), np.atleast_3d(v)
np.broadcast_to(v, (2, 3, 4)), np.broadcast_to(v, (1, 4))
*np.meshgrid(v, i, [1.0]), *np.meshgrid(v, indexing="ij")
np.zeros_like(x), np.ones_like(x, "float32"), np.full_like(x, 1, shape=2), np.full_like(x, v)
x.copy(), np.copy(x.T), x.astype("complex128"), x.astype(x.dtype), x.astype(bool), x.real, x.imag, x.conj()
np.dot(v, v), x.dot(v), np.dot(x, y[0].T), np.dot(x[0], np.swapaxes(y, 1, 2)), np.dot(v, 2), np.vdot(x, y)
np.inner(x, y[0]), np.outer(v, y[0]), np.tensordot(x, y, 3)
np.tensordot(x, y, ([0, 1], [2, 1])), np.kron(x[0], v)
m @ m[0].T, np.matmul(m, y[0].T), np.matvec(x, v), np.vecmat(v, y[0].T)
np.vecdot(x, y), np.linalg.vecdot(x, v, axis=0)
np.average(x), np.average(x, 0, [1, 2, 3, 4]), np.average(x, (0, 1), np.full(x.shape, 2), keepdims=True)
np.einsum("iji->j", x), np.einsum("ijk,ljk", x, y)
np.einsum("ij->i", x[0, :, :1]), np.einsum("...k,k,...k", x, v, y)
np.einsum(x, [0, 1, 2], y, [0, 1, 3], [3, 2]), np.einsum("ij->ji", x[0])
np.einsum("ij,jk", x[0, :, :0], y[0, :0])
np.multiply.outer(v, y[0]), np.add.outer(np.arange(2), v), np.equal(x, y)
np.not_equal(x, 1), np.array_equal(x, x)
np.isclose(x, y, atol=1), np.isclose(x, 1), np.allclose(x, x)
np.isclose(np.ones(4, int), v, 0.5), np.logical_xor(x, y)
np.take(x, i), np.take(x, i.reshape(2, 2), 1), np.take(x, 1, 0)
np.take(v, i * 5, mode="wrap"), np.take(v, i, mode="clip")
np.take_along_axis(x, i[None, None], 2), np.take_along_axis(x[:1], i[:, None, None], 1)
np.take_along_axis(x, i, None)
x[i], x[:, i], x[i, i], x[i, :, i], x[..., i[:, None], [0, -1]]
x[1, :, i], x[None, i[0], ::-1], v[i[0]], x[[]]
x[np.eye(4, 3, dtype=bool)], x[..., [True, False, False, True]], x[i, ..., 0], x[:, 1, ..., i]
x[i] = x[0]; y[:, [0, 2], 1:] = 1; v[i[0]] = 0
x[i, :, i] = x[:, :, 0].copy(); y[np.eye(4, 3, dtype=bool)] = y[0, 0]
x[m] = 1; y[:, m[0, :, 0]] = y[0, 0, 0].copy(); v[..., m[0, 0]] = 0
np.put_along_axis(x, np.argsort(m, 1, kind="stable")[:, :2], v, 1); np.put_along_axis(v, i[:1], v[2], 0)
np.copyto(x, v); np.copyto(y, y[::-1].copy(), where=m); np.fill_diagonal(x[0], 1)
x * m, m + m, m * 2.5, np.add(x, y), np.multiply(x, np.ones(4)), np.square(x), abs(x), np.divide(x, 2)
"""
NOT_BOOL = """
np.add.at(x, i, v); np.subtract.at(x, (i, 1, i), 2); np.multiply.at(v, i, 2); np.add.at(y, slice(1), 1)
x @ x[0].T, v @ np.swapaxes(x, 1, 2), np.matmul(x, y[0].T), np.matmul(x, np.ones(4))
x[i] += 1; y[i[0]] *= 2; v[[0, 0]] -= v[:2]
np.cross(x[..., :3], y[0, 0, 1:]), np.polyval(v, y[0]), np.polyval([1.0, 2, 3], x), +x, x**2, x**3
np.sum(x, 0, out=x[0]); np.cumsum(v, out=v); np.square(y, out=y)
np.nan_to_num(x), np.angle(x), np.angle(x, deg=True), np.sum(x, dtype="complex128")
"""
ORDERED = """
x.max(), np.min(x, (0, 1)), np.amax(x, 2, keepdims=True), np.maximum.reduce(x), np.minimum.reduce(x, None)
x.argmax(), np.argmin(x, 1), np.argmax(x, -1, keepdims=True), np.argmin(x, keepdims=True)
np.sort(x), np.sort(x, None), np.argsort(x, 0, kind="stable")
x < y, x <= 1, 0.5 > x, np.ones(4) >= x
(x > 0) & ~m | (y < 0) ^ m, np.maximum(x, 0), np.minimum(x, np.float64(0))
np.clip(x, -1, 1), x.clip(y, None), np.clip(x, 0.5, v), x.clip(max=1), np.clip(np.zeros(4, "float32"), v, y)
"""
SIGNED = """
np.maximum.at(x, i, v); np.minimum.at(v, i, 0)
x // 2, 7 // (abs(x) + 1 if x.dtype != "int8" else np.maximum(x, 1)), x % 3, 2.0**x
np.round(x), np.round(x, -1), np.ptp(x, 1)
*np.gradient(x), np.gradient(x, 0.5, axis=1, edge_order=2), np.sinc(x), np.logaddexp.reduce(x, 1)
np.trapezoid(x), np.trapezoid(x, v, axis=0), np.trapezoid(x, y), np.trapezoid(v, dx=0.5)
x **= 2; y //= 2; v %= 3
"""
FLOATS = """
[np.convolve(v, b, m) for b in (y[0, :, 0], y[0].ravel()) for m in ("full", "same", "valid")]
np.round(x, 1), np.nan_to_num(x / 0 * m, nan=2), np.isclose(np.log(x), np.log(x), equal_nan=True)
"""
INTEGERS = """
x << 2, 1 << abs(x), x >> 1, x & y, 5 | x, x ^ 3, ~x
x <<= 1; x >>= 2; x &= 6; x |= m; v ^= v[0].copy()
"""
CASES = [
    (line, dtypes)
    for text, dtypes in [
        (ANY_TYPE, TYPES),
        (NOT_BOOL, TYPES[2:]),
        (ORDERED, REAL),
        (SIGNED, TYPES[2:7]),
        (FLOATS, TYPES[5:7]),
        (INTEGERS, TYPES[1:4]),
    ]
    for line in text.strip().splitlines()
]


def function_of(line):
    def function(x, y, v, i, m):
        names = NAMES | {"x": x, "y": y, "v": v, "i": i, "m": m}
        return exec(line, names) if ";" in line else eval(f"({line})", names)

    return function


def operands(rng, dtype, other):
    x, y, v = values(rng, (4, 3, 4), dtype), values(rng, (4, 3, 4), other), values(rng, 4, dtype)
    return [x, y, v, rng.integers(-3, 3, 4).astype(pick(rng, "int32", "int64")), values(rng, x.shape, "bool")]


@pytest.mark.parametrize(("line", "dtypes"), CASES, ids=[line[:30] for line, _ in CASES])
def test_functions(line, dtypes):
    """Each line gets a floating type, in a loop too, and a few others."""
    for number, rng in enumerate(generators(4)):
        rng = np.random.default_rng([rng.integers(2**32), *line.encode()])
        dtype = "float32" if number < 1 and "float32" in dtypes else pick(rng, *dtypes)
        arrays = operands(rng, dtype, pick(rng, dtype, *dtypes))
        check(
            function_of(line), arrays, note=f"sums {arrays[0].dtype} {arrays[1].dtype}", in_loop=number == 1
        )


@pytest.mark.gpu
def test_functions_on_the_gpu():
    for number, (line, dtypes) in enumerate(CASES[::2]):
        dtype = "float32" if "float32" in dtypes else "int32"
        check(function_of(line), operands(np.random.default_rng(number), dtype, dtype), "cuda")


def random_key(rng, shape):
    """With the places of the arrays that are to be views."""
    common, key = tuple(rng.integers(1, 4, rng.integers(3))), []
    for size in shape:
        own = tuple(pick(rng, each, each, 1) for each in common[rng.integers(len(common) + 1) :]) or (1,)
        array = rng.integers(-size, size, own)
        key += [None] * (rng.random() < 0.15)
        key.append(pick(rng, array, array, int(array.flat[0]), slice(None), slice(None, None, -2)))
    start = rng.integers(len(key) + 1)
    key[start : start + rng.integers(2)] = pick(rng, [...], [...], key[start : start + 1])[:1]
    return key, [at for at, item in enumerate(key) if isinstance(item, np.ndarray) and rng.random() < 0.6]


def test_random_indices_read_write_and_accumulate():
    def use(key, places, x, values, *indices):
        given = dict(zip(places, indices, strict=True))
        key = tuple(given.get(at, item) for at, item in enumerate(key))
        read, added = x[key].copy(), x.copy()
        np.add.at(added, key, values)
        x[key] = values
        return read, added

    for rng in generators(100):
        x = rng.standard_normal(rng.integers(1, 5, rng.integers(1, 5)))
        key, places = random_key(rng, x.shape)
        try:
            shape = x[tuple(key)].shape
        except IndexError:  # The ellipsis moved an index to a shorter axis.
            continue
        values = rng.standard_normal([pick(rng, size, size, 1) for size in shape])
        check(partial(use, key, places), [x, np.asarray(values), *(key[at] for at in places)])


@pytest.mark.parametrize("write", [False, True])
def test_each_index_is_checked_against_its_own_axis(device, write):
    p, x, rows, columns = program_with(donate="x", x=normal(3, 4), i=np.zeros(2, int), j=np.zeros(2, int))
    if write:
        x[rows, columns] = 0
    p.output("y", x if write else x[rows, columns])
    with pytest.raises(ValueError, match=r"\b5\b"):
        scheduler.run(device.compile(p), {"x": normal(3, 4), "i": [0, 1], "j": [0, 5]})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, y: np.logaddexp(x, y), torch.logaddexp),
        (lambda x, y: np.logaddexp.reduce(x * y, 1), lambda x, y: torch.logsumexp(x * y, 1)),
        (
            lambda x, y: np.fmax(x, y) ** 2 + np.clip(x, -0.5, 0.5),
            lambda x, y: x.fmax(y) ** 2 + x.clip(-0.5, 0.5),
        ),
        (lambda x, y: x.std(0) * y.var(), lambda x, y: x.std(0, False) * y.var(None, False)),
        (lambda x, y: np.linalg.norm(x, 3, 1) * np.linalg.norm(y), lambda x, y: x.norm(3, 1) * y.norm()),
        (lambda x, y: np.roll(x, (1, 2), (0, 1)) * y, lambda x, y: x.roll((1, 2), (0, 1)) * y),
        (lambda x, y: np.tile(x, 2) * np.repeat(y, 2, 1), lambda x, y: x.tile(2) * y.repeat_interleave(2, 1)),
        (lambda x, y: np.tril(x) @ np.diag(y[0]), lambda x, y: x.tril() @ y[0].diag()),
        (
            lambda x, y: np.sort(x).cumsum(0) * np.diff(y).min(),
            lambda x, y: x.sort()[0].cumsum(0) * y.diff().min(),
        ),
        (lambda x, y: x[[0, 0, 2], y.argmax(1)] * y[:, 0], lambda x, y: x[[0, 0, 2], y.argmax(1)] * y[:, 0]),
        (lambda x, y: x * (y > 0) + np.sinc(y), lambda x, y: x * (y > 0) + y.sinc()),
        (
            lambda x, y: (z := x.copy(), np.add.at(z, ([1, 1, 0], slice(None)), y), z * z)[-1],
            lambda x, y: x.index_add(0, torch.tensor([1, 1, 0]), y) ** 2,
        ),
        (
            lambda x, y: (z := x * x, operator.setitem(z, ([2, 0], [1, 3]), y[0, :2]))[0],
            lambda x, y: (x * x).index_put((torch.tensor([2, 0]), torch.tensor([1, 3])), y[0, :2]),
        ),
    ],
)
def test_gradients(ours, theirs):
    check_with_gradients(ours, theirs, [normal(3, 4), normal(3, 4, seed=1)])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: np.linalg.norm(x[:, None] - x, axis=-1), lambda x: (x[:, None] - x).norm(2, -1)),
        (lambda x: np.linalg.norm(x, 3, 1) + np.linalg.norm(x[0]), lambda x: x.norm(3, 1) + x[0].norm()),
        (lambda x: np.hypot(x[:, 0], x[:, 1]), lambda x: x.norm(2, 1)),
        (lambda x: x.std(1), lambda x: x.std(1, False)),
        (lambda x: special.xlogy(x, 2.0), lambda x: x * np.log(2)),
    ],
)
def test_gradients_at_zero(ours, theirs):
    check_with_gradients(ours, theirs, [[[0.0, 0.0], [3.0, 5.0], [3.0, 5.0]]])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w: np.logaddexp(0, w), 0.25),
        (lambda w: np.logaddexp2(w, 0), np.log(2) / 4),
        (np.sinc, -(np.pi**2) / 3),
    ],
)
def test_second_derivatives_at_zero(function, expected):
    p, w = program_with(w=np.zeros(()))
    (slope,) = p.gradients(function(w), [w])
    p.output("curvature", p.gradients(slope, [w])[0])
    assert scheduler.run(scheduler.compile(p), {"w": np.zeros(())})["curvature"] == pytest.approx(expected)


@pytest.mark.parametrize("x", [[2, 0, 3, 5], [2, 0, 3, 0, 5], [0, 0, 7, 0]])
def test_second_derivatives_of_products_with_zeros(x):
    def slope(x):
        return x.program.gradients(np.cumprod(x).sum() + x.prod(), [x])[0]

    def slope_in_pytorch(x):
        total = sum(math.prod(x[:end]) for end in range(1, len(x) + 1)) + math.prod(x)
        return torch.autograd.grad(total, x, create_graph=True)[0]

    check_with_gradients(slope, slope_in_pytorch, [np.array(x, float)])


def test_the_gradient_of_a_complex_values_size_is_refused_by_name():
    p, x = program_with(x=normal(3))
    with pytest.raises(TypeError, match=r"gradients: abs at .* is complex"):
        p.gradients(abs(x.astype(complex)).sum(), [x])


def test_types_that_numpy_leaves_open_or_that_were_released_otherwise():
    p = scheduler.Program()
    half, single, whole = (p.input(name, 3, name) for name in ("bfloat16", "float32", "int32"))
    for view in (
        np.maximum(half, 0.5),
        half**2,
        np.where(half > 0, half, 0.0),
        half.std(),
        np.logaddexp(half, 1),
    ):
        assert view.dtype == ml_dtypes.bfloat16
    assert np.hypot(half, half.astype("float16")).dtype == np.hypot(half, single).dtype == "float32"
    assert (np.float64(2) * single).dtype == (single + [1, 2, 3]).dtype == "float32"  # noqa: RUF005
    assert np.multiply(single, np.float64(2)).dtype == np.add(single, [1, 2, 3]).dtype == "float64"
    assert (np.float64(2) * whole).dtype == (np.ones(3, np.int8) @ whole.astype("int8")).dtype == "int32"
    assert np.multiply(whole, 1e9).dtype == np.divide(whole, whole).dtype == "float64"
    assert (np.shape(half), np.ndim(half), np.size(half), np.result_type(single, 1j)) == (
        (3,),
        1,
        3,
        "complex64",
    )


def test_a_chain_of_ufuncs_with_out_is_one_command():
    p, u = program_with(u=normal(8, 8))
    p.output("y", np.maximum(np.negative(u[1:-1]), np.square(u[2:] - u[:-2]), out=p.buffer((6, 8), u.dtype)))
    assert len(ops(scheduler.compile(p))) == 1


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("np.fft.fft(x)", TypeError, "np.fft.fft cannot take a view"),
        ("np.linalg.solve(x, x)", TypeError, "np.linalg.solve cannot take a view"),
        ("np.subtract.reduce(x)", TypeError, "np.subtract.reduce cannot"),
        ("np.sum(x, where=x > 0)", TypeError, "np.sum of a view does not take where="),
        ("np.max(x, None, None, False, 0)", TypeError, r"np.max of a view takes \(a, axis, out, keepdims\)"),
        ("np.pad(x, 1, 'median')", TypeError, "mode='median'"),
        ("np.ravel(x, 'F')", TypeError, "order='F'"),
        ("np.linalg.norm(x, 2)", TypeError, "ord=2 for a matrix"),
        ("np.where(x > 0)", TypeError, "needs x and y"),
        ("np.where(x == x[::-1], x, 0)", TypeError, "np.equal"),
        ("(x > 0) & (x == x.T)", TypeError, "np.equal"),
        ("0 < x < 1", TypeError, "until its plan runs"),
        ("x[x > 0]", TypeError, "shape would depend on its values"),
        ("x[x > 0] = x[0]", TypeError, "one value"),
        ("x[x]", TypeError, "must be integers"),
        ("x[[0, 2]]", IndexError, "index 2 is outside an axis of 2"),
        ("x[[0, 1], [0, 1, 2]]", IndexError, "do not broadcast"),
        ("x[[True]]", IndexError, r"the mask at its axis 0 is \(1,\)"),
        ("x[[0]] = x", ValueError, r"must broadcast to the selection's \(1, 3\)"),
        ("np.take(x, x > 0)", TypeError, "must be integers"),
        ("np.add.at(x.astype(int), [0], 0.5)", TypeError, "astype"),
        ("np.sqrt(x, out=x.astype(int))", TypeError, "astype"),
        ("np.sum(x, 0, out=x)", ValueError, r"np.sum: out is \(2, 3\), but the result is \(3,\)"),
        ("np.hypot(x, x, out=x[0])", ValueError, r"np.hypot: out is \(3,\)"),
        ("x.astype(int) ** -1", ValueError, "negative power"),
        ("x.astype(complex) ** 1.5", TypeError, "whole number"),
        ("x & x", TypeError, "np.bitwise_and does not take float32 and float32"),
        ("np.maximum(np.uint64(1), x > 0)", TypeError, "uint64"),
        ("np.dot(x, x[:1].T[:1])", ValueError, "do not match"),
        ("np.einsum('ij,ij', x, x.T)", ValueError, "sizes along 'i' do not match"),
        ("np.einsum('ij->k', x)", ValueError, "an operand's"),
        ("np.einsum('i', x)", ValueError, "its subscripts are 'i'"),
        ("np.concatenate([x, x.T])", ValueError, "only along axis 0"),
        ("np.maximum(x, type(x.program)().constant(x.shape[1:]))", ValueError, "another program"),
    ],
)
def test_what_is_not_covered_is_named(line, error, message):
    with pytest.raises(error, match=message):
        exec(line, NAMES | {"x": scheduler.Program().state("x", np.ones((2, 3), np.float32))})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("z.real[...] = 0", "the real part of z is a view in NumPy.*would not reach"),
        ("z[i][0] = 0", r"z\[i\] is a view in NumPy.*would not reach"),
        ("row = z[i]; row += 1; z[i + 1] = row", "would not reach"),
        ("part = z.imag; z *= 2; p.output('y', part)", "does not see what mul at"),
        ("rows = np.broadcast_to(z[0], (5, 3)); z[0, 1] = 0; rows + 1", "does not see what fill"),
        ("part = z.real\nwith p.loop(2): part + 1; z *= 2", "the next round would not see"),
    ],
)
def test_a_copy_never_passes_for_one_of_numpys_views(code, message):
    p, z, i = program_with(donate="z", z=np.ones((2, 3), complex), i=np.array(0))
    with pytest.raises(ValueError, match=message):
        exec(f"{code}\ncompile(p)", NAMES | {"p": p, "z": z, "i": i, "compile": scheduler.compile})


def test_a_gradient_may_read_such_a_copy_after_its_source_has_changed():
    def ours(x, y):
        rows = np.broadcast_to(source := x[0].copy(), (3, 4)) * y
        source += 1
        return rows * source

    check_with_gradients(ours, lambda x, y: x[0] * y * (x[0] + 1), [normal(3, 4), normal(3, 4, seed=1)])


def test_commands_point_at_the_users_line():
    p, x = program_with(x=normal(4, 4))
    line = inspect.currentframe().f_lineno + 1
    p.output("y", np.linalg.matmul(np.pad(x, 1).cumsum(0), np.ones(6)) > np.linalg.norm(x[[0, 2]]))
    assert {c.source for c in scheduler.compile(p, optimize=False).commands} == {f"test_numpy.py:{line}"}


def test_the_manual_names_every_function():
    words = set((Path(__file__).parents[2] / "docs/ops.md").read_text().split("`"))
    names = {name.removeprefix("np.") for name in FUNCTIONS if "." in name} | {
        each.__name__ for each in UFUNCS
    }
    assert not names - words


@pytest.mark.parametrize(("real", "full"), [("float32", "complex64"), ("float64", "complex128")])
def test_operators_and_assignment_take_a_real_view_with_a_complex_one(real, full):
    def scaled(z, x):
        y = x * z / np.linalg.norm(z) - x
        y += x
        y[0], y[[2]] = x[1], x[:1]
        return y

    p, arrays = scheduler.Program(), {"z": np.array([1j, 2, 3 - 1j], full), "x": np.array([4, 5, 6], real)}
    z, x = (p.input(name, 3, array.dtype) for name, array in arrays.items())
    p.output("y", scaled(z, x))
    found = scheduler.run(scheduler.compile(p), arrays)["y"]
    np.testing.assert_allclose(found, scaled(**arrays), rtol=1e-5, strict=True)
    with pytest.raises(TypeError, match="convert one with cast"):
        z * x.astype("float64" if real == "float32" else "float32")
    with pytest.raises(TypeError):
        x += z
