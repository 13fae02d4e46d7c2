"""The ufuncs that have no op of their own. Each takes views of one type, which takes arithmetic."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from scheduler.ir import emit
from scheduler.ir.regions import known_number
from scheduler.ops.composed import times_log

# Those of scipy.special go by name, since it takes long to import.
Table: TypeAlias = dict[np.ufunc | str, Callable[..., Any]]

# The functions below are written in NumPy, whose annotations do not know views.


def _log_of_sum(exp: np.ufunc, scale: float, a: Any, b: Any) -> Any:
    """Both sides of a tie take one branch, which is smooth there. Two equal infinities have no difference."""
    larger, smaller = np.where(a > b, a, b), np.where(a > b, b, a)
    gap = np.where(np.isinf(a) & np.equal(a, b), 0, smaller - larger)
    return larger + np.log1p(exp(gap)) * scale


def _ignoring_nan(choose: np.ufunc, a: Any, b: Any) -> Any:
    if a.dtype.kind == "i":
        return choose(a, b)
    return np.where(np.isnan(a), b, np.where(np.isnan(b), a, choose(a, b)))


def _cube_root(x: Any) -> Any:
    """A step of Newton's method makes up for 1/3 being rounded."""
    root = np.copysign(abs(x) ** (1 / 3), x)
    return np.where(np.isfinite(x) & np.not_equal(x, 0), root - (root - x / (root * root)) / 3, x)


def _truth(x: Any) -> Any:
    return x.astype(bool, copy=False)


def _complex_exp(z: Any) -> Any:
    half = np.exp(z.real / 2)  # exp(x) can overflow where exp(x) * cos(y) does not.
    angle = np.where(np.equal(half, 0), 0, z.imag)
    return emit(
        "complex", half * np.cos(angle) * half, np.where(_truth(angle), half * np.sin(angle) * half, angle)
    )


def _complex_log(z: Any) -> Any:
    x, y, size = abs(z.real), abs(z.imag), abs(z)
    large, small = np.maximum(x, y), np.minimum(x, y)
    near_one = np.log1p((large - 1) * (large + 1) + small * small) / 2
    return emit("complex", np.where((size > 0.5) & (size < 2), near_one, np.log(size)), np.angle(z))


def _complex_sqrt(z: Any) -> Any:
    """The larger part has no cancellation, so it gives the other. On the cut, zero's sign picks the side."""
    x, y = z.real, z.imag
    # Scaled so that nothing overflows, or loses digits as a subnormal.
    scale = np.where(np.maximum(abs(x), abs(y)) < 1, x.dtype.type(2**32), x.dtype.type(0.5))
    square = scale * scale
    large = np.sqrt((abs(x) * square + np.hypot(x * square, y * square)) / 2) / scale
    large = np.where(np.isinf(y), math.inf, large)
    small = np.where(np.isinf(y) | np.equal(large, 0), large, abs(y) / (2 * large))
    return emit("complex", np.where(x < 0, small, large), np.copysign(np.where(x < 0, large, small), y))


def _complex_power(z: Any, exponent: Any) -> Any:
    number = known_number(exponent) if not exponent.ndim and exponent.placement else None
    if number == 0.5:
        return _complex_sqrt(z)
    if number is None or number.imag or number.real % 1:
        raise TypeError(f"np.power: {z} is complex, so the exponent must be a fixed whole number, or 0.5")
    result = z.copy() if number else np.ones_like(z)
    for bit in f"{abs(int(number.real)):b}"[1:]:
        result = result * result * z if bit == "1" else result * result
    return 1 / result if number.real < 0 else result


# One command each, or exact, so 16-bit operands are left as they are.
EXACT: Table = {
    np.add: lambda a, b: a + b,
    np.subtract: lambda a, b: a - b,
    np.multiply: lambda a, b: a * b,
    np.divide: lambda a, b: a / b,
    np.negative: lambda x: -x,
    np.positive: lambda x: x.copy(),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: emit("trunc_divide", 1, x) if x.dtype.kind == "i" else 1 / x,
    np.fabs: lambda x: abs(x),
    np.float_power: lambda a, b: a**b,
    np.fmax: partial(_ignoring_nan, np.maximum),
    np.fmin: partial(_ignoring_nan, np.minimum),
    np.heaviside: lambda x, middle: np.where(np.equal(x, 0), middle, np.maximum(np.sign(x), 0)),
    np.logical_and: lambda a, b: _truth(a) & _truth(b),
    np.logical_or: lambda a, b: _truth(a) | _truth(b),
    np.logical_xor: lambda a, b: _truth(a) ^ _truth(b),
    np.logical_not: lambda x: ~_truth(x),
    "erf": partial(emit, "erf"),
    "erfc": partial(emit, "erfc"),
    "gammaln": lambda x: np.where(np.isinf(x), x, emit("lgamma", x)),
    "expit": partial(emit, "sigmoid"),
    "log_expit": lambda x: -emit("softplus", -x),
}
ROUNDED: Table = {
    np.logaddexp: partial(_log_of_sum, np.exp, 1),
    np.logaddexp2: partial(_log_of_sum, np.exp2, 1 / math.log(2)),
    np.cbrt: _cube_root,
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
    "ndtr": lambda x: emit("erfc", x * -math.sqrt(0.5)) / 2,
    "xlogy": times_log,
}
COMPLEX: Table = {
    np.exp: _complex_exp,
    np.log: _complex_log,
    np.sqrt: _complex_sqrt,
    np.power: _complex_power,
    np.negative: lambda z: emit("complex", -z.real, -z.imag),  # Multiplying by -1 would make inf a NaN.
}
