"""The two commands around a loop's body. Each writes the count of rounds; neither has a kernel."""

from typing import Literal

import numpy as np

from scheduler.ir import Op
from scheduler.ir.op import Flow, register


def _bracket(name: str, side: Literal["open", "close"]) -> Op:
    count = (), np.dtype(np.int64)
    flow = Flow(can_stop=True, bracket=side)
    return Op(name, None, lambda call: count, None, None, None, lambda c: 0, flow=flow)


# `end_loop` reads the view of `until`, if there is one.
register(_bracket("loop", "open"), _bracket("end_loop", "close"))
