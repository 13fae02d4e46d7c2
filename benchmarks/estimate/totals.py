"""Sums of estimates, by family of kernels or by op."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from benchmarks.estimate.bounds import CommandEstimate, KernelEstimate

WARP = 32


@dataclass
class Total:
    launches: int = 0
    instructions: int = 0
    bytes_requested: int = 0
    bytes_moved: int = 0
    elements: int = 0
    roofline: float = 0
    limits: Counter[str] = field(default_factory=Counter)  # The seconds, by what limits each launch.

    @property
    def seconds(self) -> float:
        return sum(self.limits.values())

    @property
    def instructions_per_element(self) -> float:
        """A thread's, with idle lanes counted."""
        return WARP * self.instructions / self.elements


def totals(
    commands: Iterable[CommandEstimate], group: Callable[[CommandEstimate, KernelEstimate], str]
) -> dict[str, Total]:
    """The slowest first. A command's roofline goes to its main kernel's group, so helpers have none."""
    groups: dict[str, Total] = defaultdict(Total)
    for command in commands:
        names = [group(command, kernel) for kernel in command.kernels]
        for name in set(names):
            groups[name].elements += command.elements
            groups[name].roofline += command.roofline if name == names[0] else 0
        for name, kernel in zip(names, command.kernels, strict=True):
            groups[name].launches += kernel.launches
            groups[name].instructions += kernel.instructions
            groups[name].bytes_requested += kernel.bytes_requested
            groups[name].bytes_moved += kernel.bytes_moved
            groups[name].limits[kernel.limit] += kernel.seconds
    return dict(sorted(groups.items(), key=lambda item: -item[1].seconds))


def by_family(commands: Iterable[CommandEstimate]) -> dict[str, Total]:
    return totals(commands, lambda command, kernel: kernel.family)


def by_op(commands: Iterable[CommandEstimate]) -> dict[str, Total]:
    return totals(commands, lambda command, kernel: command.op)


def overall(commands: Iterable[CommandEstimate]) -> Total:
    return totals(commands, lambda command, kernel: "all")["all"]
