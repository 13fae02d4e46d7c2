"""The row of an op that ends in the epilogue: `out = activation(alpha * product + beta * out + bias)`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from pykernels._internal import FLOAT32, INT8, is_widening, native, wide_type
from scheduler.ir import Backward, Call, Command, Op, Partials, Result, View, as_type
from scheduler.ir.fields import DTYPE, FLAG, NUMBER, one_of, or_null
from scheduler.ir.op import Algebra, Computes, Epilogue, Operands, Precision, Signature, Subscripts, Total
from scheduler.ops.activations import normal_cdf

Attributes: TypeAlias = Mapping[str, Any]

_OUT_DTYPE = replace(DTYPE, is_optional=True)
PRODUCT_FIELDS = {"alpha": NUMBER, "beta": NUMBER, "tf32": FLAG, "out_dtype": _OUT_DTYPE}
ACTIVATION = {"activation": or_null(one_of("activation", ("relu", "gelu")))}


def product_row(
    name: str,
    signature: Signature,
    operation: Callable[[Attributes], native.Operation],
    product: Callable[..., Any],
    partials: Callable[[Backward, View], Partials],
    cost: Callable[[Command], int],
    operands: int = 2,
    is_conv: bool = False,
    with_bias: Callable[[Command, View], Command | None] | None = None,
    total: Callable[[Command], Total | None] | None = None,
    subscripts: Callable[[Command], Subscripts] | None = None,
    computes: Computes | None = None,
    is_dense: bool = True,
) -> Op:
    """`product` and `partials` leave out the epilogue, apart from alpha in `partials`."""

    def along_channels(bias: Any) -> Any:
        return bias.reshape(-1, 1, 1) if is_conv else bias.reshape(()) if bias.size == 1 else bias

    def result(call: Call) -> Result:
        out = None if call.out is None else _described(call.out)
        return native.result_of(operation(call.attributes), list(map(_described, call.inputs)), out)

    def reference(command: Command, *reads: Any) -> Any:
        alpha, beta = command.attributes["alpha"], command.attributes["beta"]
        factors = [read.astype(np.int64) if read.dtype == INT8 else read for read in reads[:operands]]
        total = alpha * product(command, *factors) if alpha else np.zeros_like(factors[0], shape=())
        total = total + beta * reads[-1] if beta else total
        total = total + along_channels(reads[operands]) if len(command.inputs) > operands else total
        return _activate(command.attributes.get("activation"), total)

    def gradient(b: Backward) -> Partials:
        dz, beta = _before_activation(b), b.command.attributes["beta"]
        first, bias = b.command.inputs[0], b.command.inputs[-1]

        def for_bias() -> View:
            wide = as_type(dz, wide_type(dz.dtype)) if dz.dtype != bias.dtype else dz
            return as_type(b.summed_to(wide, along_channels(bias).shape).reshape(-1), bias.dtype)

        return [
            *partials(b, as_type(dz, first.dtype)),
            *([for_bias] if len(b.command.inputs) > operands else []),
            *([lambda: b.scaled(dz, beta)] if beta else []),
        ]

    def kernel(command: Command) -> native.Operation:
        if command.residual_factor:
            plain = operation({**command.attributes, "beta": command.residual_factor}).with_residual()
        else:
            plain = operation(command.attributes)
        return plain.with_tail(*command.tail) if command.tail else plain

    epilogue = Epilogue("ifc", operands, with_bias is not None, is_dense, with_bias, _rounded_as_operands)
    return Op(
        name,
        signature,
        result,
        reference,
        kernel,
        gradient,
        cost,
        is_tunable=is_dense,
        operands=Operands(channels_last=is_conv, takes_any_strides=is_dense),
        algebra=Algebra(total=total, subscripts=subscripts, computes=computes),
        epilogue=replace(epilogue, sums_keep=1 if is_conv else -1)
        if is_dense and operands == 2
        else epilogue,
        precision=Precision("narrow", operands),
    )


def _rounded_as_operands(product: Command, reader: Command) -> Command | None:
    operands = product.inputs[0].dtype
    is_cast_back = reader.row.algebra.is_cast and reader.out.dtype == operands
    if is_cast_back and is_widening(operands, product.out.dtype):
        return product.with_attributes(out_dtype=operands)
    return None


def with_quantized_row(
    plain: Op, operation: Callable[[Attributes], native.Operation], product: Callable[..., Any]
) -> list[Op]:
    """Its operands are int8, and a third input scales each channel's sums to float32.

    `fuse` may give it an int8 result, which is the float32 one quantized after multiplying by `out_scale`.
    """
    assert plain.signature is not None
    is_conv = plain.operands.channels_last

    def scaled_product(command: Command, a: Any, b: Any, scale: Any) -> Any:
        return product(command, a, b) * (scale.reshape(-1, 1, 1) if is_conv else scale.squeeze())

    def requantized(command: Command, reader: Command) -> Command | None:
        if reader.op == "quantize" and command.out.dtype == FLOAT32:
            return command.with_attributes(out_dtype=INT8, out_scale=reader.alpha)
        return None

    def with_bias(command: Command, term: View) -> Command | None:
        has_channels = is_conv or command.inputs[1].ndim > 1
        return with_bias_along(command, term, -3 if is_conv else -1) if has_channels else None

    row = product_row(
        f"quantized_{plain.name}",
        Signature([3, 4], plain.signature.attributes),
        lambda given: operation(given).with_scale(given.get("out_scale", 1)),
        scaled_product,
        lambda b, dz: [],
        plain.cost,
        operands=3,
        is_conv=is_conv,
        with_bias=with_bias,
    )

    def result(call: Call) -> Result | list[Result]:
        found = row.result(call)
        if found[1] != FLOAT32:
            raise TypeError(f"{call.op}: out is {found[1]}, but must be float32")
        return found

    epilogue = replace(row.epilogue, with_conversion=requantized)
    algebra = replace(plain.algebra, channel_axes=(-4, -3) if is_conv else (-1, -1))
    own = replace(
        row, result=result, gradient=None, is_tunable=False, epilogue=epilogue, precision=Precision()
    )
    return [replace(plain, algebra=algebra, precision=replace(plain.precision, quantized_as=own.name)), own]


def _described(view: View) -> native.Operand:
    return native.Operand(view.dtype, view.shape, [0] * view.ndim, 0, 0)


def _activate(activation: str | None, z: Any) -> Any:
    if activation == "gelu":
        return z * normal_cdf(z)
    return np.maximum(z, 0) if activation else z


def _before_activation(b: Backward) -> View:
    command = b.command
    activation = command.attributes.get("activation")
    if activation != "gelu":
        return b.p.relu_backward(b.dy, b.output()) if activation else b.dy
    # gelu cannot be undone, so what went into it is computed again.
    earlier = b.p.copy(b.input(len(command.inputs))) if command.attributes["beta"] else None
    operands = map(b.input, range(len(command.inputs)))
    attributes = {**command.attributes, "activation": None, "out_dtype": command.out.dtype}
    z = b.emit(command.op, *operands, out=earlier, **attributes)
    return b.emit("gelu_backward", b.dy, z)


def with_bias_along(command: Command, term: View, axis: int) -> Command | None:
    """`axis` counts from the end of `out`."""
    if term.ndim < -axis or not term.size == term.shape[axis] == command.out.shape[axis]:
        return None
    return command.on((*command.inputs, term.reshape(term.size)), command.out)
