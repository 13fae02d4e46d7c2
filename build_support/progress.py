"""Runs Ninja so that it shows its progress, its warnings and its errors, and nothing else."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence

_STATUS = "building [%f/%t] "
_STATUS_LINE = re.compile(r"building \[(\d+)/(\d+)\] ")
_REPORTS = 5


def run_ninja(command: Sequence[str]) -> None:
    environment = os.environ | {"NINJA_STATUS": _STATUS}
    if sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb":
        status = subprocess.call(command, env=environment)  # There Ninja rewrites one line.
    else:
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True, errors="replace"
        ) as ninja:
            for line in condensed(ninja.stdout or ()):
                print(line, end="", flush=True)
        status = ninja.returncode
    if status:
        raise SystemExit("The build failed. The compiler's messages are above.")


def condensed(lines: Iterable[str]) -> Iterator[str]:
    """Ninja's output, with a few lines in place of its line for each file."""
    reported = -1
    for line in lines:
        if status := _STATUS_LINE.match(line):
            done, total = int(status[1]), int(status[2])
            if _REPORTS * done // total > reported:
                reported = _REPORTS * done // total
                yield f"building: {done} of {total} files\n"
        else:
            yield line
