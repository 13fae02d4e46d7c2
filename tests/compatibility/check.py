"""Today's library on the last release's files and programs. `make test-compatibility` gathers them first."""

import importlib.util
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scheduler
from tests import test_docs
from tests.emulator import counters
from tests.support.arrays import wide

ROOT = Path(__file__).parents[2]
SAVED, PROGRAMS = (ROOT / "build/compatibility" / name for name in ("saved", "programs"))
# The arguments of each example, and what it must print.
EXAMPLES = {
    "conjugate_gradients": ([], r"relative residual: \d\.\de-06"),
    "convert_digits": ([], r"(.* 9[6-9]\.\d+%.*\n){5}"),
    "data_parallel": ([], r"the last loss is 0\.[0-2]"),
    "from_cupy": ([], "agree"),
    "from_pycuda": ([], "agree"),
    "from_torch": ([], "agree"),
    "hmm_forward": ([], r"log-likelihood -2\d{4}\."),
    "pagerank": (["--device", "cpu"], r"settled in \d+ rounds"),
    "train_digits": (["--device", "cpu"], r"held-out accuracy: 9[7-9]"),
}
# What torchrun would set for one process. With port 0 the system picks a free one.
ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def each(folder, pattern):
    paths = sorted(folder.glob(pattern))
    assert paths, "run `make test-compatibility`"
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@each(SAVED, "*.plan")
def test_a_saved_or_pickled_plan_gives_what_it_gave(device, path):
    record = pickle.loads(path.with_suffix(".outcome").read_bytes())
    is_pickled_here = device.device == "cpu"
    for plan in [scheduler.load(path, device.device), *[pickle.loads(record["pickle"])] * is_pickled_here]:
        results = scheduler.run(plan, {name: array.copy() for name, array in record["inputs"].items()})
        for found, expected in zip((results, plan.state), record["outcome"], strict=True):
            assert list(found) == list(expected)
            for name, wanted in expected.items():
                actual = np.asarray(found[name])
                assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), name
                largest = np.abs(np.nan_to_num(wide(wanted), posinf=0, neginf=0)).max(initial=0)
                error = record["tolerance"] * max(largest, 0.01)
                np.testing.assert_allclose(wide(actual), wide(wanted), rtol=0, atol=error, err_msg=name)


@each(SAVED, "*.matrix")
def test_a_pickled_matrix_is_the_same(path):
    A, dtype, expected = pickle.loads(path.read_bytes())
    assert (A.dtype, A.shape, A.nnz) == (dtype, expected.shape, expected.nnz)
    assert (A.to_scipy() != expected).nnz == 0
    x = np.ones(A.shape[1], np.result_type(expected.dtype, np.float64))
    np.testing.assert_allclose(A @ x, expected.astype(x.dtype) @ x, atol=1e-9)


@each(PROGRAMS, "**/*.md")
def test_the_manuals_code_runs_and_prints_what_was_shown(path, tmp_path, monkeypatch, capsys):
    test_docs.test_the_code_runs_and_prints_what_is_shown(path, tmp_path, monkeypatch, capsys)


@each(PROGRAMS, "examples/*.py")
def test_an_example_runs(path):
    if path.stem == "from_cupy" and (counters.is_emulated() or not importlib.util.find_spec("cupy")):
        pytest.skip("needs CuPy and a real GPU")
    if path.stem == "from_pycuda":
        pytest.importorskip("pycuda")
    arguments, pattern = EXAMPLES[path.stem]
    # The release's folder comes first, so that one example imports the other as it then was.
    settings = ALONE | {"PYTHONPATH": f"{PROGRAMS}{os.pathsep}{ROOT}", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, path, *arguments], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search(pattern, done.stdout), done.stdout
