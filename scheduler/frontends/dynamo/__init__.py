"""The back end of `torch.compile`. PyTorch is imported when it is first used.

A graph is run as a list of parts (`parts.py`). For each form of its inputs, a part is recorded as calls of
ATen (`examples.py`, `capturing.py`), which become a program (`programs.py`) and its plans (`variants.py`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from scheduler.frontends.dynamo.settings import RECORDS, WARNED, checked_settings
from scheduler.plan import Plan


class _Backend:
    __name__ = "pykernels"

    def __call__(
        self, module: Any, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] = {}
    ) -> Callable[..., Any]:
        from scheduler.frontends.dynamo.parts import CompiledGraph

        return CompiledGraph(module, checked_settings(mode, options)).run

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        WARNED.clear()


backend = _Backend()


@contextmanager
def record_plans() -> Iterator[list[Plan]]:
    """Gives a list, to which each run of a plan by `torch.compile` inside the `with` block adds that plan."""
    plans: list[Plan] = []
    RECORDS[id(plans)] = plans
    try:
        yield plans
    finally:
        del RECORDS[id(plans)]
