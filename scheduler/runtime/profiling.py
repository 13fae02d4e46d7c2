"""`plan.profile`."""

from collections.abc import Iterable, Mapping, Sequence

from pykernels._internal import Array
from scheduler.ir import Command
from scheduler.planner.assembly import Assembly
from scheduler.runtime.boundary import run_on
from scheduler.runtime.executor import Executor

_RUNS = 3  # The first also pays for cold caches and fresh pages.


class Profile(list[float]):
    """Seconds, one for each of a plan's commands."""

    def __init__(self, seconds: Iterable[float], lines: Sequence[str]) -> None:
        super().__init__(seconds)
        self._lines = lines

    def __repr__(self) -> str:
        total = sum(self)
        rows = [
            f"{at:>4} {seconds * 1e6:>12,.1f} us {seconds / (total or 1):>6.1%}  {line}"
            for at, (seconds, line) in enumerate(zip(self, self._lines, strict=False))
        ]
        return "\n".join([*rows, f" all {total * 1e6:>12,.1f} us"])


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
    return Profile(seconds, [f"{command}  # {command.source}" for command in commands])
