import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import pykernels as pk

PRELUDE = "import os, time, numpy as np, pykernels as pk\na = np.ones((300, 300))\n"


def output_of(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=120)
    return (done.stdout + done.stderr).strip()


def test_calls_from_many_threads_give_the_same_bits():
    a = np.random.default_rng(0).standard_normal((200, 700), np.float32)
    expected = pk.matmul(a, a.T)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: np.array_equal(pk.matmul(a, a.T), expected), range(100)))


def test_a_forked_child_works_even_if_the_parent_was_in_a_call():
    code = """
    import threading
    pk.set_num_threads(2)
    threading.Thread(target=lambda: [pk.matmul(a, a) for _ in range(500)]).start()
    for _ in range(10):
        if not (child := os.fork()):
            os._exit(7 if (pk.matmul(a, a) == 300).all() else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="")
    """
    assert output_of(code) == "7" * 10


def test_idle_workers_go_to_sleep():
    code = """
    tasks = lambda: set(os.listdir("/proc/self/task"))
    before = tasks()
    pk.set_num_threads(3)
    pk.matmul(a, a)
    states = lambda: [open(f"/proc/self/task/{task}/stat").read().split()[2] for task in tasks() - before]
    while set(states()) != {"S"}:
        time.sleep(0.05)
    print(states())
    """
    assert output_of(code) == "['S', 'S']"


def test_the_default_follows_affinity_and_omp_num_threads():
    assert output_of("print(pk.get_num_threads())", OMP_NUM_THREADS="5") == "5"
    one_core = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(pk.get_num_threads())"
    assert output_of(one_core) == "1"


def test_a_quota_bounds_only_the_default():
    code = """
    import importlib
    pk._quota.cores_in_quota = lambda: 1
    importlib.reload(pk._machine)
    print(pk.get_num_threads())
    """
    assert output_of(code) == "1"
    assert output_of(code, OMP_NUM_THREADS="3") == "3"


CORES = sorted(os.sched_getaffinity(0))
# Importing PyTorch loads this, which is what binds the thread. Loading it alone is much quicker.
OPENMP = next(Path(find_spec("torch").origin).parent.glob("lib/libgomp*.so*"), "libgomp.so.1")


def threads_and_their_cores(before, after, **variables):
    code = f"""
    import ctypes
    pk._native.limit_default_threads(1024)
    openmp = lambda: ctypes.CDLL("{OPENMP}")
    {before}
    print(len(os.sched_getaffinity(0)), pk.get_num_threads())
    tasks = set(os.listdir("/proc/self/task"))
    pk.set_num_threads(pk.get_num_threads() + 1)  # With more threads than cores, none is moved.
    pk.matmul(a, a)
    {after}
    workers = set(os.listdir("/proc/self/task")) - tasks
    print(*{{tuple(sorted(os.sched_getaffinity(int(each)))) for each in workers}})
    """
    return output_of(code, **variables).splitlines()


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    "setting",
    [{"OMP_PROC_BIND": "close"}, {"OMP_PLACES": "threads"}, {"GOMP_CPU_AFFINITY": " ".join(map(str, CORES))}],
)
def test_openmp_binds_the_main_thread_and_not_our_workers(setting):
    held, workers = threads_and_their_cores("openmp()", "", **setting)
    assert int(held.split()[0]) < len(CORES)
    assert (held.split()[1], workers) == (str(len(CORES)), str(tuple(CORES)))


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_the_users_own_affinity_holds_beside_openmp():
    first, last = (f"os.sched_setaffinity(0, [{core}])" for core in (CORES[0], CORES[-1]))
    for before, core in ((f"{first}; openmp()", CORES[0]), (f"openmp(); {last}", CORES[-1])):
        assert threads_and_their_cores(before, "", OMP_PROC_BIND="close") == ["1 1", f"({core},)"]
    assert threads_and_their_cores("", "openmp()", OMP_PROC_BIND="close")[1] == str(tuple(CORES))


def test_the_instruction_set_can_be_chosen():
    code = "pk.matmul(a, a); print(pk._native.current_isa())"
    assert output_of(code, PYKERNELS_ISA="generic") == "generic"
    assert "PYKERNELS_ISA" in output_of(code, PYKERNELS_ISA="mmx").splitlines()[-1]


@pytest.mark.parametrize("count", [0, -1, 10**9])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(ValueError, match=str(count)):
        pk.set_num_threads(count)


def test_threadpoolctl_sees_the_pool_and_limits_it():
    code = """
    import threadpoolctl
    pools = threadpoolctl.threadpool_info()
    print([each["num_threads"] for each in pools if each["user_api"] == "pykernels"])
    workers = lambda: [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    with threadpoolctl.threadpool_limits(1):
        pk.matmul(a, a)
        print(pk.get_num_threads(), workers().count("pykernels\\n"))
    print(pk.get_num_threads())
    """
    assert output_of(code, OMP_NUM_THREADS="3").splitlines() == ["[3]", "1 0", "3"]


def test_the_pool_has_no_data_race(tmp_path):
    root, program = Path(__file__).parents[2], tmp_path / "pool_races"
    sources = ["tests/builds/pool_races.cpp", "csrc/cpu/thread_pool.cpp", "csrc/cpu/cores.cpp"]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    options = {"cwd": root, "env": environment, "check": True}
    subprocess.run(
        ["c++", "-std=c++17", "-O1", "-g1", "-fsanitize=thread", "-Icsrc", *sources, "-o", program], **options
    )
    # Older sanitizers cannot start where addresses are widely randomised.
    fixed = ["setarch", platform.machine(), "-R"]
    subprocess.run([*fixed * (subprocess.call([*fixed, "true"]) == 0), program], timeout=300, **options)
