"""Run as a script, it succeeds if `make demo` should build for a GPU."""

import ctypes
import os

from cuda_toolchain import is_wanted


def is_present() -> bool:
    """The toolkit's stub loads too, but does not start."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


if __name__ == "__main__":
    raise SystemExit(not (is_wanted() and (os.environ.get("PYKERNELS_CUDA") == "1" or is_present())))
