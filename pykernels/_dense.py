"""Matrix multiplication, and convolution with its two gradients.

Each returns `out`, or a new array of the first operand's library. `out` may overlap any input, and is not
read when `beta` is 0. `tf32=True` permits TF32 on a device that has it; the CPU always uses full float32.
16-bit operands are summed in float32, and may have a float32 `out` or `bias`. On a GPU a call returns without
waiting, and goes on `stream`, or else on the current stream of its arrays' library.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from numpy import ndarray
from numpy.typing import DTypeLike

from pykernels import _native
from pykernels._arrays.host import Array
from pykernels._call import call
from pykernels._cuda import require_cudnn
from pykernels._dtypes import optional_dtype

Activation: TypeAlias = Literal["relu", "gelu"] | None
Engine: TypeAlias = Literal["auto", "native", "cudnn", "winograd"]
ENGINES: tuple[Engine, ...] = get_args(Engine)
IntOrPair: TypeAlias = int | Sequence[int]

# Most products are plain, and one kept operation remembers its launches. Small ints are one object each, and
# `is` cannot be fooled by an array or a bool.
_ZERO, _ONE = 0, 1
_PLAIN_MATMUL = _native.matmul(1, 0, None, None, False)


def matmul(
    a: Array,
    b: Array,
    out: Array | None = None,
    *,
    bias: Array | None = None,
    activation: Activation = None,
    alpha: float = 1,
    beta: float = 0,
    out_dtype: DTypeLike | None = None,
    tf32: bool = False,
    stream: object = None,
) -> Array:
    """`out = activation(alpha * (a @ b) + beta * out + bias)`, with shapes as in `np.matmul`.

    It returns `out`, or else a new array of `a`'s library. `out` may overlap any input, and is not read when
    `beta` is 0. `bias` has one value per column, and `activation` is "relu" or "gelu". 16-bit operands are
    summed in float32, and `out_dtype="float32"` returns those sums unrounded.

    On a GPU, `tf32=True` lets float32 operands be rounded for tensor cores. A call there returns without
    waiting, and goes on `stream`, or else on the current stream of its arrays' library.
    """
    inputs = (a, b) if bias is None else (a, b, bias)
    if alpha is _ONE and beta is _ZERO and activation is None and out_dtype is None and tf32 is False:
        operation = _PLAIN_MATMUL
        # `call` would do the same, but one more frame shows in a tiny product's time.
        if type(a) is type(b) is ndarray and bias is stream is None and (out is None or type(out) is ndarray):
            return _native.call(operation, inputs, out)
    else:
        operation = _native.matmul(alpha, beta, activation, optional_dtype("matmul", out_dtype), tf32)
    return call("matmul", operation, ("a", "b", "bias"), inputs, out, stream)


def checked_engine(op: str, engine: str) -> str:
    """The one that the back end is asked for."""
    if engine == "auto":
        return "native"
    if engine not in ENGINES:
        raise ValueError(f"{op}: engine is {engine!r}, but must be 'auto', 'native', 'cudnn' or 'winograd'")
    if engine == "cudnn":
        require_cudnn(op)
    return engine


def conv2d(
    x: Array,
    w: Array,
    out: Array | None = None,
    *,
    bias: Array | None = None,
    activation: Activation = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    engine: Engine = "auto",
    alpha: float = 1,
    beta: float = 0,
    out_dtype: DTypeLike | None = None,
    tf32: bool = False,
    stream: object = None,
) -> Array:
    """`out = activation(alpha * conv(x, w) + beta * out + bias)`: a cross-correlation, as PyTorch's.

    `x` is (N, C, H, W), `w` is (K, C / groups, R, S) and `bias` is (K,), with any strides. Channels-last is
    the fastest, and a new result is channels-last if an operand is.

    `stride`, `padding` and `dilation` are each an int or a (height, width) pair. `engine="winograd"` allows a
    faster algorithm on the CPU, which rounds differently, and `engine="cudnn"` calls cuDNN on a GPU. The
    other keywords are those of `matmul`.
    """
    op = "conv2d"
    options = optional_dtype(op, out_dtype), tf32, checked_engine(op, engine)
    operation = _native.conv(op, stride, padding, dilation, groups, None, alpha, beta, activation, *options)
    inputs = (x, w) if bias is None else (x, w, bias)
    return call(op, operation, ("x", "w", "bias"), inputs, out, stream)


def conv2d_backward_data(
    dy: Array,
    w: Array,
    out: Array | None = None,
    *,
    input_shape: Sequence[int] | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    engine: Engine = "auto",
    alpha: float = 1,
    beta: float = 0,
    out_dtype: DTypeLike | None = None,
    tf32: bool = False,
    stream: object = None,
) -> Array:
    """`out = alpha * dx + beta * out`, where `dx` is the gradient of `conv2d` with respect to `x`.

    `dy` is the gradient of its result, and the keywords are those that it was given. Give `out` or
    `input_shape`, since several input sizes can lead to one output size.
    """
    op = "conv2d_backward_data"
    options = optional_dtype(op, out_dtype), tf32, checked_engine(op, engine)
    operation = _native.conv(op, stride, padding, dilation, groups, input_shape, alpha, beta, None, *options)
    return call(op, operation, ("dy", "w"), (dy, w), out, stream)


def conv2d_backward_filter(
    dy: Array,
    x: Array,
    out: Array | None = None,
    *,
    filter_shape: Sequence[int] | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    engine: Engine = "auto",
    alpha: float = 1,
    beta: float = 0,
    out_dtype: DTypeLike | None = None,
    tf32: bool = False,
    stream: object = None,
) -> Array:
    """`out = alpha * dw + beta * out`, where `dw` is the gradient of `conv2d` with respect to `w`.

    `dy` is the gradient of its result, and the keywords are those that it was given. Give `out` or
    `filter_shape`.
    """
    op = "conv2d_backward_filter"
    options = optional_dtype(op, out_dtype), tf32, checked_engine(op, engine)
    operation = _native.conv(op, stride, padding, dilation, groups, filter_shape, alpha, beta, None, *options)
    return call(op, operation, ("dy", "x"), (dy, x), out, stream)
