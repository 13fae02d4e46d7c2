"""How far this process's resident memory rises."""

import ctypes
import gc
import re
from pathlib import Path


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def now():
    return _status("VmRSS")


def peak():
    return _status("VmHWM")


def watch():
    """Returns a function that gives the most bytes that have been added since."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or new data could hide in memory that was freed earlier.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status("VmRSS")
    return lambda: _status("VmHWM") - before
