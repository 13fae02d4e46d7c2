"""The error for a plan that breaks a rule."""

from collections.abc import Sequence

from scheduler.ir.buffers import Buffer
from scheduler.ir.commands import Command


def describe(commands: Sequence[Command], at: int) -> str:
    """The caller reads the outputs one place after the last command."""
    return f"command {at} ({commands[at].label})" if at < len(commands) else "the end of the run"


def fault(commands: Sequence[Command], at: int, broken_rule: str) -> RuntimeError:
    return RuntimeError(
        f"compile: the plan failed verification: {describe(commands, at)} {broken_rule}. "
        "This is a fault in pykernels, not in your program; please report it"
    )


def unwritten_read(commands: Sequence[Command], at: int, buffer: Buffer) -> RuntimeError:
    return fault(commands, at, f"reads elements of the {buffer.role} {buffer.name} that nothing has written")
