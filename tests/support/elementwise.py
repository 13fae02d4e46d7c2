import numpy as np

import scheduler
from scheduler.ir import OPS
from scheduler.program import editor_of


def every_elementwise_op(shape, dtype):
    """Of the inputs a, b and c, with an output for each op that takes that type."""
    p = scheduler.Program()
    a, b, c = (p.input(name, shape, dtype) for name in "abc")
    p.output("where", p.where(p.cast(a, bool), b, c))
    p.output("square", np.power(a, 2) + b - c)
    for name, row in OPS.items():
        if row.algebra.expression and row.signature and not row.signature.attributes and name != "complex":
            (count,) = row.signature.inputs
            try:
                p.output(name, editor_of(p).emit(name, (a, b, c, a)[:count]))
            except (TypeError, ValueError):
                continue
    return p
