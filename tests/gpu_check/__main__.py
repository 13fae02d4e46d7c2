"""Builds, tests and times the CUDA back end. Results go to $OUT, or else to build/gpu-check, as they come."""

import argparse
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from tests.gpu_check.packages import hiding_the_rest
from tests.gpu_check.runner import ROOT, Checker, Step
from tests.gpu_check.steps import BUILD, stages

IS_REHEARSAL = "PYKERNELS_EMULATOR_ARCH" in os.environ
SLOWDOWN = 20 if IS_REHEARSAL else 1  # The emulator's limits are this much longer.
TOTAL_SECONDS = 570  # It then ends within a job of ten minutes.


def _parse() -> tuple[list[list[Step]], float]:
    everything = stages(IS_REHEARSAL)
    names = [BUILD.name, *(step.name for stage in everything for step in stage)]
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu_check",
        description=__doc__,
        epilog="\n  ".join(["steps:", *names]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("steps", nargs="*", default=["*"], help="names, or patterns such as 'hopper-*'")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS * SLOWDOWN, help="for all the steps")
    options = parser.parse_args()
    for pattern in options.steps:
        if not any(fnmatchcase(name, pattern) for name in names):
            parser.error(f"no step is called {pattern!r}. The steps: {' '.join(names)}")
    chosen = [
        [
            step._replace(seconds=step.seconds * SLOWDOWN)
            for step in stage
            if any(fnmatchcase(step.name, pattern) for pattern in options.steps)
        ]
        for stage in everything
    ]
    return list(filter(None, chosen)), options.seconds


def main() -> int:
    chosen, seconds = _parse()
    folder = Path(os.environ.get("OUT") or ROOT / "build/gpu-check").resolve()
    checker = Checker(folder, seconds, hiding_the_rest() if IS_REHEARSAL else None)
    checker.run_stage([BUILD])
    for steps in chosen if checker.has_passed() else ():
        checker.run_stage(steps)
    print(f"\nThe full output is in {folder / 'log.txt'}.\n\n{checker.table()}\n")
    if IS_REHEARSAL:
        print("This was a rehearsal on the emulator, so its times mean nothing.")
    else:
        print(checker.figures())
    return int(not checker.has_passed())


if __name__ == "__main__":
    sys.exit(main())
