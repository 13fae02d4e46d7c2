"""What is known of one step of Dynamo's graph, which calls one of PyTorch's Python functions or methods."""

import operator
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import torch

from scheduler.frontends.dynamo.settings import OP
from scheduler.frontends.graph import Origin, own_line

Step: TypeAlias = Any  # A `torch.fx.Node`.

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_ON_NUMBERS = ("_operator", "math", "builtins")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "div")
_WRITES = re.compile(r"setitem|i(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor)")
_CHECKS = re.compile(r"_check\w*|_assert\w*|sym_\w+|_log_api_usage_once")
_ROOT = re.compile(r"^(L\['(self|fn)'\]|L\['args'\]\[0\](?=\.)|L\['kwargs'\]|[LG](?=\[))")


class Split(Exception):
    """These steps cannot be one plan.

    Those in `left` are left to PyTorch, with the text for a warning, or "" if it is no op that we lack. A new
    part starts after each step in `after`.
    """

    def __init__(self, left: Mapping[Step, str], after: Collection[Step] = ()) -> None:
        self.left, self.after = left, after


def name_of(step: Step) -> str:
    return str(getattr(step.target, "__name__", step.target))


def sets_a_mode(step: Step) -> bool:
    return name_of(step) in _MODES


def is_checkpoint(step: Step) -> bool:
    return name_of(step) == "tag_activation_checkpoint"


def is_pytorchs(step: Step) -> bool:
    package = str(getattr(step.target, "__module__", "")).partition(".")[0]
    return step.op == "call_method" or package in ("torch", *_ON_NUMBERS)


def why_left_to_pytorch(step: Step) -> str | None:
    """Those that must not even be tried on examples. The text is as in `Split`."""
    name = name_of(step)
    if name == "autograd_function_apply":
        return "a custom autograd.Function"
    if is_checkpoint(step):
        return ""
    if step.op == "call_module" or isinstance(step.target, torch._ops.HigherOrderOperator):
        return name
    is_pure = step.op == "call_method" or getattr(step.target, "__module__", "") in _ON_NUMBERS
    has_values = any(
        isinstance(each.meta.get("example_value"), torch.Tensor) for each in step.all_input_nodes
    )
    if is_pure or has_values or "example_value" in step.meta or sets_a_mode(step) or _CHECKS.fullmatch(name):
        return None
    return ""  # It changes one of PyTorch's settings.


def may_write(step: Step) -> bool:
    """By its name, as in `add_` and `+=`."""
    is_operator = getattr(step.target, "__module__", "") == "_operator"
    has_flag = "out" in step.kwargs or step.kwargs.get("inplace")
    return bool(has_flag or name_of(step).endswith("_") or (is_operator and _WRITES.fullmatch(name_of(step))))


def unpacks(step: Step) -> bool:
    """Whether it takes one of another step's several results."""
    whole = step.args[0] if step.target is operator.getitem else None
    return isinstance(whole, torch.fx.Node) and isinstance(whole.meta.get("example_value"), (list, tuple))


def can_be_a_tensor(number: Step) -> bool:
    """Whether a 0-d tensor in place of that float would give the same results."""

    def takes_one(user: Step) -> bool:
        if name_of(user) not in _ARITHMETIC or user.kwargs or len(user.args) != 2:
            return False
        if isinstance(user.meta.get("example_value"), torch.SymFloat):
            return can_be_a_tensor(user)
        examples = (each.meta.get("example_value") for each in user.all_input_nodes)
        return any(
            isinstance(each, torch.Tensor) and each.is_floating_point() and each.ndim for each in examples
        )

    return all(map(takes_one, number.users))


@lru_cache(2**14)
def _origin(name: str, layer: str, frames: str) -> Origin:
    return Origin(name, plain_path(layer), own_line(_FRAME.findall(frames)) or OP)


def origin_of(step: Step) -> Origin:
    layers = step.meta.get("nn_module_stack") or {"": ("", "")}
    return _origin(name_of(step), [*layers.values()][-1][0], step.meta.get("stack_trace") or "")


def plain_path(source: str) -> str:
    """`L['self']._modules['fc']._parameters['bias']` is `fc.bias`."""
    path = re.sub(r"(\._(?:modules|parameters|buffers))?\['([^']*)'\]", r".\2", _ROOT.sub("", source))
    return path.lstrip(".")
