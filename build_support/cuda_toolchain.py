"""Finds nvcc, or says which wheels would supply it. Run as a script, it prints those wheels."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# These work together only when all five are pinned.
NVCC_WHEELS = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
]
OLDEST_MAJOR = 12


class Toolchain(NamedTuple):
    nvcc: str
    include: str
    version: str


def is_wanted() -> bool:
    setting = os.environ.get("PYKERNELS_CUDA", "")
    if setting not in ("", "0", "1"):
        raise SystemExit(f"PYKERNELS_CUDA is {setting!r}, but must be 0 (build without CUDA) or 1")
    return setting != "0"


def find() -> Toolchain | None:
    return next(filter(None, map(_tried, _candidates())), None)


def missing_wheels() -> list[str]:
    return NVCC_WHEELS if is_wanted() and find() is None else []


def cmake_options() -> list[str]:
    if not is_wanted():
        return ["-DNVCC="]
    found = find()
    if found is None:
        raise SystemExit(
            f"No working nvcc of CUDA {OLDEST_MAJOR} or later was found. Set CUDA_HOME, or run\n"
            f"  pip install {' '.join(NVCC_WHEELS)}\n"
            "or set PYKERNELS_CUDA=0 to build for the CPU alone."
        )
    return [f"-DNVCC={found.nvcc}", f"-DCUDA_INCLUDE={found.include}", f"-DCUDA_VERSION={found.version}"]


def _candidates() -> Iterator[str]:
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    wheels = [f"{folder}/nvidia/cu13/bin" for folder in sys.path]
    for folders in (*(f"{home}/bin" for home in homes), None, *wheels):
        if nvcc := shutil.which("nvcc", path=folders):
            yield nvcc


def _tried(nvcc: str) -> Toolchain | None:
    """Asks nvcc itself where cuda.h is, since what is on the path may be a link or a wrapper."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "probe.cu"
        source.write_text("#include <cuda.h>\npk_version CUDA_VERSION\n")
        try:
            output = subprocess.run([nvcc, "-E", source], capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            return None
    header = re.search(r'"([^"\n]*)/cuda\.h"', output)
    number = re.search(r"pk_version(?:\s|#.*)*(\d{4,})", output)
    if not header or not number or int(number[1]) // 1000 < OLDEST_MAJOR:
        return None
    major, rest = divmod(int(number[1]), 1000)
    return Toolchain(nvcc, os.path.realpath(header[1]), f"{major}.{rest // 10}")


if __name__ == "__main__":
    print(*missing_wheels())
