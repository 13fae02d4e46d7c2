"""Elementwise arithmetic, comparisons and logic, in the types that PyTorch promotes their operands to."""

import math
from functools import partial, reduce
from typing import Any

import torch

from pykernels._internal import as_dtype, kind_of
from scheduler.frontends.aten.call import BOOL, INT32, RULES, Call, rule
from scheduler.ir import OPS, View
from scheduler.ops.composed import times_log

SPLITS_TIES = torch.__version__ >= "2.14"  # Before that, x got the whole gradient where it equalled a bound.
_TAKE_BOOL = {"eq", "ne", "maximum", "minimum", *(f"bitwise_{name}" for name in ("and", "or", "xor", "not"))}


def _like(operand: Any) -> Any:
    """Promotion asks only for a tensor's type, and whether it is 0-d."""
    if not isinstance(operand, View):
        return operand
    return torch.empty((0,) * (operand.ndim > 0), dtype=getattr(torch, str(operand.dtype)), device="cpu")


def same_op(op: str, c: Call, *operands: Any) -> View:
    common = torch.result_type(_like(operands[0]), _like(operands[-1]))
    dtype = as_dtype(op, "its operands' type", common)
    dtype = c.dtype if kind_of(c.dtype) in "fc" and kind_of(dtype) not in "fc" else dtype
    working = INT32 if kind_of(dtype) == "q" or (dtype == BOOL and op not in _TAKE_BOOL) else dtype
    return c.emit(op, *(c.typed(c.typed(each, dtype), working) for each in operands))


def _operands(c: Call, *given: Any) -> list[View]:
    """A number, or a 0-d tensor of another type, meets a 16-bit tensor in float32."""
    is_typed = all(isinstance(each, View) and (each.ndim or each.dtype == c.dtype) for each in given)
    return list(map(c.number if is_typed else c.wide, given))


@rule("add")
def add(c: Call, a: Any, b: Any, alpha: float = 1) -> View:
    return c.emit("add", *_operands(c, a, b), alpha=+alpha)


@rule("sub")
def sub(c: Call, a: Any, b: Any, alpha: float = 1) -> View:
    return c.emit("sub", *_operands(c, a, b), alpha=alpha)


@rule("mul")
def mul(c: Call, a: Any, b: Any) -> View:
    return c.emit("mul", *_operands(c, a, b))


@rule("div")
def div(c: Call, a: Any, b: Any, rounding_mode: str | None = None) -> View:
    if rounding_mode == "floor" or (rounding_mode and kind_of(c.dtype) != "f"):
        return c.emit(f"{rounding_mode}_divide", *_operands(c, a, b))
    quotient = c.emit("div", *_operands(c, a, b))
    return c.emit("trunc", c.detached(c.typed(quotient))) if rounding_mode else quotient


def _on_truths(op: str, c: Call, *operands: View) -> View:
    return c.emit(op, *(c.typed(each, BOOL) for each in operands))


rule("rsub")(lambda c, a, b, alpha: sub(c, b, a, alpha))
rule("floor_divide")(lambda c, a, b: div(c, a, b, "floor"))
rule("neg", "_neg_view")(lambda c, x: -c.number(x))
rule("reciprocal")(lambda c, x: 1 / c.typed(x))
rule("rsqrt")(lambda c, x: 1 / c.p.sqrt(c.wide(x)))
rule("_conj", "_conj_physical")(partial(same_op, "conj"))
rule("sign")(lambda c, x: c.p.where(c.emit("isnan", x), 0, same_op("sign", c, x)))
rule("where.self")(lambda c, condition, a, b: c.p.where(condition, c.typed(a), c.typed(b)))
rule("masked_fill")(lambda c, x, mask, value: c.p.where(mask, c.typed(value), x))
for _op in ("and", "or", "xor", "not"):
    rule(f"logical_{_op}")(partial(_on_truths, f"bitwise_{_op}"))
for _op, _name in (("left", "__lshift__"), ("right", "__rshift__")):
    rule(_name)(partial(same_op, f"bitwise_{_op}_shift"))


@rule("pow")
def power(c: Call, x: Any, exponent: Any) -> View:
    """The row takes no complex numbers, but a small whole power of one is a product."""
    if isinstance(exponent, bool) and x.dtype == BOOL != c.dtype:
        raise ValueError("PyTorch traces a mask to the power of a bool with another type than it gives")
    if c.dtype.kind == "c" and isinstance(exponent, (int, float)) and abs(exponent) in range(1, 17):
        product: View = reduce(c.p.mul, [c.typed(x)] * int(abs(exponent)))
        return product if exponent > 0 else 1 / product
    return c.emit("pow", *_operands(c, x, exponent))


@rule("clamp", "clamp_min")
def clamp(c: Call, x: View, low: Any = None, high: Any = None) -> View:
    if not isinstance(low, View) and not isinstance(high, View) and kind_of(c.dtype) == "f":
        ends = {"low": -math.inf if low is None else low, "high": math.inf if high is None else high}
        ends = {name: float(end) for name, end in ends.items()}  # It may be a bool.
        return c.emit("clamp", c.typed(x), **ends, closed=not SPLITS_TIES)
    x, low, high = (c.number(c.typed(each)) for each in (x, low, high))
    is_point = c.typed(False, BOOL) if low is None or high is None else c.emit("eq", low, high)
    if low is not None and not SPLITS_TIES:
        low = c.p.where(is_point, c.detached(low), low)
    chosen = shared = x  # They differ only in who gets the gradient at a tie.
    for end, op, beyond in ((low, "maximum", "lt"), (high, "minimum", "gt")):
        if end is not None:
            chosen = c.p.where(c.emit(beyond, chosen, end) | c.emit("isnan", end), end, chosen)
            shared = c.emit(op, shared, end)
    return c.p.where(is_point, chosen, shared) if SPLITS_TIES else chosen


rule("xlogy")(lambda c, x, y: times_log(c.wide(x), c.wide(y), "log"))
rule("special_xlog1py")(lambda c, x, y: times_log(c.wide(x), c.wide(y), "log1p"))
rule("clamp_max")(lambda c, x, high: clamp(c, x, None, high))
rule("round.default")(partial(same_op, "round"))
for _op in ("erf", "erfc", "lgamma", "sigmoid", "complex", *(name for name, row in OPS.items() if row.ufunc)):
    if f"aten.{_op}" not in RULES and _op not in ("round", "equal", "relu"):  # A row has the op's name.
        rule(_op)(partial(same_op, _op))
