"""Runs the cases from a given number on, and prints a line of JSON before and after each."""

import json
import sys

import numpy as np

import scheduler
from pykernels import _native
from pykernels._cuda import context_for
from pykernels._dtypes import epsilon_of
from scheduler.selftest.cases import Case, cases, shipped_kernels


def _plan(case: Case, device: str) -> scheduler.Plan:
    p = scheduler.Program()
    p.output("y", case.build(p, device))
    return scheduler.compile(p, device, optimize=False, disable="layout")


def _fault_in(case: Case, context: _native.Context) -> str | None:
    context.wish_for(case.kernel + case.way, True)
    plans = _plan(case, f"cuda:{context.device}"), _plan(case, "cpu")
    actual, expected = (np.asarray(scheduler.run(plan)["y"]) for plan in plans)
    # An earlier case may have used a Hopper kernel, since each has several. No list has generated ones.
    is_listed = not case.is_hopper and case.kernel != "spmv_generated"
    if case.kernel + case.way not in (context.kernels_used() if is_listed else plans[0].explain()):
        return "the case did not run it"
    error = np.abs(actual.astype(complex) - expected.astype(complex))
    scale = np.maximum(np.abs(expected.astype(complex)), 1)
    allowed = 0 if case.is_exact else 8 * epsilon_of(expected.dtype) * scale
    wrong = np.argwhere(~(error <= allowed))
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    example = f"at {first} it gave {actual[first]}, not {expected[first]}"
    return f"{len(wrong)} of {actual.size} results are wrong; {example}"


def _say(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def main(device: str, first: int) -> None:
    context = context_for("selftest", device)
    assert context is not None
    context.assume_multiprocessors(2)  # So that a persistent block goes through several tiles.
    architecture = _native.cards()[context.device][1]
    _say(kernels=[name for name in shipped_kernels() if architecture == 90 or not name.startswith("hopper")])
    for number, case in list(enumerate(cases(architecture)))[first:]:
        _say(starting=case.kernel, number=number)
        occasion = f" (with {case.feature})" if case.feature else ""
        try:
            fault = _fault_in(case, context)
            _say(fault=fault and fault + occasion, used=context.kernels_used())
        except RuntimeError as error:  # The context is probably lost, so the next case needs a new process.
            _say(fault=f"{error}{occasion}", used=[case.kernel])
            return
    _say(finished=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
