"""Ops that make, view or join tensors."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from scheduler.frontends.aten.call import RULES, Call, rule
from scheduler.ir import View

RULES["getitem"] = lambda c, results, index: results[index]


def along(x: View, axis: int, key: int | slice) -> View:
    return x[(*[slice(None)] * (axis % x.ndim), key)]


@rule("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")
def nothing(c: Call, *ignored: object) -> None:
    """The shapes and types that these check are fixed by now, or else come from an op that is refused."""


@rule("alias", "clone", "contiguous", "lift_fresh_copy", "to", "_to_copy", "type_as")
def same(c: Call, x: View, *ignored: object) -> View:
    return x


@rule("detach")
def detach(c: Call, x: View) -> View:
    return c.emit("detach", x, alpha=1)


@rule(
    "view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"
)
def reshape(c: Call, x: View, *ignored: object) -> View:
    if x.dtype != c.dtype:
        raise ValueError(f"it reads the bits of {x.dtype} as {c.dtype}")
    return x.reshape(c.shape)


@rule("permute", "numpy_T", "t")
def permute(c: Call, x: View, axes: Sequence[int] | None = None) -> View:
    return x.transpose(axes)


@rule("transpose", "swapaxes", "mT")
def transpose(c: Call, x: View, first: int = -2, second: int = -1) -> View:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return x.transpose(axes)


@rule("movedim.int", "moveaxis.int")
def move_axis(c: Call, x: View, source: int, target: int) -> View:
    axes = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    axes.insert(target % x.ndim, source % x.ndim)
    return x.transpose(axes)


@rule("index_select")
def index_select(c: Call, x: View, axis: int, indices: View) -> View:
    return move_axis(c, c.p.take_rows(move_axis(c, x, axis, 0), indices.reshape(-1)), 0, axis)


@rule("one_hot")
def one_hot(c: Call, labels: View, classes: int) -> View:
    checked = c.p.take_rows(np.arange(float(c.shape[-1])), labels)
    return c.emit("equal", checked[..., None], c.p.constant(np.arange(float(c.shape[-1]))))


@rule("upsample_nearest2d.vec")
def nearest(c: Call, x: View, size: object, factors: Sequence[float] | None) -> View:
    down, across = (new / old for new, old in zip(c.shape[2:], x.shape[2:], strict=True))
    if down % 1 or across % 1 or (factors and [down, across] != list(factors)):
        raise ValueError("the sizes do not grow by whole factors")
    tiles = (*x.shape[:3], int(down), x.shape[3], int(across))
    return c.new(x[..., None, :, None], tiles).reshape(c.shape)


@rule("expand", "expand_as", "broadcast_to")
def expand(c: Call, x: View, *ignored: object) -> View:
    return x.reshape(c.shape) if x.size == np.prod(c.shape) else c.new(x)


@rule("repeat")
def repeat(c: Call, x: View, counts: Sequence[int]) -> View:
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    tiles = tuple(each for pair in zip(counts, shape, strict=True) for each in pair)
    return c.new(x.reshape([each for size in shape for each in (1, size)]), tiles).reshape(c.shape)


@rule("slice")
def cut(c: Call, x: View, axis: int, start: int | None, end: int | None, step: int) -> View:
    return along(x, axis, slice(start, end, step))


@rule("narrow")
def narrow(c: Call, x: View, axis: int, start: int, length: int) -> View:
    return along(along(x, axis, slice(start, None)), axis, slice(length))


@rule("select")
def select(c: Call, x: View, axis: int, index: int) -> View:
    return along(x, axis, index)


@rule("flip")
def flip(c: Call, x: View, axes: Sequence[int]) -> View:
    for axis in axes:
        x = along(x, axis, slice(None, None, -1))
    return x


@rule("unbind")
def unbind(c: Call, x: View, axis: int) -> list[View]:
    return [along(x, axis, index) for index in range(x.shape[axis])]


def _parts(x: View, axis: int, sizes: Sequence[int]) -> list[View]:
    return [
        along(x, axis, slice(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


@rule("chunk", "split", "split_with_sizes")
def split(c: Call, x: View, sizes: object, axis: int) -> list[View]:
    return _parts(x, axis, [part.shape[axis] for part in c.example])


def _joined(c: Call, pieces: Sequence[View], axis: int, shape: Sequence[int]) -> View:
    whole, pieces = c.p.buffer(shape, c.dtype), [piece for piece in pieces if piece.size]
    for piece, part in zip(pieces, _parts(whole, axis, [each.shape[axis] for each in pieces]), strict=True):
        part[...] = c.typed(piece)
    return whole


@rule("cat", "concat", "concatenate")
def cat(c: Call, pieces: Sequence[View], axis: int) -> View:
    return _joined(c, pieces, axis, c.shape)


@rule("stack")
def stack(c: Call, pieces: Sequence[View], axis: int) -> View:
    shape = list(c.shape)
    shape[axis] = 1
    return cat(c, [piece.reshape(shape) for piece in pieces], axis)


def padded(c: Call, x: View, widths: Sequence[int], value: float = 0) -> View:
    """`widths` come in pairs, from the last axis back. A negative one cuts."""
    if not any(widths):
        return x
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    sides = [(size, *pair) for size, pair in zip(x.shape, pairs, strict=True)]
    whole = c.new(value, tuple(map(sum, sides)), x.dtype)
    kept = x[tuple(slice(max(-before, 0), size + min(after, 0)) for size, before, after in sides)]
    whole[tuple(slice(max(before, 0), before + size + min(after, 0)) for size, before, after in sides)] = kept
    return whole


rule("constant_pad_nd")(padded)


@rule("pad")
def pad(c: Call, x: View, widths: Sequence[int], mode: str, value: float | None) -> View:
    if mode == "constant":
        return padded(c, x, widths, value or 0)
    if min(widths) < 0:
        raise ValueError(f"a width is negative, and the mode is {mode!r}")
    for axis, before, after in zip(range(x.ndim)[::-1], widths[::2], widths[1::2], strict=False):
        size, shape = x.shape[axis], list(x.shape)
        shape[axis] += before + after
        cuts = {
            "reflect": [slice(before, 0, -1), slice(None), slice(-2, -2 - after, -1)],
            "circular": [slice(size - before, None), slice(None), slice(after)],
            "replicate": [*[slice(1)] * before, slice(None), *[slice(-1, None)] * after],
        }
        x = _joined(c, [along(x, axis, each) for each in cuts[mode]], axis, shape)
    return x


@rule("copy", "fill")
def copy(c: Call, target: View, value: View | float, *ignored: object) -> View:
    return c.new(value)


def _filled(value: float, c: Call, *ignored: object) -> View:
    return c.new(value)


rule("zero", "zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")(partial(_filled, 0))
rule("ones", "ones_like", "new_ones")(partial(_filled, 1))


@rule("full", "full_like")
def full(c: Call, like: Any, value: float, *ignored: object) -> View:
    return c.new(value)


@rule("arange")
def arange(c: Call, *given: Any) -> View:
    numbers = [each for each in given[:3] if type(each) in (int, float)]
    return c.p.constant(np.arange(*numbers).astype(c.dtype))
