"""Finds what changes a module's gradients but leaves no mark on its traced graph."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from scheduler.frontends.graph import Refusal

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@contextmanager
def watching_gradients(module: torch.nn.Module, refusals: list[Refusal], is_training: bool) -> Iterator[None]:
    """Adds to `refusals` the hooks that it has, and whatever of the kind its calls meet meanwhile."""
    if not is_training:
        yield
        return
    for name, layer in module.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            refusals.append(Refusal("a backward hook", name or "the module itself"))
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            refusals.append(Refusal("a hook on a gradient", name))
    hook = module.register_forward_hook(lambda _, inputs, result: refusals.extend(_functions_behind(result)))
    with hook, _HookWatcher(refusals):
        yield


class _HookWatcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, refusals: list[Refusal]) -> None:
        super().__init__()
        self._refusals = refusals

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is torch.Tensor.register_hook:
            caller = [
                each for each in traceback.extract_stack()[:-1] if not each.filename.startswith(_TORCH_FOLDER)
            ]
            place = f"{os.path.basename(caller[-1].filename)}:{caller[-1].lineno}"
            self._refusals.append(Refusal("a hook on a gradient", place))
        return function(*arguments, **keywords or {})


def _functions_behind(result: object) -> Iterator[Refusal]:
    pending: list[Any] = [getattr(leaf, "grad_fn", None) for leaf in torch.utils._pytree.tree_leaves(result)]
    seen = {None}
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        pending += [earlier for earlier, _ in step.next_functions]
        function = getattr(step, "_forward_cls", None)
        if function and function.__name__ != "BackwardHookFunction":
            yield Refusal(
                function.__qualname__, function.__module__, "an autograd.Function has its own backward"
            )
