"""The parts of complex numbers. Those that take one also take a real number, whose imaginary part is 0."""

from collections.abc import Callable

import numpy as np

from pykernels._internal import FLOATS
from scheduler.ir import Call, Command, Expression, Result
from scheduler.ir.backward import zeros_like
from scheduler.ir.op import Signature, register
from scheduler.ops.elementwise import elementwise_row, own_opcode, same_type


def _real_result(call: Call) -> Result:
    shape, dtype = same_type("bifc")(call)
    return shape, np.empty(0, dtype).real.dtype


def _complex_result(call: Call) -> Result:
    shape, dtype = same_type("f")(call)
    if dtype not in FLOATS[2:]:
        raise TypeError(f"complex: {call.inputs[0]} is {dtype}, but must be float32 or float64")
    return shape, np.result_type(dtype, np.complex64)


def _unless_real(for_reals: Expression) -> Callable[[Command], Expression]:
    return lambda c: own_opcode(c) if c.inputs[0].dtype.kind == "c" else for_reals


register(
    elementwise_row("abs", np.absolute, lambda b: [lambda: b.dy * b.emit("sign", b.input(0))], _real_result),
    elementwise_row("conj", np.conjugate, lambda b: [lambda: b.dy], "bifc", _unless_real([("load", 0)])),
    elementwise_row(
        "real",
        lambda c, z: z.real,
        lambda b: [lambda: b.dy],
        _real_result,
        lambda c: [("load", 0)],
        Signature([1]),
    ),
    elementwise_row(
        "imag",
        lambda c, z: z.imag,
        lambda b: [lambda: zeros_like(b.p, b.dy)],
        _real_result,
        _unless_real([("constant", 0)]),
    ),
    elementwise_row(
        "complex", lambda c, x, y: np.vectorize(complex, otypes=[c.out.dtype])(x, y), None, _complex_result
    ),
)
