"""What is known of one step of Dynamo's graph, which calls one of PyTorch's Python functions or methods."""

import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch

from scheduler.frontends.dynamo.settings import OP
from scheduler.frontends.graph import Origin
from scheduler.frontends.refusals import own_line

Step: TypeAlias = Any  # A `torch.fx.Node`.

NO_WARNING = ""  # Why a step is left to PyTorch, when it is no op that we lack.

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_WATCH_A_GRADIENT = ("register_hook", "retain_grad")
_ON_NUMBERS = ("_operator", "math", "builtins")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "div")
_WRITES = re.compile(r"setitem|i(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor)")
_CHECKS = re.compile(r"_check\w*|_assert\w*|sym_\w+|_log_api_usage_once")
_ROOT = re.compile(r"^(L\['(self|fn)'\]|L\['args'\]\[0\](?=\.)|L\['kwargs'\]|[LG](?=\[))")


class Split(Exception):
    """These steps cannot be one plan.

    Those in `left` are left to PyTorch, each with the text for a warning, and so is any that sets a mode. A
    new part starts after each step in `after`. `failure` is an error that could not be laid on one step.
    """

    def __init__(
        self, left: Mapping[Step, str] = {}, after: Collection[Step] = (), failure: str = ""
    ) -> None:
        self.left, self.after, self.failure = left, after, failure


def name_of(step: Step) -> str:
    return str(getattr(step.target, "__name__", step.target))


def sets_a_mode(step: Step) -> bool:
    return name_of(step) in _MODES


def is_checkpoint(step: Step) -> bool:
    return name_of(step) == "tag_activation_checkpoint"


def body_of(checkpoint: Step) -> Any:
    return operator.attrgetter(checkpoint.args[0].target)(checkpoint.graph.owning_module)


def context_function_of(checkpoint: Step) -> Any:
    return body_of(checkpoint).meta.get("_checkpoint_context_fn")


def is_pytorchs(step: Step) -> bool:
    package = str(getattr(step.target, "__module__", "")).partition(".")[0]
    return step.op == "call_method" or package in ("torch", *_ON_NUMBERS)


def why_left_to_pytorch(step: Step) -> str | None:
    """None for a step that can be tried on examples."""
    name = name_of(step)
    if name == "autograd_function_apply":
        return "a custom autograd.Function"
    if is_checkpoint(step):
        return "a checkpoint that has a context_fn" if context_function_of(step) else NO_WARNING
    if name in _WATCH_A_GRADIENT:
        return NO_WARNING
    if step.op == "call_module" or isinstance(step.target, torch._ops.HigherOrderOperator):
        return name
    is_pure = step.op == "call_method" or getattr(step.target, "__module__", "") in _ON_NUMBERS
    has_values = any(
        isinstance(each.meta.get("example_value"), torch.Tensor) for each in step.all_input_nodes
    )
    if is_pure or has_values or "example_value" in step.meta or sets_a_mode(step) or _CHECKS.fullmatch(name):
        return None
    return NO_WARNING  # It changes one of PyTorch's settings.


def may_write(step: Step) -> bool:
    """By its name, as in `add_` and `+=`."""
    is_operator = getattr(step.target, "__module__", "") == "_operator"
    has_flag = "out" in step.kwargs or step.kwargs.get("inplace")
    return bool(has_flag or name_of(step).endswith("_") or (is_operator and _WRITES.fullmatch(name_of(step))))


def makers_of_watched(module: Any) -> Iterator[Step]:
    """The steps that give or write a tensor which later gets a hook, or retains its gradient.

    Autograd sees only the uses of a tensor in later plans, so a plan must end with each of those.
    """
    *steps, output = module.graph.nodes
    for number, step in enumerate(steps):
        if step.op.startswith("call_") and name_of(step) in _WATCH_A_GRADIENT:
            yield from _makers_of(step.args[0], steps[:number])
    # Dynamo may instead end the graph at such a call, which is then on one of the results.
    frames = getattr(getattr(module, "compile_subgraph_reason", None), "user_stack", ())
    if any(name in (frame.line or "") for frame in frames for name in _WATCH_A_GRADIENT):
        for result in output.all_input_nodes:
            yield from _makers_of(result, steps)


def _makers_of(watched: Step, steps: Sequence[Step]) -> Iterator[Step]:
    tensor = watched.meta.get("example_value")
    for step in steps if torch.is_tensor(tensor) and tensor.requires_grad else ():
        written = (each.meta.get("example_value") for each in step.all_input_nodes if may_write(step))
        is_writer = any(torch.is_tensor(each) and torch._C._is_alias_of(each, tensor) for each in written)
        if is_writer or step.meta.get("example_value") is tensor:
            yield step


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


def place_of(step: Step) -> str:
    origin = origin_of(step)
    return origin._replace(layer=origin.layer or "the compiled code").place


def plain_path(source: str) -> str:
    """`L['self']._modules['fc']._parameters['bias']` is `fc.bias`."""
    path = re.sub(r"(\._(?:modules|parameters|buffers))?\['([^']*)'\]", r".\2", _ROOT.sub("", source))
    return path.lstrip(".")
