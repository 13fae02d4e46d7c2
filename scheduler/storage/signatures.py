"""The ops that a file may hold. An op's shape rule trusts what is checked here.

These names are part of the format. Add to them freely, but go on reading each one that was released.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pykernels import SparseMatrix
from scheduler.storage.fields import (
    COUNT,
    COUNT_OR_PAIR,
    COUNTS,
    DTYPE,
    FLAG,
    INTEGER,
    NUMBER,
    Fields,
    Unknown,
    one_of,
    or_null,
)


class Signature(NamedTuple):
    fewest_inputs: int
    most_inputs: float
    attributes: tuple[str, ...] = ()


_ATTRIBUTES = {
    "activation": or_null(one_of("activation", ("relu", "gelu"))),
    "alpha": NUMBER,
    "axis": COUNTS,
    "beta": NUMBER,
    "ceil_mode": FLAG,
    "closed": FLAG,
    "count": COUNT,
    "dilation": COUNT_OR_PAIR,
    "dtype": DTYPE,
    "engine": one_of("engine", ("auto", "native", "cudnn")),
    "groups": COUNT,
    "high": NUMBER,
    "low": NUMBER,
    "matrix": COUNT,  # The number of a matrix record.
    "out_dtype": DTYPE,
    "padding": COUNT_OR_PAIR,
    "padding_index": or_null(INTEGER),
    "rows": COUNT,
    "shape": or_null(COUNTS),
    "stride": COUNT_OR_PAIR,
    "tf32": FLAG,
    "value": NUMBER,
    "window": COUNTS,
}
_OPTIONAL = ("out_dtype",)

_PRODUCT = ("alpha", "beta", "tf32", "out_dtype")
_CONV = (*_PRODUCT, "stride", "padding", "dilation", "groups", "engine")
_POOL = ("window", "stride", "padding", "dilation", "ceil_mode")
_UNARY = ("sqrt", "exp", "log", "isfinite", "relu", "gelu", "tanh", "sigmoid", "log_softmax")
_BACKWARD = ("relu_backward", "tanh_backward", "sigmoid_backward", "gelu_backward", "log_softmax_backward")

SIGNATURES = {
    "matmul": Signature(2, 3, (*_PRODUCT, "activation")),
    "dot": Signature(2, 2, _PRODUCT),
    "conv2d": Signature(2, 3, (*_CONV, "activation")),
    "conv2d_backward_data": Signature(2, 2, (*_CONV, "shape")),
    "conv2d_backward_filter": Signature(2, 2, (*_CONV, "shape")),
    "quantized_matmul": Signature(3, 4, (*_PRODUCT, "activation")),
    "quantized_conv2d": Signature(3, 4, (*_CONV, "activation")),
    "quantize": Signature(1, 1, ("alpha",)),
    "spmv": Signature(1, 1, ("alpha", "beta", "matrix")),
    "copy": Signature(1, 1, ("alpha",)),
    "detach": Signature(1, 1, ("alpha",)),
    "clamp": Signature(1, 1, ("low", "high", "closed")),
    "normalize": Signature(4, 4),
    "max_pool2d": Signature(1, 1, _POOL),
    "max_pool2d_backward": Signature(2, 2, _POOL),
    "uniform": Signature(1, 1, ("count",)),
    "fill": Signature(0, 0, ("value",)),
    "cast": Signature(1, 1, ("dtype",)),
    "add": Signature(2, float("inf"), ("alpha",)),
    "sub": Signature(2, 2, ("alpha",)),
    "read_round": Signature(2, float("inf")),
    "write_round": Signature(3, float("inf")),
    "take_rows": Signature(2, 2, ("padding_index",)),
    "take_rows_backward": Signature(2, 2, ("padding_index", "rows")),
    **dict.fromkeys(("sum", "mean", "max", "moments"), Signature(1, 1, ("axis",))),
    **dict.fromkeys(_UNARY, Signature(1, 1)),
    **dict.fromkeys(("mul", "div", "equal", "maximum", "cross_entropy", *_BACKWARD), Signature(2, 2)),
    **dict.fromkeys(("where", "cross_entropy_backward", "centred_sums"), Signature(3, 3)),
}


def encode_attributes(
    op: str, attributes: Mapping[str, Any], number_of: Callable[[SparseMatrix], int]
) -> dict[str, Any]:
    if op not in SIGNATURES or not attributes.keys() <= set(SIGNATURES[op].attributes):
        raise NotImplementedError(f"save: the format has no {op} with the attributes {list(attributes)}")
    return {
        name: number_of(value) if name == "matrix" else _ATTRIBUTES[name].encode(value)
        for name, value in attributes.items()
    }


def decode_attributes(
    op: str, inputs: int, given: dict[str, Any], matrix_at: Callable[[int], SparseMatrix]
) -> dict[str, Any]:
    if op not in SIGNATURES:
        raise Unknown("op", op)
    fewest, most, names = SIGNATURES[op]
    if not fewest <= inputs <= most:
        raise ValueError(f"{op} cannot take {inputs} inputs")
    attributes, fields = dict.fromkeys(given), Fields(given)  # In the file's order, which `explain` shows.
    for name in names:
        if name in fields or name not in _OPTIONAL:
            value = fields.take(name, _ATTRIBUTES[name])
            attributes[name] = matrix_at(value) if name == "matrix" else value
    fields.finish()
    return attributes
