"""The Hopper kernels are the default only once they have passed their check. Each case is a new process."""

import json
import textwrap

import pytest

from pykernels import _native
from tests.support.spoiling import (
    FIRST_HOPPER_KERNEL,
    HOPPER_FAULTS,
    ROOT,
    run_python,
    spoiled_copy,
    start_python,
)

pytestmark = pytest.mark.skipif(_native.CUDA_VERSION is None, reason="built without CUDA")
PRELUDE = f"""
import json, os, sys, threading, warnings
import numpy as np, pykernels as pk
from pykernels import _native, _selftest
A, B = np.random.default_rng(0).integers(-2, 3, (2, 128, 128)).astype("bfloat16")
RIGHT = (A.astype(float) @ B.astype(float).T).astype(A.dtype)
checks, first_fault, warned = [], _selftest.first_fault, []
_selftest.first_fault = lambda *arguments: checks.append(1) or first_fault(*arguments)
warnings.simplefilter("always")
warnings.showwarning = lambda message, *rest: warned.append(str(message))
context = _native.context_for_device(int(os.environ.get("DEVICE", 0)))
context.prefer_kernel("{FIRST_HOPPER_KERNEL}")
a, b, out = (pk.to_device(each, f"cuda:{{context.device}}") for each in (A, B.T, A))
def multiply():
    assert (pk.matmul(a, b).numpy() == RIGHT).all()
"""
REPORT = """
used = any(kernel.startswith("hopper") for kernel in context.kernels_used())
print(json.dumps({"checks": len(checks), "used": used, "warnings": warned}))
"""
TWICE = "multiply(); multiply()"
# For tests of when the check runs, rather than of what it finds.
PASSES_AT_ONCE = "first_fault = lambda *arguments: None\n"
CHECKED, RECALLED = ({"checks": checks, "used": True, "warnings": []} for checks in (1, 0))


def program(body):
    return "-c", PRELUDE + textwrap.dedent(body) + REPORT


def outcome(cache, body=TWICE, folder=ROOT, **settings):
    done = run_python(folder, cache, *program(body), **settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def info(cache, folder=ROOT, **settings):
    lines = run_python(folder, cache, "-m", "pykernels", "info", **settings).stdout.splitlines()
    (line,) = (line for line in lines if line.startswith("Hopper kernels"))
    return line.removeprefix("Hopper kernels").strip()


def test_the_check_runs_once_even_during_a_capture_and_beside_a_users_own_scheduler(tmp_path):
    (tmp_path / "scheduler.py").write_text("raise SystemExit('this is the user\\'s own')")
    assert info(tmp_path).startswith("not checked yet")
    captured = f"""
        from tests.support import gpu
        sys.path.insert(0, {str(tmp_path)!r})
        stream = gpu.new_stream()
        with gpu.captured(stream) as replay:
            pk.matmul(a, b, out, stream=stream)
        replay()
        assert (out.numpy() == RIGHT).all()
    """
    assert outcome(tmp_path, captured) == CHECKED
    assert outcome(tmp_path) == RECALLED
    assert info(tmp_path) == "on, since they passed their check"


@pytest.mark.parametrize("fault", HOPPER_FAULTS)
def test_a_planted_fault_leaves_right_results_and_one_warning(tmp_path, fault):
    folder = spoiled_copy(tmp_path / "project", {FIRST_HOPPER_KERNEL: HOPPER_FAULTS[fault]})
    for checks in (1, 0):
        found = outcome(tmp_path, folder=folder)
        (warning,) = found["warnings"]
        assert (found["checks"], found["used"]) == (checks, False)
        assert f"{FIRST_HOPPER_KERNEL} failed its check" in warning
        assert "report this, with what `python -m pykernels selftest` prints" in warning
    assert info(tmp_path, folder).startswith(f"off, since {FIRST_HOPPER_KERNEL} failed")
    assert outcome(tmp_path, folder=folder, PYKERNELS_HOPPER="0") == RECALLED | {"used": False}
    assert run_python(folder, tmp_path, *program(TWICE), PYKERNELS_HOPPER="1").returncode != 0


def test_a_hang_that_no_driver_notices_is_ended_and_remembered(tmp_path):
    hangs = """
        _selftest._CASE_SECONDS["hopper"] = 0.1
        _selftest._WORKER = '''import os, threading
        print('{"starting": "hopper_x", "number": 0}', flush=True); threading.Event().wait()'''
        multiply()
    """
    assert "hopper_x failed its check (it did not finish in 0.1 s)" in outcome(tmp_path, hangs)["warnings"][0]
    assert info(tmp_path).startswith("off, since hopper_x")


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ("sys.executable = '/no/such/python'", "did not start"),
        ("sys.frozen = True", "no Python interpreter"),
        ("os.environ['PYKERNELS_EMULATOR_DEVICES'] = '0'", "finds no GPU"),
        ("os.environ['PYKERNELS_EMULATOR_DRIVER_VERSION'] = '13010'", "the same card, driver and build"),
        (
            """_selftest._WORKER = '''print('{"starting": "x", "number": 0}'); raise MemoryError'''""",
            "MemoryError",
        ),
    ],
)
def test_a_check_that_cannot_run_warns_and_is_not_remembered(tmp_path, obstacle, cause):
    found = outcome(tmp_path, f"{obstacle}\n{TWICE}")
    (warning,) = found["warnings"]
    assert (found["used"], "could not run" in warning, cause in warning) == (False, True, True), warning
    assert info(tmp_path).startswith("not checked yet")


def test_processes_and_threads_that_start_together_share_one_check(tmp_path):
    threads = """
        threads = [threading.Thread(target=multiply) for _ in range(3)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
    """
    processes = [start_python(ROOT, tmp_path, *program(threads)) for _ in range(4)]
    outputs = [process.communicate() for process in processes]
    assert [errors for _, errors in outputs] == [""] * 4
    found = sorted((json.loads(output) for output, _ in outputs), key=lambda each: each["checks"])
    assert found == [RECALLED] * 3 + [CHECKED]


def test_a_home_that_cannot_be_written_costs_each_process_a_check(tmp_path):
    (home := tmp_path / "home").write_text("")  # Permissions would not stop root.
    for _ in range(2):
        assert outcome("", PASSES_AT_ONCE + TWICE, HOME=str(home)) == CHECKED


def test_a_verdict_holds_for_one_card_driver_and_build_and_only_if_it_can_be_read(tmp_path):
    def checks(**settings):
        return outcome(tmp_path / "cache", PASSES_AT_ONCE + TWICE, **settings)["checks"]

    assert [checks(), checks()] == [1, 0]
    (verdict,) = (tmp_path / "cache/pykernels").glob("*.json")
    for damaged in (b"", b"\xff", b"[]", b"{}"):
        verdict.write_bytes(damaged)
        assert checks() == 1
    assert checks(PYKERNELS_EMULATOR_DEVICES="2", DEVICE="1") == 1
    assert checks(PYKERNELS_EMULATOR_DRIVER_VERSION="13010") == 1
    assert checks(folder=spoiled_copy(tmp_path / "rebuilt", {})) == 1


def test_work_that_needs_no_hopper_kernel_runs_no_check(tmp_path):
    wide = "x = pk.to_device(A.astype(np.float32)); pk.matmul(x, x).numpy()"
    assert outcome(tmp_path, wide) == RECALLED | {"used": False}


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_variable_overrides_the_check(tmp_path, setting):
    assert outcome(tmp_path, PYKERNELS_HOPPER=setting) == RECALLED | {"used": setting == "1"}
    assert (
        info(tmp_path, PYKERNELS_HOPPER=setting)
        == f"{'on' if setting == '1' else 'off'} (PYKERNELS_HOPPER={setting})"
    )


def test_info_shows_a_bad_setting(tmp_path):
    assert info(tmp_path, PYKERNELS_HOPPER="true") == "PYKERNELS_HOPPER is 'true', but must be 0 or 1"
