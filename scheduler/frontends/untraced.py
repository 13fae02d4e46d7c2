"""Finds what a module does that leaves no mark on its traced graph."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from scheduler.frontends.graph import Refusal, own_line


@contextmanager
def watching_attributes(module: torch.nn.Module, replaced: set[str]) -> Iterator[None]:
    """Adds to `replaced` the names of the plain tensor attributes that a call gives other values."""
    before: dict[str, object] = {}

    def now() -> dict[str, object]:
        layers = module.named_modules()
        named = ((f"{path}.{name}", value) for path, layer in layers for name, value in vars(layer).items())
        return {name.lstrip("."): value for name, value in named if isinstance(value, torch.Tensor)}

    def compare(*_: object) -> None:
        after = now()
        replaced.update(name for name, value in before.items() if after.get(name) is not value)

    with (
        module.register_forward_pre_hook(lambda *_: before.update(now())),
        module.register_forward_hook(compare),
    ):
        yield


@contextmanager
def watching_gradients(module: torch.nn.Module, refusals: list[Refusal]) -> Iterator[None]:
    """Adds to `refusals` the hooks that it has, and whatever else changes the gradients of its calls."""
    for name, layer in module.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            refusals.append(Refusal("a backward hook", name or "the module itself"))
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            refusals.append(Refusal("a hook on a gradient", name))
    hook = module.register_forward_hook(lambda _, inputs, result: refusals.extend(_functions_behind(result)))
    with hook, _CallWatcher(refusals):
        yield


class _CallWatcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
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
        is_hook = function is torch.Tensor.register_hook
        if is_hook or torch.is_inference_mode_enabled():
            place = own_line((frame.filename, frame.lineno) for frame in traceback.extract_stack()[:-1])
            what, remedy = ("a hook on a gradient", "") if is_hook else ("inference_mode", "use no_grad")
            self._refusals.append(Refusal(what, place, remedy))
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
