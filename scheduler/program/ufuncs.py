"""What NumPy's ufuncs do to views: `np.exp(v)` adds a command, and so does `array * v`."""

from functools import partial
from typing import Any

import numpy as np

from scheduler.ir import OPS, View
from scheduler.ir.views import UFUNCS
from scheduler.program.program import Program, editor_of


def _method(name: str, p: Program, *operands: Any, out: View | None) -> View:
    return getattr(p, name)(*operands, out=out)  # type: ignore[no-any-return]


def _row(name: str, p: Program, *operands: Any, out: View | None) -> View:
    return editor_of(p).emit(name, operands, out)


_OPERATORS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div", np.matmul: "matmul"}
UFUNCS.update({ufunc: partial(_method, name) for ufunc, name in _OPERATORS.items()})
UFUNCS.update({row.ufunc: partial(_row, name) for name, row in OPS.items() if row.ufunc})
