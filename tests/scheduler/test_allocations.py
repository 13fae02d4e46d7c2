import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import ctypes, numpy as np, pykernels as pk, scheduler
from examples import conjugate_gradients, hmm_forward, train_digits

count, rng = ctypes.CDLL(None).allocations, np.random.default_rng(0)
def allocations_in(action):
    for _ in range(3):
        action()
    before = count()
    for _ in range(40):
        action()
    return count() - before

batch = {"images": np.ones((8, 1, 8, 8), "f"), "labels": np.zeros(8, int), "rate": np.zeros((), "f")}
matrix = pk.SparseMatrix(conjugate_gradients.laplacian(70))
found = [allocations_in(lambda: np.empty(1000))]
for program, inputs in (
    (train_digits.training_program(train_digits.initial_weights(rng), batch=8), batch),
    (hmm_forward.forward_program(hmm_forward.random_model(9), 1000), {"symbols": np.zeros(1000, int)}),
    (conjugate_gradients.solver_program(matrix), {"b": np.ones(4900)}),
):
    plan = scheduler.compile(program)
    outputs = scheduler.run(plan, inputs)
    # On a busy machine a worker can miss many runs, and then grows its scratch in several steps.
    found.append(min(allocations_in(lambda: scheduler.run(plan, inputs, outputs=outputs)) for _ in range(2)))
print(found)
"""


def test_a_steady_run_allocates_nothing(tmp_path):
    counter, source = tmp_path / "counter.so", Path(__file__).with_name("count_allocations.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", counter], check=True)
    environment = os.environ | {
        "LD_PRELOAD": str(counter),
        "OMP_NUM_THREADS": "2",
        "PYTHONPATH": ":".join(sys.path),
    }
    printed = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, check=True
    ).stdout
    control, *plans = json.loads(printed)
    assert control >= 40
    assert max(plans) <= 3  # A worker that missed the first runs sets up its scratch in a later one.
