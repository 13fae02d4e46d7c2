"""Formulas whose plain form has a wrong value or gradient at some point."""

from scheduler.ir import View, emit


def root(total: View, degree: float = 2) -> View:
    """Of a sum of powers, as in a norm or a deviation. The relu makes its gradient 0 at 0, and not NaN."""
    total = emit("relu", total)
    return emit("sqrt", total) if degree == 2 else emit("pow", total, 1 / degree)


def times_log(x: View, y: View, log: str = "log") -> View:
    """0 where x is 0. Only a logarithm that is not finite is masked, since the others are x's gradient."""
    pole = -1 if log == "log1p" else 0
    is_masked = emit("eq", x, 0) & (emit("le", y, pole) | emit("isinf", y))
    return x * emit(log, x.program.where(is_masked, pole + 1, y))
