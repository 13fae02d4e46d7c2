"""The tools around the build: its progress, and the sanitizer's view of generated code."""

import ctypes
import sys

import numpy as np
import pytest

import pykernels as pk
import scheduler
from build_support import progress
from pykernels._codegen import map_llvm
from tests.support.sanitizing import watch_generated_code


def test_progress_takes_a_few_lines_and_keeps_every_message():
    lines = [f"building [{done}/200] file{done}.o\n" for done in range(1, 201)]
    lines[70:70] = messages = ["FAILED: file70.o\n", "file70.cpp:1: error: [1/2] is wrong\n"]
    shown = list(progress.condensed(lines))
    assert shown[2:4] == messages
    assert (len(shown), shown[-1]) == (8, "building: 200 of 200 files\n")


def test_a_failed_build_ends_with_its_messages(capsys):
    with pytest.raises(SystemExit, match="The build failed"):
        progress.run_ninja([sys.executable, "-c", "print('error: no'); raise SystemExit(1)"])
    assert capsys.readouterr().out == "error: no\n"


def run_staged(x, y):
    p = scheduler.Program()
    p.output("y", np.sin(p.input("x", x.shape, x.dtype)) * 2)
    scheduler.run(scheduler.compile(p), {"x": x}, outputs={"y": y})


def run_generated_spmv(x, y):
    pk.spmv(pk.SparseMatrix(np.eye(len(x))[::-1], dtype=x.dtype, threshold=3), x, out=y)


@pytest.mark.parametrize("run", [run_staged, run_generated_spmv])
def test_the_sanitizer_is_shown_each_byte_that_generated_code_touches(run, monkeypatch):
    read, written = set(), set()
    hook = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)
    hooks = [hook(lambda at, size, seen=seen: seen.update(range(at, at + size))) for seen in (read, written)]
    watch_generated_code(monkeypatch, *hooks)
    monkeypatch.setattr("scheduler.passes.stage._LEAST_WORK", 0)
    monkeypatch.setattr(map_llvm, "_compiled", map_llvm._compiled.__wrapped__)  # No cache may keep the hooks.
    memory = np.ones((5, 37), np.float32)
    run(memory[1], memory[3])
    rows = [set(range(row.ctypes.data, row.ctypes.data + row.nbytes)) for row in memory]
    assert read & set().union(*rows) == rows[1]
    # Code for a matrix leaves its sums in scratch memory, for C++ to scale and store.
    assert written & set().union(*rows) <= rows[3]
    assert len(written) >= len(rows[3])
