"""The commands around a loop's body, and its exits. Each writes the count of rounds; none has a kernel."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from scheduler.ir import Command, Op, Scope
from scheduler.ir.op import Flow, register


def rounds_by_scope(commands: Iterable[Command]) -> dict[Scope, int]:
    """How often a command of each scope runs, if no loop ends early."""
    rounds: dict[Scope, int] = {(): 1}
    for command in commands:
        if command.row.flow.bracket == "open":
            body = *command.scope, command.attributes["loop"]
            rounds[body] = rounds[command.scope] * command.attributes["rounds"]
    return rounds


def _bracket(name: str, side: Literal["open", "exit", "close"]) -> Op:
    count = (), np.dtype(np.int64)
    flow = Flow(can_stop=True, bracket=side)
    return Op(name, None, lambda call: count, None, None, None, lambda c: 0, flow=flow)


# `exit_if` reads its condition, and `end_loop` the view of `until`, if there is one.
register(_bracket("loop", "open"), _bracket("exit_if", "exit"), _bracket("end_loop", "close"))
