"""`plan.profile`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat

from pykernels._internal import Array
from scheduler.ir import Command
from scheduler.ir.literals import as_integer
from scheduler.ops.bundled import jobs_of
from scheduler.planner.assembly import Assembly
from scheduler.runtime.boundary import run_on
from scheduler.runtime.executor import Executor

_RUNS = 3  # The first also pays for cold caches and fresh pages.


class Profile(list[float]):
    """A list of seconds, one for each of a plan's commands, that prints as a table."""

    def __init__(self, seconds: Iterable[float], commands: Sequence[Command]) -> None:
        super().__init__(seconds)
        self._lines = [f"{each}  # {f'{each.name}; ' if each.name else ''}{each.source}" for each in commands]
        self._ops = [each.op for each in commands]
        self._layers = [(str(each.name or ""), _unnamed(each)) for each in commands]

    def by_layer(self, depth: int | None = None) -> dict[str, float]:
        """The seconds of each layer, with its gradient and its update, in a dict that prints as a table.

        The slowest is first. With `depth=2`, "blocks.0.mlp" counts under "blocks.0". A command that has no
        name counts under its source line.
        """
        if depth is not None and (depth := as_integer("by_layer", "depth", depth)) < 1:
            raise ValueError(f"by_layer: depth is {depth}, but must be at least 1")
        return self._totals(".".join(name.split(".")[:depth]) or other for name, other in self._layers)

    def by_op(self) -> dict[str, float]:
        """The seconds of each op, in a dict that prints as a table. The slowest is first.

        Elementwise ops that were joined count under "fused", or under "staged" if they run as generated code.
        """
        return self._totals(self._ops)

    def _totals(self, keys: Iterable[str]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for key, seconds in zip(keys, self, strict=False):
            totals[key] += seconds
        return _Totals(sorted(totals.items(), key=lambda pair: -pair[1]))

    def __repr__(self) -> str:
        return _table(self, self._lines, range(len(self)))


class _Totals(dict[str, float]):
    def __repr__(self) -> str:
        return _table(self.values(), self, repeat(""))


def _unnamed(command: Command) -> str:
    """The time of one launch cannot be divided among the layers that share it."""
    places = {(job.name, job.source) for job in jobs_of(command)}
    return "(shared launches)" if len(places) > 1 else command.source


def _table(times: Collection[float], lines: Iterable[str], numbers: Iterable[object]) -> str:
    total = sum(times)
    unit, scale, places = ("us", 1e6, 1) if total < 0.1 else ("ms", 1e3, 2)
    rows = [
        f"{number:>4} {seconds * scale:>12,.{places}f} {unit} {seconds / (total or 1):>6.1%}  {line}"
        for number, seconds, line in zip(numbers, times, lines, strict=False)
    ]
    return "\n".join([*rows, f" all {total * scale:>12,.{places}f} {unit}"])


def profile(
    commands: Sequence[Command], assembly: Assembly, executor: Executor, inputs: Mapping[str, Array] | None
) -> Profile:
    """Each command's best of a few runs. In a loop that is its total over the rounds."""
    timed, runs = executor.device.timed(assembly.script), []
    for _ in range(_RUNS):
        trial = executor.dry_run(timed.script)
        run_on(trial, inputs, None, None)
        with executor.device.lock:
            trial.runner.synchronize()
        runs.append(timed.take_seconds())
    best = map(min, zip(*runs, strict=True))
    seconds = [0.0 if command.row.flow.bracket else next(best) for command in commands]
    return Profile(seconds, commands)
