"""The programs. Their data are small whole numbers, so that most results must match the CPU's exactly."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pykernels as pk
from pykernels._internal import FLOATS, NUMBERS, native, wide_type
from scheduler.ir import View
from scheduler.ir.op import Tail
from scheduler.program import Program, editor_of

_PRODUCT = re.compile(r"(?:gemm|hopper)_(\w+?)_(\d+)(?:x\d+)?_(?:(strided|tma|gathered)_(\w\w)|elementwise)")
_ATTENTION = re.compile(r"attention_(?:(dq|dkdv|dmask|join)_)?(b?float\d+)(?:_(\d+))?")
_DIRECT = re.compile(r"(depthwise|grouped_mma|grouped|direct)_(filter_)?(\w+)")
_STACKING = re.compile(r"(un)?stack_rows_(\w+)")
_TYPE_OF_SIZE = {"1": "int8", "2": "bfloat16", "4": "float32", "8": "float64"}
_CHANNELS_LAST = (0, 2, 3, 1)


class Case(NamedTuple):
    kernel: str  # It must run this one.
    build: Callable[[Program, str], View]  # Given a program and its device, it returns the result.
    is_exact: bool = True
    feature: str = ""  # What sets it apart from the kernel's first case.
    way: str = ""  # What must follow the kernel's name in `explain()`.
    is_optimized: bool = False

    @property
    def is_hopper(self) -> bool:
        return self.kernel.startswith("hopper")


def shipped_kernels() -> list[str]:
    return sorted(
        {name.decode() for image in native.images().values() for name in re.findall(rb"\.entry (\w+)", image)}
    )


def _values(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    return np.random.default_rng([len(shape), *shape]).integers(-2, 3, shape).astype(dtype)


def _array(p: Program, shape: tuple[int, ...], dtype: Any, order: tuple[int, ...] | None = None) -> View:
    """State, so that it may be written, with its axes in `order` in memory."""
    order = order or tuple(range(len(shape)))
    stored = p.state(f"s{len(editor_of(p).named)}", _values(tuple(shape[axis] for axis in order), dtype))
    return stored.transpose(tuple(np.argsort(order)))


def _matmul(
    shape: tuple[int, ...],
    layout: str,
    arithmetic: str,
    p: Program,
    device: str,
    *,
    out_dtype: str | None = None,
    out_step: int = 1,
    activation: Any = None,
) -> View:
    """The result is the whole of out's buffer, so that a stray write shows."""
    (*batch, m, k, n), dtype = shape, arithmetic.replace("tf32", "float32")

    def operand(rows: int, columns: int, is_flipped: bool) -> View:
        inner = (len(batch) + 1, len(batch)) if is_flipped else (len(batch), len(batch) + 1)
        return _array(p, (*batch, rows, columns), dtype, (*range(len(batch)), *inner))

    a, b = operand(m, k, layout[0] == "m"), operand(k, n, layout[1] == "k")
    usual = dtype.replace("int8", "int32")
    out, bias = _array(p, (*batch, m, n * out_step), out_dtype or usual), _array(p, (n,), usual)
    options: dict[str, Any] = {"bias": bias, "activation": activation, "tf32": arithmetic == "tf32"}
    p.matmul(a, b, out[..., ::out_step], alpha=2, beta=-1, **options)
    return out


def _convolution(
    layout: str,
    arithmetic: str,
    channels: int,
    groups: int,
    p: Program,
    device: str,
    *,
    side: int = 9,
    stride: int = 1,
    out_dtype: str | None = None,
    out_order: tuple[int, ...] = _CHANNELS_LAST,
    activation: Any = None,
) -> View:
    """Each of the three lies in memory as one pairing of the tiled kernels does."""
    dtype, strided = arithmetic.replace("tf32", "float32"), -(-side // stride)
    shapes = (2, channels, side, side), (channels, channels // groups, 3, 3), (2, channels, strided, strided)
    x, w, dy = (_array(p, shape, dtype, _CHANNELS_LAST) for shape in shapes)
    out_dtype = out_dtype or dtype.replace("int8", "int32")
    out = _array(p, shapes[("kn", "mn", "kk").index(layout)], out_dtype, out_order)
    options: dict[str, Any] = {"padding": 1, "stride": stride, "groups": groups, "tf32": arithmetic == "tf32"}
    if layout == "kk":
        bias = _array(p, (channels,), dtype) if activation else None
        return p.conv2d(x, w, out, beta=1, bias=bias, activation=activation, **options)
    if layout == "kn":
        return p.conv2d_backward_data(dy, w, out, beta=1, **options)
    return p.conv2d_backward_filter(dy, x, out, beta=1, **options)


def _chained_products(dtype: str, p: Program, device: str) -> View:
    """From the second round they run in a graph. Each starts before the one that it depends on has ended."""
    x, y = _array(p, (72, 72), dtype), _array(p, (72, 72), dtype)
    shift = p.constant(np.roll(np.eye(72), 1, 1).astype(dtype))
    with p.loop(2):
        p.matmul(x, shift, y)
        p.matmul(y, shift, x)
    return x


def _with_tail(layout: str, arithmetic: str, tail: Tail, p: Program, device: str) -> View:
    """The CPU does the tail as commands of its own. The rows are a power of two, so a mean is exact."""
    (m, k, n), dtype, editor = (512, 16, 72), arithmetic.replace("tf32", "float32"), editor_of(p)
    a = _array(p, (m, k), dtype, (1, 0) if layout[0] == "m" else None)
    b = _array(p, (k, n), dtype, (1, 0) if layout[1] == "k" else None)
    out, z, x = _array(p, (m, n), dtype), _array(p, (m + 1, n), dtype)[1:], _array(p, (m + 2, n), dtype)[2:]
    mean, sums = _array(p, (1, n), "float32"), [p.buffer((1, n), "float32") for _ in range(2)]
    p.matmul(a, b, out, beta=1, tf32=arithmetic == "tf32")
    if device != "cpu":
        inputs = (a, b, *[z][: bool(tail.gradient_of)], *[x, mean] * (tail.sums == "centred"))
        editor.commands[-1] = replace(editor.commands[-1], inputs=inputs, other_outs=tuple(sums), tail=tail)
    else:
        if tail.gradient_of:
            editor.emit(f"{tail.gradient_of}_backward", (out, z), out)
        if tail.sums == "centred":
            editor.emit_all("centred_sums", (p.cast(x, "float32"), p.cast(out, "float32"), mean), sums)
        else:
            editor.emit_all("moments", (p.cast(out, "float32"),), sums, axis=(0,))
    return p.cast(out, "float32") + sums[0] + sums[1]


def _tail_case(kernel: str, layout: str, arithmetic: str) -> Case:
    """Forward kernels get the moments, and the others the gradient's tail."""
    if layout[1] == "k":
        return Case(kernel, partial(_with_tail, layout, arithmetic, Tail("", "moments")), False, "moments")
    build = partial(_with_tail, layout, arithmetic, Tail("relu", "centred"))
    return Case(kernel, build, feature="relu's gradient and centred sums")


def _hopper_cases(kernel: str, dtype: str, layout: str) -> Iterator[Case]:
    """Every kernel has its own copy of the float32 stores. The other features are shared out in a tile."""

    def product(feature: str, shape: tuple[int, ...] = (72, 72, 264), way: str = "", **options: Any) -> Case:
        lie = {"kn": "mk", "mk": "kn"}.get(layout, layout) if way == ", transposed" else layout
        build = partial(_matmul, shape, lie, dtype, **options)
        return Case(kernel, build, options.get("activation") != "gelu", feature, way)

    def layer(feature: str, channels: int = 64, side: int = 4, way: str = "", **options: Any) -> Case:
        build = partial(_convolution, layout, dtype, channels, 1, side=side, **options)
        return Case(kernel, build, True, feature, f", im2col{way}")

    yield product("a float32 out", out_dtype="float32")
    if layout == "kk":
        yield product("an odd number of columns, and gelu", (72, 72, 261), activation="gelu")
        yield layer("a convolution of 40 channels", channels=40, side=11)
        yield layer("a channels-first out, and relu", out_order=(0, 1, 2, 3), activation="relu")
    elif layout == "kn":
        yield product("k in parts", (24, 1096, 56), ", k in")
        yield Case(kernel, partial(_chained_products, dtype), feature="each reading the last one's result")
        yield layer("a data gradient with stride 2", side=7, stride=2)
    elif layout == "mk":
        yield product("a transposed out, and relu", (264, 72, 72), ", transposed", activation="relu")
        yield product("a scattered out", out_step=3)
    else:
        yield product("batches", (2, 3, 24, 72, 40))
        yield layer("a filter gradient", side=7)
        yield layer("a filter gradient with stride 2", side=7, stride=2, way=", transposed")


def _requantized_layer(p: Program, device: str) -> View:
    x, w = (_array(p, shape, "int8", _CHANNELS_LAST) for shape in ((2, 32, 9, 9), (24, 32, 3, 3)))
    plain = p.conv2d(x, w, padding=1, activation="relu")
    scaled = editor_of(p).emit(
        "quantized_conv2d", (x, w, _array(p, (24,), "float32")), **editor_of(p).commands[-1].attributes
    )
    return p.cast(editor_of(p).emit("quantize", (scaled,), alpha=0.25), "int32") + plain


def _spmv(lengths: list[int], dtype: Any, p: Program, device: str, block: tuple[int, ...] = ()) -> View:
    starts = np.cumsum([0, *lengths])
    parts = [_values((starts[-1],), dtype), np.arange(starts[-1]) * 7 % 50, starts]
    data, indices, indptr = parts if device == "cpu" else [pk.to_device(part, device) for part in parts]
    return p.spmv(
        pk.SparseMatrix.from_csr(data, indices, indptr, (len(lengths), 50)), _array(p, (50, *block), dtype)
    )


def _values_gradient(dtype: Any, p: Program, device: str) -> View:
    """A row spans several tiles."""
    starts = np.cumsum([0, 0, 3, 2000, *[1, 0, 5] * 30])
    parts = _values((starts[-1],), dtype), np.arange(starts[-1]) * 7 % 50, starts
    matrix = pk.SparseMatrix.from_csr(*parts, (len(starts) - 1, 50))
    operands = [_array(p, (size, 9), dtype) for size in matrix.shape]
    return editor_of(p).emit("spmv_values_backward", operands, matrix=matrix, alpha=1, beta=0)


def _bands(dtype: Any, p: Program, device: str, block: tuple[int, ...] = (), **options: Any) -> View:
    """The last row is longer than the rest."""
    indices = np.append((np.arange(300)[:, None] + [0, 1, 10]).ravel(), np.arange(40))
    parts = _values((940,), dtype), indices, np.append(np.arange(301) * 3, 940)
    return p.spmv(pk.SparseMatrix.from_csr(*parts, (301, 310), **options), _array(p, (310, *block), dtype))


def _cast_of(dtype: str, part: Callable[[View], View], p: Program, x: View) -> View:
    return editor_of(p).emit("cast", (part(x),), _array(p, part(x).shape, dtype), dtype=np.dtype(dtype))


def _running_sums(p: Program, x: View) -> View:
    with p.loop(len(x) - 1) as loop:
        x[1:][loop.index] += x[loop.index]
    return x


def _of_array(
    shape: tuple[int, ...], dtype: Any, op: Callable[[Program, View], View]
) -> Callable[[Program, str], View]:
    return lambda p, device: op(p, _array(p, shape, dtype))


def _rows_gradient(p: Program, x: View) -> View:
    return p.gradients(p.take_rows(x, [2, 0, 2]), [x], seed=x)[0]


def _normalization_sums(p: Program, x: View) -> View:
    """The count of terms is a power of two, so the results are exact."""
    editor, both = editor_of(p), p.buffer((2, 1, x.shape[1]), x.dtype)
    mean, variance = editor.emit_all("moments", (x,), axis=(0,))
    editor.emit_all("centred_sums", (x, x[::-1], mean), (both[0], both[1]))
    both[0] += mean
    both[1] += variance
    return both


def _chunked_cases(dtype: np.dtype[Any]) -> Iterator[Case]:
    def wide(p: Program, x: View) -> View:
        return p.cast(x, wide_type(dtype))

    for feature, shape in (("down columns", (2048, 32)), ("along rows", (32, 2051))):

        def terms(x: View) -> View:
            return x if len(x) > 32 else x.T[:2048]

        sums = _of_array(shape, dtype, lambda p, x: _normalization_sums(p, wide(p, terms(x))))
        yield Case(f"moments_{dtype}_chunks", sums, feature=feature, is_optimized=True)
        if dtype.itemsize < 8:
            total = _of_array(shape, dtype, lambda p, x: p.sum(terms(x), 0))
            yield Case(f"reduce_{dtype}_chunks", total, feature=feature)


def _pooling_gradient(dtype: Any, way: str, p: Program, device: str) -> View:
    side, channels = 20 if way == "any" else 3, 8 if way == "chunks" else 5
    x = _array(p, (2, channels, side + 2, side + 3), dtype, _CHANNELS_LAST)
    geometry = {"stride": (2, 2), "padding": (1, 1), "dilation": (1, 1), "ceil_mode": False}
    y, dx = (_array(p, shape, dtype, _CHANNELS_LAST) for shape in ((2, channels, 3, 3), x.shape))
    editor_of(p).emit("max_pool2d", (x,), y, window=(side, side), **geometry)
    return editor_of(p).emit("max_pool2d_backward", (x, y), dx, window=(side, side), **geometry)


def _many_rows_gradient(p: Program, x: View) -> View:
    """There are several tiles of indices, and one row has most of them."""
    indices = np.maximum(np.arange(len(x)) * 7 % 900 - 600, 0)
    return editor_of(p).emit("take_rows_backward", (x, p.constant(indices)), rows=300, padding_index=None)


def _row_norm(p: Program, x: View, backward: bool = False) -> View:
    """A row of 264 is held in registers, and one of 263 is not."""
    emit, out = editor_of(p).emit, p.copy(x)
    for part, result in ((x[:3], out[:3]), (x[3:, 1:], out[3:, 1:])):
        if backward:
            emit_all = editor_of(p).emit_all
            dx, dweight, dbias = emit_all("layer_norm_backward", (part[::-1], part, part[0]), epsilon=1)
            p.copy(dx, out=result)
            result[1:] = p.add(dweight, dbias, out=result[0])
        else:
            emit("layer_norm", (part, part[0], part[1]), result, epsilon=1)
    return out


def _along(op: str, p: Program, x: View, **attributes: Any) -> View:
    """Its last result."""
    return editor_of(p).emit_all(op, (x,), axis=1, **attributes)[-1]


def _scattered(combine: str, p: Program, x: View) -> View:
    indices = p.constant(np.array([[[2], [1]], [[0], [1]], [[-1], [0]]]))
    return editor_of(p).emit("scatter", (x, indices, x[::-1]), axis=0, wraps=True, combine=combine)


def _row_cases() -> Iterator[Case]:
    for dtype in FLOATS:
        for name, backward in (("row_norm", False), ("row_norm_backward", True)):
            build = _of_array((6, 264), dtype, partial(_row_norm, backward=backward))
            yield Case(f"{name}_{dtype}", build, is_exact=False)
        build = _of_array((3, 1504), dtype, lambda p, x: editor_of(p).emit("softmax", (x,)))
        yield Case(f"softmax_{dtype}", build, is_exact=False, feature="rows in registers")
        build = _of_array((3, 1501), dtype, lambda p, x: p.softmax(x[:, 1:]))
        yield Case(f"softmax_{dtype}", build, is_exact=False, feature="shifted rows")
        build = _of_array((3, 600), dtype, lambda p, x: p.softmax(x[:, ::2]))
        yield Case(f"softmax_{dtype}", build, is_exact=False, feature="strided rows")
    for dtype in NUMBERS:
        yield Case(f"scan_{dtype}", _of_array((3, 300), dtype, partial(_along, "cumsum")))
        yield Case(f"scatter_{dtype}", _of_array((3, 2, 40), dtype, partial(_scattered, "add")))
    yield Case("scatter_words", _of_array((3, 2, 40), "float32", partial(_scattered, "assign")))
    yield Case("reduce_bool", _of_array((3, 70), "bool", lambda p, x: p.max(x, 0)))
    yield Case("arg_extreme", _of_array((3, 300), "float32", partial(_along, "argmax")))
    for size in (4, 8):
        for name, length in (("sort_tiles", 50), ("merge_runs", 2100)):
            sort = partial(_along, "sort", descending=True, count=length)
            yield Case(f"{name}_{size}", _of_array((1, length), f"float{8 * size}", sort))


def _attention(part: str | None, dtype: str, size: int, p: Program, device: str) -> View:
    """Two heads share their keys. A bool mask hides a whole tile, and a float one swamps a query's scores."""
    queries, keys = (1, 300) if part == "join" else (70, 134)
    q, k, v = (
        p.state(name, _values(shape, dtype) * np.asarray(factor, dtype)).transpose(0, 2, 1, 3)
        for name, shape, factor in (
            ("q", (1, queries, 2, size), 1),
            ("k", (1, keys, 1, size), 1),
            # Small values allow for the rounding of a long sum, which is far less than a 16-bit result's.
            ("v", (1, keys, 1, size - 8), 1 if dtype.endswith("16") else 1 / 16),
        )
    )
    seen = (_values((1, 1, queries, keys), int) != 0) & (np.arange(keys) // 64 != 1)
    added = np.where(seen & (np.arange(queries) != 3)[:, None], 0, -(2.0**15)).astype(dtype)
    mask, key = p.state("mask", added if part == "dmask" else seen), _array(p, (), "int64")
    options = {"causal": part == "dq", "scale": 1 / 32, "dropout": 0.25}
    y, _ = editor_of(p).emit_all("attention", (q, k, v, mask, key), **options)
    wanted = {"dq": [q], "dkdv": [k, v], "dmask": [mask]}.get(part or "")
    if not wanted:
        return y
    gradients = p.gradients(y, wanted, seed=_array(p, y.shape, dtype))
    return gradients[0] if len(gradients) == 1 else gradients[0][..., 8:] + gradients[1] / 16


def _dropout_mask(p: Program, key: View) -> View:
    return editor_of(p).emit("dropout_mask", (key,), shape=(3, 5, 40), chance=0.3)


def _halved_and_doubled(p: Program, x: View) -> View:
    with p.loop(100) as loop:
        x *= 0.5
        loop.until(p.max(x), below=2**-20)
    with p.loop(100) as loop:
        loop.exit_if(p.max(x) > 1)
        x *= 2
    return x


def _update_and_its_sum(p: Program, x: View) -> View:
    y = p.relu(x * x[0] + x)
    return p.cast(y, "float64") + p.sum(p.cast(y, "float64"))


def _updates_and_their_sums(p: Program, x: View) -> View:
    totals = p.buffer((len(x),), x.dtype)
    for row in range(len(x)):
        part = x[row, : 1 + row**3]
        totals[row] = p.sum(p.relu(part) + part)
    return totals


def cases() -> Iterator[Case]:
    for kernel in shipped_kernels():
        if match := _PRODUCT.fullmatch(kernel):
            arithmetic, rows, fetch, layout = match.groups()
            if fetch == "gathered":
                yield Case(kernel, partial(_convolution, layout, arithmetic, 64, 1))
            else:  # Ragged on every side, and deep enough to go round a ring of stages.
                shape = (144, 592, 272) if arithmetic == "int8" else (28 if rows == "16" else 136, 584, 264)
                yield Case(
                    kernel, partial(_matmul, shape if fetch else (67, 45, 35), layout or "kn", arithmetic)
                )
            suits_tail_case = arithmetic not in ("float64", "int8") and "_16x" not in kernel
            if suits_tail_case and layout in ("kk", "kn") and fetch != "gathered":
                yield _tail_case(kernel, layout, arithmetic)
            if kernel.startswith("hopper"):
                yield from _hopper_cases(kernel, arithmetic, layout)
        elif match := _ATTENTION.fullmatch(kernel):
            part, arithmetic, width = match.groups()
            yield Case(kernel, partial(_attention, part, arithmetic, int(width or 20)), is_exact=False)
        elif match := _DIRECT.fullmatch(kernel):
            family, is_filter_gradient, arithmetic = match.groups()
            channels, groups = {"depthwise": (24, 24), "grouped_mma": (32, 2)}.get(family, (24, 3))
            layout = "mn" if is_filter_gradient else "kk"
            yield Case(kernel, partial(_convolution, layout, arithmetic, channels, groups))
        elif match := _STACKING.fullmatch(kernel):
            layout, arithmetic = ("kn", match[2]) if match[1] else ("kk", _TYPE_OF_SIZE[match[2]])
            yield Case(kernel, partial(_convolution, layout, arithmetic, 3, 1, side=19, stride=2))
    for dtype in FLOATS:
        yield Case(f"dots_{dtype}", partial(_matmul, (1, 304, 37), "kk", dtype.name))
        yield Case(f"columns_{dtype}", partial(_matmul, (2, 300, 136), "kn", dtype.name))
        yield Case(f"add_parts_{dtype}", partial(_matmul, (1, 40000, 3), "kk", dtype.name))
        yield Case(f"softmax_{dtype}", _of_array((3, 1500), dtype, Program.log_softmax), is_exact=False)
        for way, kernel in (("chunks", "chunks_backward"), ("strided", "strided_backward"), ("any", "any")):
            yield Case(f"max_pool_{dtype}_{kernel}", partial(_pooling_gradient, dtype, way))
        yield Case(f"scatter_{dtype}_rows", _of_array((3, 40), dtype, _rows_gradient))
    yield Case(
        "uniform", _of_array((), "int64", lambda p, key: editor_of(p).emit("uniform", (key,), count=300))
    )
    yield Case("finish_sums", partial(_with_tail, "kn", "float32", Tail("", "centred")))
    yield Case("dropout_mask", _of_array((), "int64", _dropout_mask))
    yield Case("dots_int8", partial(_matmul, (1, 304, 37), "kk", "int8"))
    yield Case("add_parts_int8", partial(_matmul, (1, 40000, 3), "kk", "int8"))
    yield Case("gemm_int8_64_gathered_kk", _requantized_layer, feature="a requantized layer")
    for dtype in NUMBERS:
        yield Case(f"map_{dtype}", _of_array((5, 37), dtype, lambda p, x: x * x[0] + x))
        yield Case(f"reduce_{dtype}", _of_array((30, 7), dtype, lambda p, x: p.sum(x, 0)))
        yield Case(f"spmv_pieces_{dtype}", partial(_bands, dtype))
        if dtype.itemsize > 2:
            yield Case("spmv_generated", partial(_bands, dtype, threshold=4), feature=dtype.name)
        yield Case(f"spmv_block_{dtype}", partial(_spmv, [0, 3, 1100, *[1, 0, 5] * 30], dtype, block=(5,)))
        yield Case(f"spmv_rows_{dtype}", partial(_spmv, [9] * 70, dtype))
        yield Case(f"spmv_merge_{dtype}", partial(_spmv, [0, 3, 2500, *[1, 0, 5] * 300, 900], dtype))
    for name in ("bool", "float16", "float32", "float64", "complex128"):
        size = np.dtype(name).itemsize
        yield Case(f"copy_{size}", _of_array((77,), name, lambda p, x: x[::-1]))
        if size <= 8:
            yield Case(f"transpose_{size}", _of_array((45, 70), name, lambda p, x: x.T))
    yield Case("copy_1_realigned", _of_array((3, 700), "float16", lambda p, x: x[:, 1:]))
    for sizes, old, new in (("2_to_4", "bfloat16", "float32"), ("4_to_2", "float32", "float16")):
        yield Case(f"copy_{sizes}", _of_array((77,), old, partial(_cast_of, new, lambda x: x[::-1])))
        yield Case(f"transpose_{sizes}", _of_array((45, 70), old, partial(_cast_of, new, lambda x: x.T)))
    for name in ("float16", "bfloat16", "float32", "float64"):
        yield Case(f"spmv_gradient_{name}", partial(_values_gradient, name))
    yield Case("spmv_block_float32", partial(_bands, "float32", block=(8,)), feature="bands")
    yield Case("radix_count", _of_array((8200, 4), "float32", _many_rows_gradient))
    for name in ("float32", "float64"):
        yield Case(
            f"scatter_{name}_rows", _of_array((3, 150), name, _rows_gradient), feature="single elements"
        )
        strided = _of_array((2048, 8), name, lambda p, x: _normalization_sums(p, x[:, ::2]))
        yield Case(f"moments_{name}", strided)
    for dtype in FLOATS:
        yield from _chunked_cases(dtype)
        for length in (4096, 4099):  # In whole chunks, and element by element.
            update = _of_array((9, length), dtype, _update_and_its_sum)
            yield Case("map_staged", update, feature=f"{dtype} rows of {length}", is_optimized=True)
    yield Case(
        "map_staged_bundle", _of_array((20, 7000), "float32", _updates_and_their_sums), is_optimized=True
    )
    yield from _row_cases()
    yield Case("copy_16", _of_array((9, 8), "float32", _running_sums), feature="loop.index")
    yield Case("loop_step", _of_array((5,), "float32", _halved_and_doubled))
