"""Compiles LLVM IR for this processor, through llvmlite."""

from __future__ import annotations

import atexit
import os
import threading
from functools import cache
from types import ModuleType
from typing import Any

# A fork waits for this. Otherwise its child could find llvmlite's own lock held by a thread that has gone.
_using_llvm = threading.RLock()
os.register_at_fork(
    before=_using_llvm.acquire, after_in_parent=_using_llvm.release, after_in_child=_using_llvm.release
)


class _LockAtExit:
    """Keeps daemon threads out of LLVM while the process ends, which destroys LLVM's tables.

    An exit handler may still wait for a thread that compiles. So the lock is taken only when `atexit` drops
    this object, which is after every handler has run.
    """

    is_ending = False

    def __call__(self) -> None:
        self.is_ending = True

    def __del__(self) -> None:
        if self.is_ending:  # `multiprocessing` drops a child's handlers without calling them.
            _using_llvm.acquire()


atexit.register(_LockAtExit())


class MachineCode:
    """The function stays at `address` for as long as this lives."""

    def __init__(self, source: str, function: str) -> None:
        self._engine, self._lock = None, _using_llvm
        with self._lock:
            self._engine = _loaded(source)
            self.address: int = self._engine.get_function_address(function)

    def __del__(self) -> None:
        with self._lock:
            del self._engine


@cache
def why_host_cannot_compile() -> str | None:
    """For staged expressions, which may hold float16. Without F16C, LLVM would call a library of its own."""
    try:
        with _using_llvm:
            return None if _llvm().get_host_cpu_features().get("f16c", True) else "this processor has no F16C"
    except (OSError, RuntimeError) as error:  # Some systems forbid executable memory, or hide the processor.
        return str(error)


def _loaded(source: str) -> Any:
    llvm = _llvm()
    context = llvm.create_context()  # The shared one would keep every constant for good.
    with llvm.parse_assembly(source, context) as module:
        machine_code = _compiler().emit_object(module)
    # llvmlite's memory manager keeps code and constants in one block. LLVM's own may put them too far apart
    # for the small model, and then ends the process.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    return engine


def _target_machine() -> Any:
    llvm = _llvm()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=1,
        reloc="pic",
        codemodel="small",  # The large one spends a further instruction on each constant.
    )


# One that has compiled holds 700 KiB of tables, so each engine owns an unused one.
_compiler = cache(_target_machine)


@cache
def _llvm() -> ModuleType:
    import llvmlite.binding as llvm

    llvm.check_jit_execution()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module: ModuleType = llvm
    return module
