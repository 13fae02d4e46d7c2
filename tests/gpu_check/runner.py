"""Runs each step in a process of its own with a time limit, so that a fault or hang costs only that step."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.gpu_check.figures import figures_table

ROOT = Path(__file__).parents[2]
MOST_PROCESSES = 10  # Each has a context, and the card runs one context at a time.
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Step(NamedTuple):
    name: str
    seconds: float
    command: Sequence[str]
    is_optional: bool = False  # It takes the time that is left, and running out is no failure.
    hopper: str = ""  # PYKERNELS_HOPPER.


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    detail: str


def _shows_failure(output: str) -> bool:
    """In the line of pytest's progress, which is all that an unfinished run has printed."""
    return bool(re.search(r"^[.s]*[FE][.sFE]*( +\[ *\d+%\])?$", output, re.MULTILINE))


class Checker:
    """It writes its files to `folder` as results come."""

    def __init__(self, folder: Path, seconds: float, settings: Mapping[str, str] | None = None) -> None:
        self.results: list[Result] = []
        self._folder, self._deadline, self._lock = folder, time.monotonic() + seconds, threading.Lock()
        self._settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "PYKERNELS_NEEDS_GPU": "1",
            "PYKERNELS_GATE_RESULTS": str(folder / "gates.jsonl"),
            **(settings or {}),
        }
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("log.txt", "gates.jsonl", "summary.txt", "figures.md"):
            (folder / name).write_text("")

    def run_stage(self, steps: Sequence[Step]) -> None:
        """The steps run together, and share the cores."""
        cores = len(os.sched_getaffinity(0))
        processes = min(len(steps), cores, MOST_PROCESSES)
        with ThreadPoolExecutor(processes) as pool:
            list(pool.map(lambda step: self._run(step, cores // processes), steps))

    def has_passed(self) -> bool:
        return all(result.verdict in ("ok", "cut short") for result in self.results)

    def table(self) -> str:
        return "\n".join(f"{r.name:<28}{r.verdict:<11}{r.seconds:>4.0f} s  {r.detail}" for r in self.results)

    def figures(self) -> str:
        return figures_table((self._folder / "gates.jsonl").read_text())

    def _run(self, step: Step, threads: int) -> None:
        start = time.monotonic()
        verdict, output = self._execute(step, min(step.seconds, self._deadline - start), threads)
        if step.is_optional and verdict in ("TIMED OUT", "NO TIME") and not _shows_failure(output):
            verdict = "cut short"
        last_line = re.sub(r" in [\d.]+s.*", "", (output.strip().splitlines() or [""])[-1])
        with self._lock:
            self.results.append(Result(step.name, verdict, time.monotonic() - start, last_line[:70]))
            with open(self._folder / "log.txt", "a") as log:
                print(f"===== {step.name}: {verdict}\n{output}", file=log)
            (self._folder / "summary.txt").write_text(self.table() + "\n")
            (self._folder / "figures.md").write_text(self.figures())
            print(f"{step.name}: {verdict}", flush=True)

    def _execute(self, step: Step, seconds: float, threads: int) -> tuple[str, str]:
        if seconds < 1:
            return "NO TIME", ""
        if not shutil.which(step.command[0]):
            return "MISSING", f"{step.command[0]} is not installed"
        settings = self._settings | dict.fromkeys(THREAD_LIMITS, str(threads))
        # A pipe would stay open for as long as any of the step's children lived.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=os.environ | settings | {"PYKERNELS_HOPPER": step.hopper},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                verdict = "FAILED" if process.wait(seconds) else "ok"
            except subprocess.TimeoutExpired:
                verdict = "TIMED OUT"
            finally:
                # It is not waited for, since one that is stuck in the driver may never end.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return verdict, output.read()
