"""`info` shows what was built and what was found. `selftest` also checks every CUDA kernel."""

import argparse
import platform
import sys
from collections.abc import Iterator
from typing import get_args

from pykernels import __version__, _hopper, _native, _selftest, devices
from pykernels._cuda import load_cudnn
from pykernels._selftest import Fault, Group


def _hopper_state(device: int) -> str:
    try:
        return _hopper.state(device)
    except ValueError as error:
        return str(error)


def _gpu_rows() -> Iterator[tuple[str, str]]:
    if _native.CUDA_VERSION is None:
        yield "CUDA kernels", "not built (left out by `make demo`, or with PYKERNELS_CUDA=0)"
        return
    yield (
        "CUDA kernels",
        f"built with CUDA {_native.CUDA_VERSION} for sm_80 and sm_90, with PTX for newer cards",
    )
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
            if architecture == 90:
                yield "Hopper kernels", _hopper_state(number)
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


def _print_fault(fault: Fault) -> None:
    print(f"  FAILED {fault.kernel}: {fault.cause}", flush=True)


def _passes_selftest(device: int, groups: list[Group]) -> bool:
    print(f"\nselftest on cuda:{device}", flush=True)
    kernels: set[str] = set()
    faults: set[str] = set()
    right = 0
    for group in groups:
        if group == "hopper" and _native.cards()[device][1] != 90:
            print("  The Hopper kernels are left out, since this card is not sm_90.", flush=True)
            continue
        findings = _selftest.check(device, group, _print_fault)
        kernels.update(findings.kernels)
        faults.update(findings.faults)
        right += len(findings.used.intersection(findings.kernels) - faults)
        if group == "hopper":
            _hopper.remember(device, next(iter(findings.faults.values()), None))
    print(f"cuda:{device}: {right} of {len(kernels)} kernels are right", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pykernels", description=__doc__)
    parser.add_argument("command", choices=["info", "selftest"])
    groups = list(get_args(Group))
    parser.add_argument("--only", choices=groups, help="check only the Hopper kernels, or only the others")
    options = parser.parse_args()
    _print_info()
    if options.command == "info":
        return 0
    gpus = [int(device.removeprefix("cuda:")) for device in devices()[1:]]
    if not gpus:
        print("\nselftest: there is no usable GPU, so nothing was checked")
    passes = [_passes_selftest(device, [options.only] if options.only else groups) for device in gpus]
    return 0 if passes and all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
