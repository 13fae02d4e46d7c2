"""One small checked case for each CUDA kernel. Each array is an allocation of its own, so overruns fault."""

import itertools
from functools import partial

import numpy as np
import scipy.sparse

import pykernels as pk
import scheduler
from tests.support import convolutions, gpu, product_tails
from tests.support.arrays import FLOATS, assert_close, by_contract, epsilon, in_tf32, random_values, wide
from tests.support.attention import Reference, shapes_of

ARITHMETIC = [*FLOATS, "tf32"]
NUMBERS = [*FLOATS, "int32", "int64", "complex64", "complex128"]
HOPPER_TILES = ["128x256", "192x128", "128x128", "192x64", "128x64", "64x128", "64x64"]
GEOMETRY = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1)}


def values(shape, arithmetic, order=None):
    array = random_values(np.random.default_rng(list(shape)), shape, arithmetic.replace("tf32", "float32"))
    array = in_tf32(array) if arithmetic == "tf32" else array
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order)) if order else array


def prefer(kernel):
    gpu.context().assume_multiprocessors(2 if kernel else 0)
    gpu.prefer(kernel)


def matmul(arithmetic, m, k, n, layouts="NN", kernel="", *, batch=(), out_dtype=None, activation=None):
    prefer(kernel)
    flipped = (*range(len(batch)), len(batch) + 1, len(batch))
    a, b = (
        values((*batch, *shape), arithmetic, flipped if side == "T" else None)
        for shape, side in zip(((m, k), (k, n)), layouts, strict=True)
    )
    old = values((*batch, m, n), out_dtype or arithmetic)
    out = pk.matmul(*map(pk.to_device, (a, b, old)), beta=1, activation=activation, tf32=arithmetic == "tf32")
    assert_close(out.numpy(), by_contract(wide(a) @ wide(b), old, beta=1, activation=activation), k)


def layer(arithmetic, channels, side, groups=1, kernel="", *, stride=1):
    prefer(kernel)
    x, dy = (values((2, channels, s, s), arithmetic, (0, 2, 3, 1)) for s in (side, -(-side // stride)))
    w = values(
        (channels, channels // groups, 3, 3), arithmetic, (0, 2, 3, 1) if groups == 1 else (1, 2, 3, 0)
    )
    geometry = GEOMETRY | {"groups": groups, "stride": (stride, stride)}
    for call, operands, old, product in (
        (pk.conv2d, (x, w), dy, convolutions.forward(x, w, **geometry)),
        (pk.conv2d_backward_data, (dy, w), x, convolutions.backward_data(dy, w, x.shape, **geometry)),
        (pk.conv2d_backward_filter, (dy, x), w, convolutions.backward_filter(dy, x, w.shape, **geometry)),
    ):
        out = call(*map(pk.to_device, (*operands, old)), beta=1, tf32=arithmetic == "tf32", **geometry)
        assert_close(out.numpy(), product + wide(old), 9 * channels + x[:, 0].size)


def int8_matmul(m, k, n, layouts, kernel=""):
    prefer(kernel)
    a, b = (
        values(shape, "int8", (1, 0) if side == "T" else None)
        for shape, side in zip(((m, k), (k, n)), layouts, strict=True)
    )
    np.testing.assert_array_equal(pk.matmul(*map(pk.to_device, (a, b))).numpy(), wide(a) @ wide(b))


def int8_layer(channels, side, groups=1, kernel=""):
    prefer(kernel)
    x = values((2, channels, side, side), "int8", (0, 2, 3, 1))
    w = values((channels, channels // groups, 3, 3), "int8", (0, 2, 3, 1) if groups == 1 else (1, 2, 3, 0))
    out = pk.conv2d(*map(pk.to_device, (x, w)), groups=groups, **GEOMETRY)
    np.testing.assert_array_equal(out.numpy(), convolutions.forward(x, w, groups=groups, **GEOMETRY))


def tail(dtype, kernel, *parts):
    prefer(kernel)
    product_tails.check_matmul(np.random.default_rng(0), dtype, (403, 72, 136), parts, beta=1)


def spmv(dtype, lengths, block=()):
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    data, x = values((indptr[-1],), dtype), values((50, *block), dtype)
    indices = np.random.default_rng(0).integers(50, size=indptr[-1])
    matrix = pk.SparseMatrix.from_csr(*map(pk.to_device, (data, indices, indptr)), (len(lengths), 50))
    expected = scipy.sparse.csr_array((wide(data), indices, indptr), matrix.shape) @ wide(x)
    assert_close(pk.spmv(matrix, pk.to_device(x)).numpy(), expected, max(lengths))


def values_gradient(dtype):
    """Every entry is stored, so it is `x @ x.T`."""
    A = pk.SparseMatrix(np.ones((40, 40)), dtype=dtype)

    def ours(p, x):
        return p._editor.emit("spmv_values_backward", [x, x], matrix=A, alpha=1, beta=0)

    plan(dtype, (40, 9), ours, lambda x: (x @ x.T).ravel())


def banded(dtype):
    data, x = values((3, 300), dtype), values((310,), dtype)
    data[data == 0] = 1  # A zero would be an absent entry, and break the band.
    matrix = scipy.sparse.diags_array(list(wide(data)), offsets=[0, 1, 10], shape=(300, 310))
    A = pk.SparseMatrix(matrix, dtype=dtype, device="cuda")
    assert_close(pk.spmv(A, pk.to_device(x)).numpy(), matrix @ wide(x), 3)


def plan(dtype, shape, ours, reference):
    x, p = values(shape, dtype), scheduler.Program()
    p.output("y", ours(p, p.input("x", shape, dtype)))
    actual = scheduler.run(scheduler.compile(p, "cuda"), {"x": pk.to_device(x)})["y"].numpy()
    expected = reference(wide(x))
    np.testing.assert_allclose(
        wide(actual), expected, rtol=0, atol=8 * epsilon(dtype) * np.abs(expected).max()
    )


def _rows_gradient(p, x):
    return p.gradients(p.take_rows(x, [2, 0, 2]), [x], seed=x[:3])[0]


def _many_rows_gradient(p, x):
    indices = p.constant(np.arange(len(x)) % 2050)
    return p._editor.emit("take_rows_backward", [x, indices], rows=2050, padding_index=None)


def _moments(p, x):
    wide = p.cast(x, "float64" if x.dtype == "float64" else "float32")
    moments = p.buffer((2, 1, *x.shape[1:]), wide.dtype)
    p._editor.emit_all("moments", [wide], [moments[0], moments[1]], axis=(0,))
    return p.cast(moments, x.dtype)


def _pooled_and_sent_back(p, x):
    image = p.copy(x).transpose(0, 3, 1, 2)
    geometry = {"stride": (2, 2), "padding": (0, 0), "dilation": (1, 1), "ceil_mode": False}
    y = p._emit("max_pool2d", (image,), None, None, window=x.shape[1:3], **geometry)
    return p.sum(p.gradients(y, [image], seed=y)[0], (2, 3))


def _along(op, p, x, **attributes):
    return p._editor.emit(op, [x], **attributes)


def _rms_norm(p, x):
    return p._editor.emit("rms_norm", [x, x[0]], epsilon=1)


def _weight_gradient(p, x):
    return p._editor.emit_all("rms_norm_backward", [x, x, x[0]], epsilon=1)[1]


def _normalized(x):
    return x / np.sqrt(np.mean(x * x, 1, keepdims=True) + 1)


def _scattered(combine, p, x, lines=1):
    indices = p.constant(np.repeat([[2], [0], [2]], lines, 1))
    return p._editor.emit("scatter", [x, indices, x], axis=0, wraps=False, combine=combine)


def row_cases():
    for dtype in FLOATS:
        yield f"norm-{dtype}", partial(plan, dtype, (3, 520), _rms_norm, lambda x: _normalized(x) * x[0])
        yield (
            f"norm-gradient-{dtype}",
            partial(plan, dtype, (3, 520), _weight_gradient, lambda x: (x * _normalized(x)).sum(0)),
        )
    for dtype in NUMBERS:
        yield (
            f"scan-{dtype}",
            partial(plan, dtype, (3, 70), partial(_along, "cumsum", axis=1), lambda x: x.cumsum(1)),
        )
        yield (
            f"scatter-add-{dtype}",
            partial(
                plan,
                dtype,
                (3, 40),
                partial(_scattered, "add", lines=40),
                lambda x: x + np.stack([x[1], 0 * x[0], x[0] + x[2]]),
            ),
        )
    yield "scatter", partial(plan, "float32", (3, 40), partial(_scattered, "assign"), lambda x: x[[1, 1, 2]])
    for dtype in FLOATS[2:]:
        sort = partial(_along, "sort", axis=0, descending=False, count=2100)
        yield f"sort-{dtype}", partial(plan, dtype, (2100,), sort, np.sort)
    argmax = partial(_along, "argmax", axis=1)
    yield "argmax", partial(plan, "float32", (3, 70), argmax, lambda x: x.argmax(1, keepdims=True))
    yield (
        "any",
        partial(
            plan,
            "int32",
            (70, 2),
            lambda p, x: p.cast(p.max(p.cast(x, "bool"), 1), "int32"),
            lambda x: x.any(1),
        ),
    )


def attention(dtype, size, queries=40, keys=70, *, value_size=16, of_mask=False):
    """With grouped heads and causality, unless there is one query. A bool mask hides the second tile."""
    prefer("")
    dy, q, k, v = (values(shape, dtype) for shape in shapes_of(1, 1, 2, queries, keys, size, value_size))
    mask = values((queries, keys), dtype) if of_mask else np.arange(keys) // 32 != 1
    arrays, causal, p = {"q": q, "k": k, "v": v, "mask": mask}, queries > 1, scheduler.Program()
    views = [p.input(name, array.shape, array.dtype) for name, array in arrays.items()]
    y = p.attention(*views[:3], mask=views[3], causal=causal)
    for number, view in enumerate([y, *p.gradients(y, views[3:] if of_mask else views[:3], seed=dy)]):
        p.output(str(number), view)
    given = {name: pk.to_device(array) for name, array in arrays.items()}
    y, *gradients = (each.numpy() for each in scheduler.run(scheduler.compile(p, "cuda"), given).values())
    reference = Reference(q, k, v, mask, causal)
    expected = [reference.mask_gradient(dy, mask.shape, y)] if of_mask else reference.gradients(dy, y)
    for actual, each in zip([y, *gradients], [reference.y(), *expected], strict=True):
        reference.check(actual, each, rounds_early=True)


def attention_cases():
    for dtype in FLOATS:
        for size in (20, 64, 128) if dtype in FLOATS[:2] else (20,):
            yield f"attention-{dtype}-{size}", partial(attention, dtype, size)
        yield f"attention-{dtype}-cache", partial(attention, dtype, 16, 1, 270)
        yield f"attention-{dtype}-mask", partial(attention, dtype, 16, 20, 40, of_mask=True)


def random_numbers(op, **attributes):
    p = scheduler.Program()
    p.output("y", p._emit(op, (p.state("key", np.array(7)),), None, None, **attributes))
    np.testing.assert_array_equal(
        *(np.asarray(scheduler.run(scheduler.compile(p, on))["y"]) for on in ("cuda", "cpu"))
    )


def _doubled_in_a_loop(p, x):
    y = p.copy(x)
    with p.loop(3):
        y *= 2
    return y


def misaligned():
    a = np.zeros(4 * 35 + 1, np.uint8)[1:].view(np.float32).reshape(5, 7)
    a[...] = values(a.shape, "float32")
    np.testing.assert_array_equal(pk.to_device(gpu.Mirror().of(a)).numpy(), a)


def scattered_cast(old, new, part):
    x, p = values((45, 70), old), scheduler.Program()
    out = p.state("out", np.zeros(part(x).shape, new))
    p._editor.emit("cast", [part(p.state("x", x))], out, dtype=np.dtype(new))
    scheduler.run(compiled := scheduler.compile(p, "cuda"))
    assert compiled.state["out"].numpy().tobytes() == part(x).astype(new).tobytes()


def tiled_cases():
    """Whole tiles with aligned lines, as the fast kernels are meant for."""
    for arithmetic, side in itertools.product(ARITHMETIC, (64, 128)):
        tile = "128x64" if (arithmetic, side) == ("float64", 128) else side
        for layouts in ("NN", "NT", "TN", "TT"):
            yield (
                f"matmul-{arithmetic}-{side}-{layouts}",
                partial(matmul, arithmetic, 256, 192, 128, layouts, f"_{tile}_strided"),
            )
        yield f"layer-{arithmetic}-{side}", partial(layer, arithmetic, side, 8, 1, f"_{tile}_gathered")
    for dtype, layouts in itertools.product(FLOATS[2:], ("NN", "NT")):
        yield f"matmul-{dtype}-16-{layouts}", partial(matmul, dtype, 32, 192, 128, layouts, "_16x64_strided")
    for side in (64, 128):
        for layouts in ("NN", "NT", "TN", "TT"):
            yield (
                f"matmul-int8-{side}-{layouts}",
                partial(int8_matmul, 256, 384, 128, layouts, f"_{side}_strided"),
            )
        yield f"layer-int8-{side}", partial(int8_layer, side, 8, 1, f"_{side}_gathered")


def hopper_cases():
    """On other cards they run the other kernels."""
    for dtype, tile in itertools.product(FLOATS[:2], HOPPER_TILES):
        family = f"hopper_{dtype}_{tile}"
        for layouts in ("NN", "NT", "TN", "TT"):
            yield f"{family}-{layouts}", partial(matmul, dtype, 136, 328, 264, layouts, f"{family}_tma")
        for feature, shape, layouts, kernel, options in (
            ("parts", (24, 1096, 56), "NN", "kn, k in", {}),
            ("float32", (72, 72, 264), "TT", "mk", {"out_dtype": "float32"}),
            ("batches", (24, 72, 40), "TN", "mn", {"batch": (2, 3), "activation": "relu"}),
            ("odd", (72, 72, 261), "NT", "kk", {"activation": "gelu"}),
            ("transposed", (264, 72, 72), "NN", "mk, transposed", {}),
        ):
            yield (
                f"{family}-{feature}",
                partial(matmul, dtype, *shape, layouts, f"{family}_tma_{kernel}", **options),
            )
        yield f"{family}-tail", partial(tail, dtype, family, "relu", "centred")
        yield f"{family}-layer", partial(layer, dtype, 64, 9, 1, family)
        yield f"{family}-strided", partial(layer, dtype, 64, 7, 1, family, stride=2)


def other_cases():
    for arithmetic in ARITHMETIC:
        yield f"ragged-{arithmetic}", partial(matmul, arithmetic, 67, 45, 35, "NN", "elementwise")
    for dtype in FLOATS:
        yield f"split-{dtype}", partial(matmul, dtype, 40, 8192, 24)
        yield f"vector-{dtype}-NN", partial(matmul, dtype, 1, 300, 136, "NN")
        yield f"vector-{dtype}-NT", partial(matmul, dtype, 1, 304, 37, "NT")
        yield f"depthwise-{dtype}", partial(layer, dtype, 24, 7, 24, "depthwise")
        yield f"grouped-{dtype}", partial(layer, dtype, 8, 7, 2, "grouped")
        yield f"grouped-by-16-{dtype}", partial(layer, dtype, 32, 5, 2, "grouped_mma")
        yield f"direct-{dtype}", partial(layer, dtype, 6, 7, 2, "direct")
        yield f"stem-{dtype}", partial(layer, dtype, 3, 7, 1, "stack_rows", stride=2)
        yield (
            f"softmax-{dtype}",
            partial(
                plan,
                dtype,
                (3, 1500),
                lambda p, x: p.log_softmax(x),
                lambda x: x - np.log(np.exp(x).sum(1, keepdims=True)),
            ),
        )
        for columns in (7, 8):
            yield (
                f"moments-{dtype}-{columns}",
                partial(
                    plan,
                    dtype,
                    (8200 if columns == 8 else 2100, columns),
                    _moments,
                    lambda x: np.stack([fold(x.T.copy(), 1) for fold in (np.mean, np.var)])[:, None],
                ),
            )
            yield (
                f"pool-{dtype}-{columns}",
                partial(plan, dtype, (3, 2, 2, columns), _pooled_and_sent_back, lambda x: x.max((1, 2))),
            )
        yield (
            f"pool-{dtype}-large",
            partial(plan, dtype, (2, 17, 17, 3), _pooled_and_sent_back, lambda x: x.max((1, 2))),
        )
        yield (
            f"moments-{dtype}-short",
            partial(plan, dtype, (9, 7), _moments, lambda x: np.stack([x.mean(0), x.var(0)])[:, None]),
        )
        yield f"transpose-{dtype}", partial(plan, dtype, (45, 70), lambda p, x: x.T, lambda x: x.T)
        yield (
            f"scatter-{dtype}",
            partial(plan, dtype, (3, 150), _rows_gradient, lambda x: np.stack([x[1], 0 * x[0], x[0] + x[2]])),
        )
    for dtype in NUMBERS:
        yield f"map-{dtype}", partial(plan, dtype, (5, 37), lambda p, x: x * x[0] + x, lambda x: x * x[0] + x)
        yield f"reduce-{dtype}", partial(plan, dtype, (300, 7), lambda p, x: p.sum(x, 0), lambda x: x.sum(0))
        yield f"short-sum-{dtype}", partial(plan, dtype, (9, 7), lambda p, x: p.sum(x, 0), lambda x: x.sum(0))
        yield f"copy-{dtype}", partial(plan, dtype, (77,), lambda p, x: x[::-1], lambda x: x[::-1])
        yield f"bands-{dtype}", partial(banded, dtype)
        yield f"block-{dtype}", partial(spmv, dtype, [0, 3, 1100, *[1, 0, 5] * 30], (5,))
        yield f"even-rows-{dtype}", partial(spmv, dtype, [9] * 70)
        yield f"skewed-rows-{dtype}", partial(spmv, dtype, [0, 3, 2500, *[1, 0, 5] * 300, 900])
    yield from ((f"values-gradient-{dtype}", partial(values_gradient, dtype)) for dtype in FLOATS)
    for dtype, side in itertools.product(FLOATS[1:3], (64, 128)):
        yield f"tail-{dtype}-{side}", partial(tail, dtype, f"_{side}_strided", "gelu", "moments")
    yield from row_cases()
    yield "ragged-int8", partial(int8_matmul, 70, 200, 90, "NT", "elementwise")
    yield "split-int8", partial(int8_matmul, 40, 8192, 32, "NN")
    yield "vector-int8", partial(int8_matmul, 1, 304, 37, "NT")
    yield "depthwise-int8", partial(int8_layer, 32, 7, 32, "depthwise")
    yield "direct-int8", partial(int8_layer, 6, 7, 2, "direct")
    yield "stem-int8", partial(int8_layer, 3, 7, 1, "stack_rows")
    yield from attention_cases()
    yield "uniform", partial(random_numbers, "uniform", count=300)
    yield "dropout_mask", partial(random_numbers, "dropout_mask", shape=(3, 5, 40), chance=0.3)
    yield "transpose-int8", partial(plan, "int8", (45, 70), lambda p, x: x.T, lambda x: x.T)
    yield "realigned", partial(plan, "float16", (3, 700), lambda p, x: x[:, 1:], lambda x: x[:, 1:])
    for old, new in (("bfloat16", "float32"), ("float32", "float16")):
        yield f"cast-reversed-{old}", partial(scattered_cast, old, new, lambda x: x[:, ::-1])
        yield f"cast-transposed-{old}", partial(scattered_cast, old, new, lambda x: x.T)
    yield (
        "many-indices",
        partial(plan, "float32", (8200, 1), _many_rows_gradient, lambda x: x.reshape(-1, 2050, 1).sum(0)),
    )
    yield "misaligned", misaligned
    yield "loop", partial(plan, "float32", (5,), _doubled_in_a_loop, lambda x: 8 * x)
