"""Whether products may use the Hopper kernels: only after a self-test on this card, driver and build."""

import fcntl
import functools
import json
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pykernels import _native, _selftest
from pykernels._selftest import Fault

_ADVICE = (
    "Please report this, with what `python -m pykernels selftest` prints. "
    "That command also checks them afresh, and PYKERNELS_HOPPER=0 turns them off without this warning."
)
_threads_lock = threading.RLock()


class Verdict(NamedTuple):
    fault: str | None


def setting() -> bool | None:
    """What PYKERNELS_HOPPER says, if anything."""
    given = os.environ.get("PYKERNELS_HOPPER", "")
    if given not in ("", "0", "1"):
        raise ValueError(f"PYKERNELS_HOPPER is {given!r}, but must be 0 or 1")
    return given == "1" if given else None


def are_trusted(device: int) -> bool:
    """Each context asks once, when the cost model first prefers a Hopper kernel."""
    if (forced := setting()) is not None:
        return forced
    with _threads_lock:
        return _passes(device)


def state(device: int) -> str:
    """For `info`. It runs no check."""
    if (forced := setting()) is not None:
        return "on (PYKERNELS_HOPPER=1)" if forced else "off (PYKERNELS_HOPPER=0)"
    verdict = _recall(device)
    if verdict is None:
        return (
            "not checked yet; they are checked when first needed, and used if they pass. "
            f"The verdict is kept if {_verdict_path(device).parent} can be written"
        )
    return f"off, since {verdict.fault}" if verdict.fault else "on, since they passed their check"


def remember(device: int, fault: Fault | None) -> Verdict:
    """A check that could not run says nothing of the kernels, so the next process tries again."""
    if fault and not fault.is_the_kernels:
        return Verdict(f"their check could not run ({fault.cause})")
    verdict = Verdict(fault and f"{fault.kernel} failed its check ({fault.cause})")
    with suppress(OSError):
        path = _verdict_path(device)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_text(json.dumps(verdict._asdict()))
            draft.replace(path)
    return verdict


@functools.cache
def _passes(device: int) -> bool:
    verdict = _recall(device)
    if verdict is None:
        with _one_process_at_a_time(device):
            verdict = _recall(device) or remember(device, _selftest.first_fault(device, "hopper"))
    if verdict.fault:
        message = f"pykernels is using slower kernels than Hopper's on cuda:{device}, since {verdict.fault}."
        warnings.warn(f"{message} {_ADVICE}", RuntimeWarning, stacklevel=1)
    return not verdict.fault


def _recall(device: int) -> Verdict | None:
    try:
        return Verdict(**json.loads(_verdict_path(device).read_text()))
    except (OSError, ValueError, TypeError):
        return None


def _verdict_path(device: int) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "pykernels", f"hopper-{_selftest.fingerprint(device)}.json")


@contextmanager
def _one_process_at_a_time(device: int) -> Iterator[None]:
    """Where nothing can be written, each process checks for itself."""
    with ExitStack() as stack:
        with suppress(OSError):
            path = _verdict_path(device).with_suffix(".lock")
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(path, "a"))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing is not enough if a thread has forked.
        yield


if _native.CUDA_VERSION is not None:
    _native.set_hopper_check(are_trusted)
