"""Finds what a module does that leaves no mark on its traced graph."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from scheduler.frontends.graph import Graph, Refusal, own_line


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
def watching_gradients(module: torch.nn.Module, graph: Graph) -> Iterator[None]:
    """Notes which parameters autograd reaches. Refuses hooks, and whatever else changes the gradients."""
    refusals = graph.refusals

    def follow(_: object, inputs: object, result: object) -> None:
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        refusals.extend(_custom_functions(_steps_behind(tensors)))
        leaves = [*tensors[:1], *(getattr(step, "variable", None) for step in _steps_behind(tensors[:1]))]
        reached = {id(leaf) for leaf in leaves if leaf is not None and leaf.requires_grad}
        parameters = module.named_parameters(remove_duplicate=False)
        graph.reached.update(name for name, parameter in parameters if id(parameter) in reached)

    for name, layer in module.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            refusals.append(Refusal("a backward hook", name or "the module itself"))
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            refusals.append(Refusal("a hook on a gradient", name))
    with module.register_forward_hook(follow), _CallWatcher(refusals):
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


def _steps_behind(tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    """The nodes of autograd's graph that a backward pass from them would run."""
    pending, seen = [tensor.grad_fn for tensor in tensors], {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            if getattr(step, "_saved_ord", None) != 0:  # A norm of order 0 passes on no gradient at all.
                pending += [earlier for earlier, _ in step.next_functions]
            yield step


def _custom_functions(steps: Iterator[Any]) -> Iterator[Refusal]:
    for step in steps:
        function = getattr(step, "_forward_cls", None)
        if function and function.__name__ != "BackwardHookFunction":
            yield Refusal(
                function.__qualname__, function.__module__, "an autograd.Function has its own backward"
            )
