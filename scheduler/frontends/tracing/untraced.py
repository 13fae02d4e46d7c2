"""Finds what changes a module's results or gradients but leaves no mark on its traced graph."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn.modules import module as every_module
from torch.utils._pytree import tree_map_only

from scheduler.frontends.graph import Graph
from scheduler.frontends.refusals import Refusal, is_pytorchs, own_line

_HOOK = "a hook on a gradient"
_SET_DATA = torch.Tensor.data.__set__
_ADD_HOOKS = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)


def _here() -> str:
    return own_line((frame.filename, frame.lineno) for frame in traceback.extract_stack())


def backward_in(place: str) -> Refusal:
    return Refusal("backward()", place, "return the loss instead")


class CallWatcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`optimized` are the parameters that an optimizer has. Without one there are none."""

    def __init__(self, graph: Graph, optimized: Iterable[torch.Tensor], is_training: bool) -> None:
        super().__init__()
        self._graph, self._is_training = graph, is_training
        self._detached: dict[int, Any] = dict.fromkeys(map(id, optimized))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        refusals, keywords = self._graph.refusals, keywords or {}
        if function == _SET_DATA:
            refusals.append(Refusal("assigning to .data", _here(), "use copy_ under no_grad"))
        if self._is_training and function is torch.Tensor.backward:
            refusals.append(backward_in(_here()))
            return None
        if self._is_training and function in _ADD_HOOKS:
            refusals.append(Refusal(_HOOK, _here()))
        if self._is_training and torch.is_inference_mode_enabled():
            refusals.append(Refusal("inference_mode", _here(), "use no_grad"))
        if not self._detached or getattr(function, "__name__", "") in ("__set__", "requires_grad_"):
            return function(*arguments, **keywords)
        originals = {}

        def as_it_is_now(tensor: torch.Tensor) -> torch.Tensor:
            """`forward` may freeze a parameter for only some of its uses."""
            if id(tensor) not in self._detached or tensor.requires_grad:
                return tensor
            if self._detached[id(tensor)] is None:
                self._detached[id(tensor)] = tensor.detach()
            originals[id(self._detached[id(tensor)])] = tensor
            return self._detached[id(tensor)]

        arguments, keywords = tree_map_only(torch.Tensor, as_it_is_now, (arguments, keywords))
        result = function(*arguments, **keywords)
        return originals.get(id(result), result)


@contextmanager
def watching_saved_tensors(graph: Graph) -> Iterator[None]:
    """Hooks on them are a warning only, since most just move a tensor and bring it back."""
    enter = saved_tensors_hooks.__enter__

    def noting(hooks: Any) -> Any:
        if not is_pytorchs_own(hooks.pack_hook):
            graph.warnings.append(
                f"the saved_tensors_hooks at {_here()} do not run in a plan, so gradients differ if they "
                "change a value; compile's memory_budget and saved_dtype do their usual work"
            )
        return enter(hooks)

    with patch.object(saved_tensors_hooks, "__enter__", noting):
        yield


def is_pytorchs_own(function: Callable[..., Any]) -> bool:
    """Whether it is, and wraps nothing but, PyTorch's code."""
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    return code is not None and is_pytorchs(code.co_filename) and (inner is None or is_pytorchs_own(inner))


def hooks_on(module: torch.nn.Module) -> Iterator[Refusal]:
    if every_module._global_backward_hooks or every_module._global_backward_pre_hooks:
        yield Refusal("a global backward hook", "every layer")
    for name, layer in module.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            yield Refusal("a backward hook", name or "the module itself")
    for name, parameter in module.named_parameters():
        is_hooked = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        has_accumulator = parameter.requires_grad and parameter.layout == torch.strided
        if is_hooked or (has_accumulator and _has_hooks(get_gradient_edge(parameter).node)):
            yield Refusal(_HOOK, name)


def reached_by_autograd(loss: torch.Tensor) -> set[int]:
    """The `id` of each leaf that `loss.backward()` would give a gradient."""
    leaves = [loss, *(getattr(step, "variable", None) for step in _autograd_nodes([loss]))]
    return {id(leaf) for leaf in leaves if leaf is not None and leaf.requires_grad}


def unseen_gradients(results: Sequence[torch.Tensor]) -> Iterator[Refusal]:
    """What would change the gradients of those results, in the graph that autograd has made for them."""
    for step in _autograd_nodes(results):
        function = getattr(step, "_forward_cls", None)
        if function and function.__name__ != "BackwardHookFunction":
            reason = "an autograd.Function has its own backward"
            yield Refusal(function.__qualname__, function.__module__, reason)
        elif not function and _has_hooks(step):
            yield Refusal(_HOOK, f"the grad_fn {step.name()}")


def _has_hooks(step: Any) -> bool:
    """A node does not list its hooks, but one more joins the same dict."""
    with step.register_hook(print) as after, step.register_prehook(print) as before:
        return any(len(each.hooks_dict_ref()) > 1 for each in (after, before))


def _autograd_nodes(tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    """The nodes of autograd's graph that a backward pass from them would run."""
    pending, seen = [tensor.grad_fn for tensor in tensors], {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            if getattr(step, "_saved_ord", None) != 0:  # A norm of order 0 passes on no gradient at all.
                pending += [earlier for earlier, _ in step.next_functions]
            yield step
