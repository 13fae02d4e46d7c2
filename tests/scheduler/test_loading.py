"""Files that are truncated, damaged, newer or invalid. Each gets a ValueError that says which."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scheduler
from scheduler.storage.loading import from_bytes
from tests.support.plan_files import header, joined, split

WHOLE = Path(__file__).with_name("format_1.plan").read_bytes()
PLAN = {
    "kind": "plan",
    "options": {"optimize": True, "disable": [], "max_inplace_grad_add": 8, "tune": False},
}
ORIGIN = {"phase": "forward", "source": "a.py:1"}
END = {"kind": "end_loop", **ORIGIN}
EXIT = {"kind": "exit_if", "condition": 0, **ORIGIN}


def assert_refused(data, message):
    with pytest.raises(ValueError, match=f"^load: .*{message}"):
        from_bytes(data, "cpu")


def buffer(kind, shape=(), dtype="float64", **fields):
    return {"kind": kind, "name": f"{kind}{shape}{dtype}", "shape": shape, "dtype": dtype, **fields}


def view(*steps):
    return {"kind": "view", "of": 0, "steps": steps}


def command(op, inputs, out, **attributes):
    return {"kind": "command", "op": op, "inputs": inputs, "out": out, "attributes": attributes, **ORIGIN}


def loop(count, rounds=2):
    return {"kind": "loop", "rounds": rounds, "count": count, **ORIGIN}


def test_the_message_names_the_file(tmp_path):
    path = tmp_path / "weights.npy"
    np.save(path, np.ones(9))
    with pytest.raises(ValueError, match=r"weights\.npy.*it is not a plan file"):
        scheduler.load(path)


def test_a_file_of_the_wrong_length():
    for length in [*range(40), *range(40, len(WHOLE), 97), len(WHOLE) - 1]:
        assert_refused(WHOLE[:length], "truncated")
    assert_refused(WHOLE + b"\n", "damaged")
    assert_refused(WHOLE.replace(b"\n", b"\r\n"), "damaged")


def test_any_flipped_bit_is_noticed():
    rng = np.random.default_rng(0)
    arrays_start = len(WHOLE) - sum(len(array) + 4 for array in split(WHOLE)[1])
    for place in [*range(32), *rng.integers(len(WHOLE), size=100), *range(arrays_start, len(WHOLE), 11)]:
        data = bytearray(WHOLE)
        data[place] ^= 1 << rng.integers(8)
        assert_refused(bytes(data), "damaged")


def test_a_newer_file():
    assert_refused(joined([b"anything"], version=2), "format version 2.*upgrade")
    for records in (
        [{"kind": "branch"}],
        [buffer("input", (3,), "int4")],
        [buffer("input", sharded=True)],
        [buffer("input"), view({"roll": 1})],
        [buffer("output"), command("random", [], 0)],
        [buffer("output"), command("fill", [], 0, value=1, rounding="up")],
    ):
        assert_refused(joined([PLAN, *records]), "this release has no .* newer pykernels")
    assert_refused(joined([PLAN | {"options": PLAN["options"] | {"speed": 1}}]), "'speed'.* newer pykernels")


# Operands 0 to 5.
DECLARED = [
    buffer("input", (2, 3)),
    buffer("temporary", (2, 3)),
    buffer("input", (2,), "int64"),
    buffer("temporary", (), "int64"),
    buffer("input", (3,), "int64"),
    buffer("input"),
]
INVALID = {
    "outside axis 1": [view({"slice": [[0, 2, 1], [0, 4, 1]]})],
    "outside axis 0": [view({"slice": [[1, -2, -1], [0, 3, 1]]})],
    "1 ranges": [view({"slice": [[0, 2, 1]]})],
    "start, stop, step": [view({"slice": [[0, 2, 0], [0, 3, 1]]})],
    "different axes": [view({"transpose": [0, 0]})],
    "6 elements do not make": [view({"reshape": [7]})],
    "limit is 256": [view(*[{"transpose": [1, 0]}] * 257)],
    "too large for any memory": [buffer("temporary", (2**40, 2**40))],
    "17 dimensions": [buffer("temporary", (1,) * 17)],
    "too short to hold": [buffer("constant", (2**35,))],
    "already taken": [DECLARED[0]],
    "uses operand 6": [command("exp", [6], 1)],
    "uses matrix 0": [command("spmv", [0], 1, alpha=1, beta=0, matrix=0)],
    "cannot take 2 inputs": [command("exp", [0, 0], 1)],
    "'alpha' is missing": [command("copy", [0], 1)],
    "alpha is '2', but must be a number": [command("copy", [0], 1, alpha="2")],
    "is never written; declare": [command("exp", [0], 0)],
    "it was never written": [command("exp", [1], 1)],
    "output .* is never written": [buffer("output")],
    "convert it with cast": [command("exp", [0], 3)],
    "out is .* but the result is": [command("sum", [0], 1, axis=[0])],
    "axis is": [command("sum", [0], 1, axis=[2])],
    "must be vectors": [command("dot", [0, 0], 1, alpha=1, beta=0, tf32=False)],
    "must start with the indices": [command("take_rows_backward", [0, 4], 1, rows=2, padding_index=None)],
    "of an integer type": [command("take_rows_backward", [0, 5], 1, rows=2, padding_index=None)],
    "rows, classes": [command("cross_entropy_backward", [0, 4, 5], 1)],
    "must be 0-d": [command("cross_entropy_backward", [0, 2, 0], 1)],
    "no op 'loop'": [command("loop", [], 3, loop=0, rounds=1)],
    "none is open": [END],
    "still open": [loop(3)],
    "at least one round": [loop(3, rounds=0), END],
    "must be a new buffer": [loop(3), END, loop(3), END],
    "result is int64": [loop(1), END],
    "must have one element": [loop(3), END | {"until": 0, "below": 1}],
    "must be inside a loop": [EXIT],
    "must be bool": [loop(3), EXIT, END],
    "does not outlive it": [loop(3), buffer("temporary"), END, command("fill", [], 6, value=0)],
    "limit is 64": [r for at in range(65) for r in (buffer("temporary", (), "int64"), loop(6 + at))],
    "only the first record": [PLAN],
    "must be an object": [[]],
    "nested too deeply": [b"[" * 1_000_000],
    "record 8: Expecting": [b"{"],
}


@pytest.mark.parametrize("message", INVALID)
def test_an_invalid_program(message):
    assert_refused(joined([PLAN, *DECLARED, *INVALID[message]]), message)


def test_invalid_arrays():
    matrix = {"kind": "matrix", "shape": [1, 3], "entries": 1, "dtype": "float64", "index_dtype": "int32"}
    arrays = [bytes(8), np.array([3], "<i4").tobytes(), np.array([0, 1], "<i4").tobytes()]
    assert_refused(joined([PLAN, matrix], arrays), "outside the range")
    assert_refused(joined([PLAN], arrays), "belong to no record")
    assert_refused(joined([]), "first record")


def counted_loop(depth):
    return [buffer("temporary", dtype="int64"), loop(depth)]


def wide_stride():
    geometry = {"stride": 10**5, "padding": 0, "dilation": 1, "groups": 1, "engine": "auto", "shape": None}
    gradient = command("conv2d_backward_data", [0, 0], 1, alpha=1, beta=0, tf32=False, **geometry)
    return [buffer("input", (1, 1, 1, 1)), buffer("output", (1, 1, 10**5, 10**5)), gradient]


def test_refusals_past_the_limits_need_little_memory(tmp_path):
    contents = {
        "limit is 2000000": joined([PLAN, b"[]\n" * 2_000_000]),
        "limit is 8388608": joined([PLAN, b"[" + b"[]," * 2**22]),
        "limit is 268435456": header(32, 2**40),
        "limit is 1099511627776": joined([PLAN, buffer("output", (2**38,))]),
        "limit is 64": joined([PLAN, *(each for depth in range(65) for each in counted_loop(depth))]),
        "nested too deeply": joined([PLAN, b"[" * 10**6]),
        "two sides is 4096": joined([PLAN, *wide_stride()]),
        "too short to hold": joined([PLAN, buffer("state", (2**30,))]),
    }
    for index, data in enumerate(contents.values()):
        (tmp_path / str(index)).write_bytes(data)
    script = """if True:
        import resource, scheduler, sys
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        for index in range(8):
            try:
                scheduler.load(f"{sys.argv[1]}/{index}")
            except ValueError as error:
                print(error)
    """
    lines = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).splitlines()
    assert all(message in line for message, line in zip(contents, lines, strict=True))
