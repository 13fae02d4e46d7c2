"""Checks the CUDA kernels in other processes, since one that traps ends its process's context."""

import hashlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pykernels import _native

Group = Literal["others", "hopper"]

_START_SECONDS = 120.0
# A newer card compiles the other kernels during their first case. Hopper's are machine code already.
_CASE_SECONDS: dict[Group, float] = {"others": 300, "hopper": 30}
# The worker must import this very package, wherever the caller found it, and not a user's own `scheduler`.
_WORKER = "import sys; sys.path[:] = sys.argv[4:]; from scheduler.selftest.worker import main; main()"


class Fault(NamedTuple):
    kernel: str
    cause: str
    is_the_kernels: bool = True  # False if the worker could not start, or something else ended it.


@dataclass
class Findings:
    kernels: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    faults: dict[str, Fault] = field(default_factory=dict)  # Each kernel's first.


def fingerprint(device: int) -> str:
    """Names the card, the driver and the build."""
    module = os.stat(_native.__file__)
    digest = hashlib.sha256(f"{_native.identity_of(device)} {module.st_size} {module.st_mtime_ns}".encode())
    for name, image in _native.images().items():
        if name.startswith("hopper"):
            digest.update(image)
    return digest.hexdigest()[:32]


def check(device: int, group: Group, report: Callable[[Fault], None]) -> Findings:
    """`report` is told of each fault at once, in case the run is cut short."""
    findings = Findings()
    for fault in _faults(device, group, findings):
        if findings.faults.setdefault(fault.kernel, fault) is fault:
            report(fault)
    return findings


def first_fault(device: int, group: Group) -> Fault | None:
    with closing(_faults(device, group, Findings())) as faults:
        return next(faults, None)


def _faults(device: int, group: Group, findings: Findings) -> Generator[Fault, None, None]:
    """Starts a new worker after each case that ends one."""
    first, is_finished = 0, False
    while not is_finished:
        running, began_at = None, first
        for message in _messages(device, group, first):
            if "kernels" in message:
                findings.kernels = message["kernels"]
            elif "starting" in message:
                running, first = message["starting"], message["number"] + 1
            elif "used" in message:
                findings.used.update(message["used"])
                if message["fault"]:
                    yield Fault(str(running), message["fault"])
                running = None
            elif "finished" in message:
                is_finished = True
                break
            elif running:
                yield Fault(running, message["ended"], message["is_hung"])
            elif first == began_at:
                yield Fault("the self-test", message["ended"], is_the_kernels=False)
                return
    for kernel in sorted(set(findings.kernels) - findings.used):
        yield Fault(kernel, "it was never run")


def _messages(device: int, group: Group, first: int) -> Iterator[dict[str, Any]]:
    """The worker's, and then why it ended."""
    try:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to run it with")
        folders = [os.path.dirname(os.path.dirname(__file__)), *map(str, sys.path)]
        worker = subprocess.Popen(
            [sys.executable, "-c", _WORKER, fingerprint(device), group, str(first), *folders],
            env=os.environ | {"PYKERNELS_HOPPER": "1" if group == "hopper" else "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        yield {"ended": f"its process did not start: {error}", "is_hung": False}
        return
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def relay() -> None:
        with worker:
            for line in worker.stdout or ():
                lines.put(line)
        lines.put(None)

    threading.Thread(target=relay, daemon=True).start()
    last_words, patience = "", _START_SECONDS
    try:
        while (line := lines.get(timeout=patience)) is not None:
            if line.startswith('{"'):
                patience = _CASE_SECONDS[group]
                yield json.loads(line)
            else:
                last_words = line.strip()
        yield {"ended": f"its process ended with status {worker.returncode}: {last_words}", "is_hung": False}
    except queue.Empty:
        yield {"ended": f"it did not finish in {patience:g} s", "is_hung": True}
    finally:
        worker.kill()
