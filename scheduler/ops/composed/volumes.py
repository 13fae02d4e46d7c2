"""3-D convolution and its transpose: a 2-D one for each depth of the filter, added up through beta.

Volumes are stored as (depth, batch, height, width, channels), so that a range of depths is a batch of images.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pykernels._internal import wide_type
from scheduler.ir import View, as_type
from scheduler.ir.geometry import Shape, as_integers
from scheduler.ops.checks import shared_dtype
from scheduler.ops.composed.joining import pad

Sides = int | Sequence[int]  # One number, or one each for depth, height and width.


def conv3d(
    x: View,
    w: View,
    bias: View | None = None,
    stride: Sides = 1,
    padding: Sides = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> View:
    """`x` is (batch, channels, depth, height, width), and `w` is (filters, channels / groups, ...)."""
    op, p = "conv3d", x.program
    sides = _geometry(op, x, w, bias, groups, stride=stride, padding=padding, dilation=dilation)
    if x.shape[1] != w.shape[1] * groups or len(w) % groups:
        raise ValueError(
            f"{op}: x is {x.shape} and w is {w.shape}, whose channels do not fit groups={groups}"
        )
    each_side = zip(x.shape[2:], w.shape[2:], *sides.values(), strict=True)
    sizes = [
        (size + 2 * edge - gap * (taps - 1) - 1) // step + 1 for size, taps, step, edge, gap in each_side
    ]
    y, source = _result(op, x, (len(x), len(w), *sizes), bias), _by_depth(x)
    taps = list(_taps(x.shape[2], w.shape[2], sizes[0], sides))
    # If one depth of the filter reaches every output, it goes first, and nothing need be filled.
    taps.sort(key=lambda tap: tap[2] != slice(0, sizes[0]))
    is_covered = bool(taps) and taps[0][2] == slice(0, sizes[0])
    if not is_covered:
        _start(y, bias)
    for number, (tap, read, written) in enumerate(taps):
        first: dict[str, Any] = {"bias": bias} if is_covered and not number else {"beta": 1}
        p.conv2d(
            _images(source, read), w[:, :, tap], _images(y, written), groups=groups, **first, **_flat(sides)
        )
    return as_type(y, x.dtype)


def conv_transpose3d(
    x: View,
    w: View,
    bias: View | None = None,
    stride: Sides = 1,
    padding: Sides = 0,
    output_padding: Sides = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> View:
    """`w` is (channels, filters / groups, depth, height, width)."""
    op, p = "conv_transpose3d", x.program
    given = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": output_padding}
    sides = _geometry(op, x, w, bias, groups, **given)
    if x.shape[1] != len(w) or len(w) % groups:
        raise ValueError(
            f"{op}: x is {x.shape} and w is {w.shape}, whose channels do not fit groups={groups}"
        )
    sizes = [
        (size - 1) * step - 2 * edge + gap * (taps - 1) + extra + 1
        for size, taps, step, edge, gap, extra in zip(x.shape[2:], w.shape[2:], *sides.values(), strict=True)
    ]
    y = _result(op, x, (len(x), w.shape[1] * groups, *sizes), bias)
    _start(y, bias)
    # An output padding of a whole stride makes room for one more input, which is then zero.
    more = [extra // step for extra, step in zip(sides.pop("output_padding"), sides["stride"], strict=True)]
    source = _by_depth(pad(x, [(0, count) for count in (0, 0, 0, *more[1:])]) if any(more[1:]) else x)
    for tap, written, read in _taps(sizes[0], w.shape[2], x.shape[2], sides):
        images = _images(source, read)
        p.conv2d_backward_data(
            images, w[:, :, tap], _images(y, written), groups=groups, beta=1, **_flat(sides)
        )
    return as_type(y, x.dtype)


def _geometry(op: str, x: View, w: View, bias: View | None, groups: int, **given: Sides) -> dict[str, Shape]:
    shared_dtype(op, [x, w] if bias is None else [x, w, bias], "f")
    if x.ndim != 5 or w.ndim != 5:
        raise ValueError(f"{op}: x is {x.shape} and w is {w.shape}, but each needs five dimensions")
    if groups < 1:
        raise ValueError(f"{op}: groups is {groups}, but must be at least 1")
    sides = {}
    for name, value in given.items():
        numbers, least = as_integers(op, name, value), int(name in ("stride", "dilation"))
        if len(numbers) not in (1, 3) or min(numbers) < least:
            raise ValueError(
                f"{op}: {name} is {value}, but must be one or three integers of at least {least}"
            )
        sides[name] = numbers * (3 // len(numbers))
    return sides


def _flat(sides: dict[str, Shape]) -> dict[str, Any]:
    return {name: numbers[1:] for name, numbers in sides.items()}


def _taps(
    inputs: int, taps: int, outputs: int, sides: dict[str, Shape]
) -> Iterator[tuple[int, slice, slice]]:
    """Each depth of the filter, with the depths of a convolution's input and output that it joins."""
    step, edge, gap = (sides[name][0] for name in ("stride", "padding", "dilation"))
    for tap in range(taps):
        shift = tap * gap - edge
        first, end = max(-(shift // step), 0), min((inputs - 1 - shift) // step + 1, outputs)
        if first < end:
            yield tap, slice(first * step + shift, (end - 1) * step + shift + 1, step), slice(first, end)


def _volume(x: View, shape: Shape, dtype: Any) -> View:
    batch, channels, depth, height, width = shape
    stored = x.program.buffer((depth, batch, height, width, channels), dtype, contiguous=True)
    return stored.transpose(1, 4, 0, 2, 3)


def _result(op: str, x: View, shape: Shape, bias: View | None) -> View:
    """The sums of 16-bit operands stay in float32 until the last is added."""
    if min(shape[2:]) < 1:
        raise ValueError(f"{op}: x is {x.shape}, which with this filter and padding leaves no result")
    if bias is not None and bias.shape != shape[1:2]:
        raise ValueError(
            f"{op}: bias is {bias.shape}, but must be {shape[1:2]}: one value per output channel"
        )
    return _volume(x, shape, wide_type(x.dtype))


def _start(y: View, bias: View | None) -> None:
    y[...] = 0 if bias is None else as_type(bias, y.dtype).reshape(-1, 1, 1, 1)


def _by_depth(x: View) -> View:
    return x.program.copy(x, out=_volume(x, x.shape, x.dtype))


def _images(volume: View, depths: slice) -> View:
    part = volume[:, :, depths].transpose(2, 0, 1, 3, 4)
    return part.reshape(part.shape[0] * part.shape[1], *part.shape[2:])
