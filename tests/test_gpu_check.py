import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from pykernels import _native
from tests.gpu_check import build
from tests.gpu_check.figures import figures_table
from tests.gpu_check.packages import hiding_the_rest
from tests.gpu_check.runner import ROOT, Checker, Step
from tests.gpu_check.steps import PYTEST, stages
from tests.support import gpu
from tests.support.arrays import SCALE
from tests.support.spoiling import FIRST_HOPPER_KERNEL, HOPPER_FAULTS, run_python, spoiled_copy

needs_cuda = pytest.mark.skipif(_native.CUDA_VERSION is None, reason="built without CUDA")
STEPS = [step for stage in stages() for step in stage]
REPORTS_A_CASE = """
import json, os
with open(os.environ["PYKERNELS_GATE_RESULTS"], "a") as file:
    print(json.dumps({"gate": "spmv", "case": "5x5", "ratio": 1.1, "seconds": {"pykernels": 1}}), file=file)
"""


def test_it_goes_on_after_a_crash_or_a_hang_and_writes_as_it_goes(tmp_path):
    checker = Checker(tmp_path, 600)
    for name, seconds, code in (
        ("crash", 300, "print('dying'); import os; os.abort()"),
        ("hang", 1.5, "import threading; threading.Event().wait()"),
        ("gate", 300, REPORTS_A_CASE),
    ):
        checker.run_stage([Step(name, seconds, (sys.executable, "-c", code))])
        assert name in (tmp_path / "summary.txt").read_text()
    checker.run_stage([Step("tool", 300, ("no-such-tool",))])
    assert [result.verdict for result in checker.results] == ["FAILED", "TIMED OUT", "ok", "MISSING"]
    assert "dying" in (tmp_path / "log.txt").read_text()
    assert "| spmv | 1, unfinished | 1.10 |" in (tmp_path / "figures.md").read_text()


def test_it_starts_nothing_after_its_deadline(tmp_path):
    checker = Checker(tmp_path, 0)
    checker.run_stage([Step("late", 300, (sys.executable, "-c", ""))])
    assert checker.results[0].verdict == "NO TIME"
    assert not checker.has_passed()


@pytest.mark.parametrize(
    ("budget", "progress", "passes"), [(0, "", True), (9, "..", True), (9, ".F.", False)]
)
def test_a_gate_without_a_target_may_run_out_of_time_but_not_be_wrong(tmp_path, budget, progress, passes):
    checker = Checker(tmp_path, budget)
    checker.run_stage([Step("spare", 1.5, ("sh", "-c", f"printf '{progress}'; sleep 600"), is_optional=True)])
    assert checker.has_passed() == passes


def test_steps_set_the_hopper_variable_and_share_the_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("PYKERNELS_HOPPER", "1")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8))
    checker, show = Checker(tmp_path, 600), ("sh", "-c", "echo [$PYKERNELS_HOPPER] $OMP_NUM_THREADS")
    checker.run_stage([Step("alone", 300, show)])
    checker.run_stage([Step("one of four", 300, show, hopper="0")] * 4)
    assert [result.detail for result in checker.results] == ["[] 8", *["[0] 2"] * 4]


def test_the_order_is_that_of_value_and_only_their_own_steps_force_the_hopper_kernels():
    assert [step.name for step in STEPS[:4]] == ["selftest", "hopper-selftest", "time-first", "time-resnet"]
    assert all(step.name.startswith("hopper-") for step in STEPS if step.hopper == "1")
    assert all(len(stage) == 1 for stage in stages() if any(step.name.startswith("time-") for step in stage))
    assert len({step.name for step in STEPS}) == len(STEPS)


def test_the_table_marks_a_missed_target_and_passes_over_half_a_line():
    records = [
        {"machine": "H100"},
        *({"gate": "g", "case": f"c{r}", "ratio": r, "seconds": {"pykernels": r / 1e3}} for r in (2, 0.125)),
        {"gate": "g", "mean": 0.5, "target": 0.9, "floor": 0.4},
    ]
    lines = figures_table("".join(f"{json.dumps(each)}\n" for each in records) + '{"gate": "g').splitlines()
    assert lines[0] == "H100"
    assert lines[-1] == "| g | 2 | **0.50** | 0.12 (c0.125: 125.0 µs) | 2.00 (c2: 2,000.0 µs) | 0.9 | 0.4 |"


def test_it_builds_again_only_when_a_source_or_the_module_has_changed(tmp_path):
    for folder in ("csrc", "pykernels"):
        (tmp_path / folder).mkdir()
    (tmp_path / "setup.py").write_text(f"open({str(build.MODULE)!r}, 'w').write('module')")
    (source := tmp_path / "csrc/kernel.cu").write_text("first")
    changes = [
        lambda: None,
        source.touch,
        lambda: source.write_text("second"),
        (tmp_path / build.MODULE).unlink,
    ]
    assert [(change(), build.build(tmp_path))[1] for change in changes] == [
        "built",
        "already built",
        "built",
        "built",
    ]


def test_an_unknown_step_is_refused_with_the_list():
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu_check", "matmul"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert re.search("no step is called 'matmul'.* time-matmul", done.stderr)


@needs_cuda
def test_the_steps_hold_every_gpu_test_and_gate_and_need_only_the_listed_packages(pytestconfig):
    def collected(*arguments, **settings):
        command = [*PYTEST, "--collect-only", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return {line for line in done.stdout.splitlines() if "::" in line}

    hiding = hiding_the_rest()
    assert subprocess.run([sys.executable, "-c", "import xdist"], env=os.environ | hiding).returncode
    words = {word for step in STEPS for word in step.command}
    tests, gates = (sorted(w for w in words if w.startswith(folder)) for folder in ("tests/", "benchmarks/"))
    outermost = [path for path in tests if not any(path.startswith(f"{other}/") for other in tests)]
    has_all = (
        pytestconfig.args_source == pytest.Config.ArgsSource.TESTPATHS and not pytestconfig.option.ignore
    )
    every_test = gpu.COLLECTED if has_all else collected("-m", "gpu", "tests")
    assert collected("-m", "gpu", *outermost, **hiding) == {
        test for test in every_test if not test.startswith("tests/estimate/")
    }
    assert collected(*gates, **hiding) == collected("benchmarks/gpu")


@needs_cuda
@pytest.mark.parametrize("fault", [*HOPPER_FAULTS][:SCALE])  # test_hopper_trust.py always plants each.
def test_a_planted_fault_in_a_hopper_kernel_costs_only_its_own_step(tmp_path, fault):
    parts = ("pykernels", "scheduler", "tests", "benchmarks", "examples", "build_support")
    folder = spoiled_copy(tmp_path / "project", {FIRST_HOPPER_KERNEL: HOPPER_FAULTS[fault]}, parts)
    shutil.copy(ROOT / "pyproject.toml", folder)
    (folder / "setup.py").write_text("")  # The spoiled module stays.
    done = run_python(folder, tmp_path, "-m", "tests.gpu_check", "hopper-selftest", "time-first", "libraries")
    verdicts = dict(re.findall(r"^([\w-]+): (.*)", done.stdout, re.MULTILINE))
    assert done.returncode == 1
    assert verdicts == {"build": "ok", "hopper-selftest": "FAILED", "time-first": "ok", "libraries": "ok"}
    figures = (folder / "build/gpu-check/figures.md").read_text()
    assert ("Hopper kernels off" in figures, figures.count("| first figure")) == (True, 3)
