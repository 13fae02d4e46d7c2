"""`info` shows what was built and what was found. `selftest` also checks every CUDA kernel."""

import argparse
import platform
import sys
from collections.abc import Iterator

from pykernels import __version__, _native, _selftest, devices
from pykernels._cuda import load_cudnn


def _hopper_setting() -> str:
    try:
        is_enabled = _native.hopper_is_enabled()
    except ValueError as error:
        return str(error)
    return (
        "on (PYKERNELS_HOPPER=1)"
        if is_enabled
        else "off, except under tune=True; PYKERNELS_HOPPER=1 turns them on"
    )


def _gpu_rows() -> Iterator[tuple[str, str]]:
    if _native.CUDA_VERSION is None:
        yield "CUDA kernels", "not built (PYKERNELS_CUDA=0)"
        return
    yield (
        "CUDA kernels",
        f"built with CUDA {_native.CUDA_VERSION} for sm_80 and sm_90, with PTX for newer cards",
    )
    yield "Hopper kernels", _hopper_setting()
    try:
        major, rest = divmod(_native.driver_version(), 1000)
        yield "CUDA driver", f"supports CUDA {major}.{rest // 10}"
        for number, (name, architecture, multiprocessors, nbytes, is_supported) in enumerate(_native.cards()):
            facts = f"{name}, sm_{architecture}, {multiprocessors} multiprocessors, {nbytes / 2**30:.0f} GiB"
            yield (
                f"cuda:{number}",
                facts
                if is_supported
                else f"{facts}: unusable, since it is older than sm_80 or has no memory pools",
            )
    except RuntimeError as error:
        yield "CUDA driver", str(error)
    try:
        yield "cuDNN", load_cudnn()
    except RuntimeError as error:
        yield "cuDNN", str(error)


def _print_info() -> None:
    try:
        kernels = f"{_native.current_isa()} (this processor runs {', '.join(_native.usable_isas())})"
    except ValueError as error:
        kernels = str(error)
    rows = [
        ("pykernels", f"{__version__}, Python {platform.python_version()}, {platform.machine()}"),
        ("CPU kernels", kernels),
        ("CPU threads", str(_native.thread_count())),
        *_gpu_rows(),
    ]
    for label, text in rows:
        print(f"{label:<16}{text}", flush=True)


def _passes_selftest() -> bool:
    gpus = devices()[1:]
    has_passed = bool(gpus)
    if not gpus:
        print("\nselftest: there is no usable GPU, so nothing was checked")
    for device in gpus:
        print(f"\nselftest on {device}, with the Hopper kernels too if it is sm_90", flush=True)
        findings = _selftest.check(
            device, lambda kernel, fault: print(f"  FAILED {kernel}: {fault}", flush=True)
        )
        right = len(set(findings.kernels) - findings.faults.keys())
        print(f"{device}: {right} of {len(findings.kernels)} kernels are right", flush=True)
        has_passed &= not findings.faults
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pykernels", description=__doc__)
    parser.add_argument("command", choices=["info", "selftest"])
    command = parser.parse_args().command
    _print_info()
    return 0 if command == "info" or _passes_selftest() else 1


if __name__ == "__main__":
    sys.exit(main())
