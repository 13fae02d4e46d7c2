"""`make gpu-check`: builds, tests and times the CUDA back end, on a machine with a GPU and no network.

Each step is a process of its own with a time limit, so that a fault or a hang costs only that step. Results
go to $OUT, or else to build/gpu-check, as they come.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 465
IS_REHEARSAL = "PYKERNELS_EMULATOR_ARCH" in os.environ
PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")


class Step(NamedTuple):
    name: str
    seconds: float
    command: Sequence[str]
    is_optional: bool = False  # It takes the time that is left, and running out is no failure.


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    detail: str


def _sanitizer() -> str:
    homes = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    folders = os.pathsep.join([os.environ["PATH"], *(f"{home}/bin" for home in homes if home)])
    return shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer"


def stages() -> list[list[Step]]:
    """The steps of one stage run together. Timings have the card to themselves."""

    def tests(name: str, *arguments: str) -> Step:
        return Step(f"tests: {name}", 120, (*PYTEST, "-m", "gpu", *arguments))

    def sanitizer(tool: str) -> Step:
        options = ("--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no")
        cases = ("tests/cuda/test_kernels.py", "-k", "test_small_case")
        return Step(f"sanitizer: {tool}", 120, (_sanitizer(), *options, *PYTEST, *cases))

    def gates(name: str, seconds: float, chosen: str, has_targets: bool = True) -> list[Step]:
        command = (*PYTEST, "benchmarks/gpu", "--benchmark-quiet", "-k", chosen)
        return [Step(f"gates: {name}", seconds, command, is_optional=not has_targets)]

    own_files = {"cudnn": "test_cudnn.py", "libraries": "test_libraries.py", "processes": "test_processes.py"}
    own_files |= {"Hopper": "test_hopper.py", "tuning": "test_tuning.py"}
    random_programs = "tests/scheduler/test_random_programs.py"
    return [
        [Step("build", 300, (sys.executable, "setup.py", "-q", "build_ext", "--inplace"))],
        [
            Step("info", 30, (sys.executable, "-m", "pykernels", "info")),
            Step("selftest", 120, (sys.executable, "-m", "pykernels", "selftest")),
            tests("kernels", "tests/cuda", *(f"--ignore=tests/cuda/{file}" for file in own_files.values())),
            *(tests(name, f"tests/cuda/{file}") for name, file in own_files.items()),
            tests("eager calls", "tests/pykernels"),
            tests("plans", "tests/scheduler", "tests/test_examples.py", f"--ignore={random_programs}"),
            tests("random programs", random_programs),
            *map(sanitizer, () if IS_REHEARSAL else ("memcheck", "racecheck", "synccheck")),
        ],
        # Those with targets go first, in case time runs out.
        gates("matmul", 50, "matmul and (bfloat16 or float32 or few_rows)"),
        gates("data gradient", 70, "conv2d_backward_data"),
        gates("spmv, calls and plans", 50, "spmv or call or digits"),
        gates("ResNet-50", 100, "resnet or addto"),
        gates("other convolutions", 120, "test_convolution and not conv2d_backward_data", has_targets=False),
        gates("other types", 50, "matmul and not (bfloat16 or float32 or few_rows)", has_targets=False),
    ]


def _shows_failure(output: str) -> bool:
    """In the line of pytest's progress, which is all that an unfinished run has printed."""
    return bool(re.search(r"^[.s]*[FE][.sFE]*$", output, re.MULTILINE))


class Checker:
    def __init__(self, folder: Path, seconds: float) -> None:
        self.results: list[Result] = []
        self._folder, self._deadline, self._lock = folder, time.monotonic() + seconds, threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("log.txt", "gates.jsonl", "summary.txt"):
            (folder / name).write_text("")

    def run_stage(self, steps: Sequence[Step]) -> None:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(self._run, steps))

    def has_passed(self) -> bool:
        return all(result.verdict in ("ok", "cut short") for result in self.results)

    def table(self) -> str:
        rows = [(r.name, r.verdict, f"{r.seconds:.0f} s", r.detail) for r in self.results]
        for gate in map(json.loads, (self._folder / "gates.jsonl").read_text().splitlines()):
            if "mean" in gate:
                verdict = (
                    "measured"
                    if gate["target"] is None
                    else "ok"
                    if gate["mean"] >= gate["target"]
                    else "SHORT"
                )
                target = f" (target {gate['target']})" if gate["target"] else ""
                rows.append(
                    (
                        f"  {gate['gate']}",
                        verdict,
                        "",
                        f"{gate['mean']:.2f} of the fastest peer's speed{target}",
                    )
                )
        return "\n".join(
            f"{name:<44}{verdict:<11}{seconds:>6}  {detail}" for name, verdict, seconds, detail in rows
        )

    def _run(self, step: Step) -> None:
        start = time.monotonic()
        verdict, output = self._execute(step, min(step.seconds, self._deadline - start))
        if step.is_optional and verdict in ("TIMED OUT", "NO TIME") and not _shows_failure(output):
            verdict = "cut short"
        last_line = re.sub(r" in [\d.]+s.*", "", (output.strip().splitlines() or [""])[-1])
        with self._lock:
            self.results.append(Result(step.name, verdict, time.monotonic() - start, last_line[:70]))
            with open(self._folder / "log.txt", "a") as log:
                print(f"===== {step.name}: {verdict}\n{output}", file=log)
            (self._folder / "summary.txt").write_text(self.table() + "\n")
            print(f"{step.name}: {verdict}", flush=True)

    def _execute(self, step: Step, seconds: float) -> tuple[str, str]:
        if seconds < 1:
            return "NO TIME", ""
        if not shutil.which(step.command[0]):
            return "MISSING", f"{step.command[0]} is not installed"
        settings = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "PYKERNELS_NEEDS_GPU": "1"}
        settings["PYKERNELS_HOPPER"] = "1"  # A pass is what makes them the default. Other cards ignore it.
        settings["PYKERNELS_GATE_RESULTS"] = str(self._folder / "gates.jsonl")
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        try:
            output, _ = process.communicate(timeout=seconds)
            return "FAILED" if process.returncode else "ok", output
        except subprocess.TimeoutExpired as expired:
            return "TIMED OUT", (expired.output or b"").decode(errors="replace")
        finally:
            with suppress(
                ProcessLookupError
            ):  # Not waited for: one that is stuck in the driver may never end.
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    folder = Path(os.environ.get("OUT") or ROOT / "build/gpu-check").resolve()
    checker = Checker(folder, TOTAL_SECONDS)
    for steps in stages():
        checker.run_stage(steps)
        if checker.results[0].verdict != "ok":
            break  # Nothing was built.
    if IS_REHEARSAL:
        print("\nThis was a rehearsal on the emulator, so nothing was timed, and the sanitizer was left out.")
    print(f"\nThe full output is in {folder / 'log.txt'}.\n\n{checker.table()}")
    return int(not checker.has_passed())


if __name__ == "__main__":
    sys.exit(main())
