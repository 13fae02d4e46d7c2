"""Devices and threads."""

import threadpoolctl

from pykernels import _native
from pykernels._quota import cores_in_quota

__version__ = "0.2.0"


def devices() -> list[str]:
    """The devices that kernels can run on. `python -m pykernels info` says why a GPU is not among them.

    This starts the CUDA driver, which a child that is forked afterwards cannot use.
    """
    try:
        cards = _native.cards() if _native.CUDA_VERSION else []
    except RuntimeError:
        cards = []
    return ["cpu", *(f"cuda:{number}" for number, (*_, is_supported) in enumerate(cards) if is_supported)]


def set_num_threads(n: int) -> None:
    """Use at most `n` threads, the caller's included, in later calls and in plans compiled later."""
    _native.set_thread_count(n)


def get_num_threads() -> int:
    """The thread limit: by default OMP_NUM_THREADS, or else what this process's cores and quota allow."""
    return _native.thread_count()


class _PoolController(threadpoolctl.LibController):  # type: ignore[misc]
    """threadpoolctl looks among the loaded libraries for a file of this name, with this symbol."""

    user_api = internal_api = "pykernels"
    filename_prefixes = ("_native",)
    check_symbols = ("pykernels_thread_pool",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(max(1, min(num_threads, _native.MAX_THREADS)))

    def get_version(self) -> str:
        return __version__


threadpoolctl.register(_PoolController)
_native.limit_default_threads(min(cores_in_quota() or _native.MAX_THREADS, _native.MAX_THREADS))
