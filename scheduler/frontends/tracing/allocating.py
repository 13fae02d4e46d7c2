"""Has a fixed value, such as a static cache, allocate the tensors that it would on its first call.

The module is called for real, and its writes in place are undone. That leaves the value with its new
tensors as they were when it made them. It is kept so only if a call then does what the first one did.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scheduler.frontends.refusals import Refusal
from scheduler.frontends.tracing.arguments import Arguments, tensors_in
from scheduler.frontends.tracing.reachable import Snapshot


@contextmanager
def allocated(
    module: torch.nn.Module, arguments: Arguments, inputs: Mapping[str, Any]
) -> Iterator[list[Refusal]]:
    """`inputs` has the examples' own values, since a real call needs valid indices.

    Gives the failure of that call, if any, which matters only if the import is then refused.
    """
    fixed, failures = Snapshot(None, arguments.fixed), []
    try:
        if fixed.has_empty_attributes():
            is_the_same = False
            try:
                is_the_same = _allocate(module, arguments, inputs, fixed)
            except Exception as error:
                failures = [
                    Refusal("calling it on the examples", "forward", f"{type(error).__name__}: {error}")
                ]
            if not is_the_same:
                _restore(fixed)
        yield failures
    finally:
        _restore(fixed)


def _allocate(
    module: torch.nn.Module, arguments: Arguments, inputs: Mapping[str, Any], fixed: Snapshot
) -> bool:
    generator = torch.Generator().manual_seed(0)
    values = [  # Floats are random, since zeros would make different calls agree.
        torch.empty_like(each).copy_(
            torch.rand(each.shape, generator=generator, device="cpu")
            if each.is_floating_point()
            else torch.as_tensor(inputs[name])
        )
        for name, each in arguments.examples.items()
    ]
    first = _undone_call(module, arguments, values)
    if not fixed.changes():
        return True
    between = Snapshot(None, arguments.fixed)
    second = _undone_call(module, arguments, values)
    return not between.changes() and all(_are_close(*pair) for pair in zip(first, second, strict=True))


def _undone_call(module: torch.nn.Module, arguments: Arguments, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Gives its results, and the values that it left in the fixed values' tensors."""
    own, log = Snapshot(module), _UndoLog()
    # Batch norm's schema does not say that it writes its statistics.
    log.entries += [(each, each.clone()) for each in module.buffers()]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            with log:
                results = tensors_in(arguments.call(module, inputs))
            return [each.clone() for each in (*results, *Snapshot(None, arguments.fixed).tensors)]
        finally:
            for tensor, old in reversed(log.entries):
                if not torch.equal(tensor, old):
                    tensor.copy_(old)
            _restore(own)


class _UndoLog(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        schema, keywords = function._schema.arguments, keywords or {}
        given = {each.name: value for each, value in zip(schema, arguments, strict=False)} | dict(keywords)
        written = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        self.entries += [(each.detach(), each.clone()) for each in tensors_in(written)]
        return function(*arguments, **keywords)


def _are_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    """The two calls may use different kernels."""
    if a.shape != b.shape or not a.is_floating_point():
        return bool(torch.equal(a, b))
    return bool((a - b).double().norm() <= torch.finfo(a.dtype).eps ** 0.5 * a.double().norm())


def _restore(snapshot: Snapshot) -> None:
    snapshot.restore(arrays=False)
    snapshot.restore(arrays=True)
