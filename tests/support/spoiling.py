"""Copies of the project in whose PTX, which only the emulator runs, some kernels have been spoiled."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from pykernels import _native
from tests.emulator.harness import RUN

ROOT = Path(__file__).parents[2]
# The self-test starts with this kernel, so a check that stops at its first fault is quick.
FIRST_HOPPER_KERNEL = "hopper_bfloat16_128x128_tma_kk"
# What to find, and what to put in its place.
HOPPER_FAULTS = {
    "trap": (rb"wgmma\.commit_group\.sync\.aligned;", b"trap;"),
    "wrong result": (rb"(?s)stmatrix[^;]*;", b""),
    "hang": (rb"wgmma\.commit_group\.sync\.aligned;", b"HANG: bra HANG;"),
}


def spoiled_copy(folder, faults, parts=("pykernels", "scheduler")):
    """`faults` has a pattern and its replacement for each kernel."""
    for part in parts:
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("*.so"))
    image = Path(_native.__file__).read_bytes()
    for kernel, (pattern, replacement) in faults.items():
        found = re.compile(pattern).search(image, image.index(f".entry {kernel}(".encode()))
        image = image[: found.start()] + replacement.ljust(len(found[0])) + image[found.end() :]
    (folder / "pykernels" / Path(_native.__file__).name).write_bytes(image)
    return folder


def start_python(folder, cache, *arguments, **settings):
    """On an emulated H100, with the project that is in `folder`, and no variable set but `settings`."""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYKERNELS_HOPPER", "OUT")
    }
    return subprocess.Popen(
        [RUN, "--arch", "sm_90", sys.executable, *arguments],
        cwd=folder,
        env=environment | {"PYTHONPATH": str(folder), "XDG_CACHE_HOME": str(cache)} | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(*arguments, **settings):
    process = start_python(*arguments, **settings)
    output, errors = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
