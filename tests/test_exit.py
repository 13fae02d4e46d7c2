"""A program may end while its daemon threads are anywhere in the library."""

import subprocess
import sys
from pathlib import Path

import pytest

# Each job is repeated on a thread of its own. The last object to be destroyed releases the GIL for a while,
# so that every thread asks for it after Python has begun to finalize.
SCRIPT = """
import atexit, sys, threading, time
atexit.register(lambda: [each() for each in handlers])  # It runs after those of pykernels.
import numpy as np, scipy.sparse, pykernels as pk, scheduler

device, handlers = sys.argv[1], []
put = (lambda array: array) if device == "cpu" else pk.to_device
pk.set_num_threads(2)
a = put(np.ones((200, 200) if device == "cpu" else (8, 8)))
rows = scipy.sparse.diags_array([1.0, 2, 3], offsets=[-1, 0, 1], shape=(300, 300)).tocsr()
small, x = np.eye(4), put(np.ones(4))

def program(rounds):
    p = scheduler.Program()
    state = p.state("state", np.ones(4))
    with p.loop(rounds):
        state[...] = np.tanh(state + p.input("x", 4, "float64"))
    p.output("y", state)
    return p

short, endless = (scheduler.compile(program(rounds), device) for rounds in (3, 2**60))
inside = threading.Semaphore(0)

def stay():
    inside.release()
    while True:
        time.sleep(0.001)

class Number:
    __index__ = lambda self: stay()

class Exporter:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__
    def __dlpack__(self, **keywords):
        where = self.__dlpack_device__()
        return pk._native.make_capsule(Doomed(), 0, where, small.dtype, (0, 0), (8, 8), False)

class Doomed:
    __del__ = lambda self: stay()

JOBS = {
    "kernels": [
        lambda: pk.matmul(a, a),
        lambda: np.asarray(pk.matmul(put(small), put(small))),
        lambda: scheduler.run(short, {"x": x}),
        lambda: scheduler.run(short, {"x": np.ones(8)[::2]}),
        lambda: short.synchronize(),
        lambda: pk.SparseMatrix(rows, device=device).to_scipy(),
        lambda: scheduler.pack([(i, i + 9, 1 + i * 7 % 13) for i in range(50)]),
        lambda: pk.matmul(a, a, alpha=Number()),
        lambda: pk.matmul(Exporter(a), put(np.ones((0, 0)))),
        lambda: (inside.release(), scheduler.run(endless, {"x": x})),  # On a GPU, the others wait for it.
    ],
    "compilers": [
        lambda: scheduler.compile(program(10**6), device),
        lambda: pk.SparseMatrix(rows, device=device, specialize=True),
        lambda: pk.SparseMatrix(small, device=device, specialize=True) @ x,
    ],
}[sys.argv[2]]

class Last:
    def __init__(self):
        self.matrix = pk.SparseMatrix(small, device=device, specialize=True)
    def __del__(self, sleep=time.sleep, write=sys.stdout.write):
        sleep(0.1)
        write("finalized")

sys.modules["last"] = type(sys)("last")
sys.modules["last"].last = Last()

def repeat(job):
    job()
    inside.release()
    while True:
        job()

for job in JOBS:
    threading.Thread(target=repeat, args=(job,), daemon=True).start()
    inside.acquire()

def compile_on_another_thread():
    asked.set()
    helper.join()

asked = threading.Event()
helper = threading.Thread(target=lambda: (asked.wait(), pk.SparseMatrix(small, specialize=True)), daemon=True)
helper.start()
handlers.append(compile_on_another_thread)

sys.exit(int(sys.argv[3]))
"""


@pytest.mark.parametrize(("jobs", "status"), [("kernels", 0), ("compilers", 3)])
def test_the_exit_status_is_the_programs_own(device, jobs, status):
    command = [sys.executable, "-c", SCRIPT, device.device, jobs, str(status)]
    options = {"cwd": Path(__file__).parents[1], "timeout": 300}
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert (done.returncode, done.stdout, done.stderr) == (status, "finalized", "")


def test_the_bindings_have_one_way_to_the_gil():
    sources = list((Path(__file__).parents[1] / "csrc/bindings").rglob("*.cpp"))
    assert sources
    assert [path.name for path in sources if "gil_scoped_" in path.read_text()] == []
