"""PyTorch's SGD, Adam and AdamW as commands."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from pykernels._internal import DType, wide_type
from scheduler.frontends.refusals import Refusal
from scheduler.frontends.tracing import is_pytorchs_own
from scheduler.ir import View, as_type
from scheduler.program import Program, editor_of

_BETWEEN_RUNS = (
    "a plan cannot call it; remove it, and do its work between runs, or between a step's two parts"
)
_KINDS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
OPTIONS = ("weight_decay", "momentum", "dampening", "beta1", "beta2", "eps")  # One that is 0 costs nothing.
SETTINGS = ("lr", *OPTIONS)
_Factor: TypeAlias = View | float
# Updates one parameter, given its place in its group, its weights, its gradient and its moments.
_Rule: TypeAlias = Callable[[int, View, View, Sequence[View]], None]


class UpdateState(NamedTuple):
    settings: Sequence[Mapping[str, _Factor]]  # Of each group. A number is fixed, and "lr" is always a view.
    steps: View | None  # A count for each of the optimizer's parameters.
    moments: Mapping[int, Sequence[View]]  # By the `id` of PyTorch's parameter.


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def setting(group: Mapping[str, Any], key: str) -> float:
    if key.startswith("beta"):
        return float(group.get("betas", (0, 0))[key == "beta2"])
    return float(group.get(key) or 0)


def moment_keys(group: Mapping[str, Any]) -> Sequence[str]:
    if "betas" in group:
        return "exp_avg", "exp_avg_sq"
    return ("momentum_buffer",) if group["momentum"] else ()


def step_counts(optimizer: torch.optim.Optimizer) -> list[int]:
    """SGD keeps no count, and needs to know only whether it has begun."""
    known = [optimizer.state.get(each, {}) for each in parameters_of(optimizer)]
    steps = [torch.as_tensor(each["step"]) for each in known if "step" in each]
    # Together, since each look at a GPU waits for it.
    counts = iter(torch.stack([step.to(steps[0].device) for step in steps]).tolist() if steps else ())
    return [
        int(next(counts) if "step" in each else each.get("momentum_buffer") is not None) for each in known
    ]


def refusals_of(optimizer: torch.optim.Optimizer) -> Iterator[Refusal]:
    name = type(optimizer).__qualname__
    if type(optimizer) not in _KINDS:
        yield Refusal(name, "the optimizer", "it must be torch.optim's SGD, Adam or AdamW")
    elif any(group.get("amsgrad") for group in optimizer.param_groups):
        yield Refusal(name, "the optimizer", "it has amsgrad")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        yield Refusal("a step hook", "the optimizer", _BETWEEN_RUNS)
    hooks = *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()
    if not all(is_pytorchs_own(each) or _is_our_own(each) for each in hooks):
        yield Refusal("a global step hook", "every optimizer", _BETWEEN_RUNS)
    if type(optimizer) in _KINDS and not is_pytorchs_own(optimizer.step):
        yield Refusal("a replaced step method", "the optimizer", _BETWEEN_RUNS)


def _is_our_own(hook: object) -> bool:
    """The back end of `torch.compile` has one, to notice the writes that PyTorch does not count."""
    return getattr(hook, "__module__", None) == "scheduler.frontends.dynamo.freezing"


class Update:
    """`weights` are by the `id` of PyTorch's parameter.

    Make it before the gradients. It then works out all that needs none of them, such as Adam's step sizes, so
    that each weight can be updated in one pass as soon as its gradient exists.
    """

    def __init__(
        self, p: Program, optimizer: torch.optim.Optimizer, weights: Mapping[int, View], state: UpdateState
    ) -> None:
        self._p, self._optimizer, self._weights, self._state = p, optimizer, weights, state
        self._types = list(dict.fromkeys(wide_type(each.dtype) for each in weights.values()))
        self._counts = None  # With this step.
        if state.steps is not None:
            self._counts = state.steps + np.array(
                [id(each) in weights for each in parameters_of(optimizer)], np.int64
            )
        steps, first = None if self._counts is None else p.cast(self._counts, np.float64), 0
        self._rules: list[_Rule] = []
        for group, settings in zip(optimizer.param_groups, state.settings, strict=True):
            own = None if steps is None else steps[first : first + len(group["params"])]
            self._rules.append((self._adam if "betas" in group else self._sgd)(group, settings, own))
            first += len(group["params"])

    def add_commands(self, gradients: Mapping[int, View]) -> None:
        editor = editor_of(self._p)
        if self._counts is not None:
            self._p.copy(self._counts, out=self._state.steps)
        for group, rule in zip(self._optimizer.param_groups, self._rules, strict=True):
            for place, parameter in enumerate(group["params"]):
                if (gradient := gradients.get(id(parameter))) is not None:
                    weights, moments = self._weights[id(parameter)], self._state.moments[id(parameter)]
                    editor.name = weights.buffer.name.rpartition(".")[0] or None  # "fc" for "fc.weight".
                    rule(place, weights, -gradient if group["maximize"] else gradient, moments)
        editor.name = None

    def _by_type(self, factor: Any) -> dict[DType, Any]:
        is_view = isinstance(factor, View)
        return {each: as_type(factor, each) if is_view else factor for each in self._types}

    def _add(self, first: View, second: View, factors: Mapping[DType, _Factor]) -> View:
        factor = factors[second.dtype]
        return first + second * factor if isinstance(factor, View) else self._p.add(first, second, factor)

    def _wide(self, view: View) -> View:
        return as_type(view, wide_type(view.dtype))

    def _store(self, value: View, target: View) -> View:
        return self._wide(self._p.cast(value, target.dtype, out=target))

    def _sgd(self, group: Mapping[str, Any], settings: Mapping[str, _Factor], steps: View | None) -> _Rule:
        rates, decay, momentum = (self._by_type(settings[key]) for key in ("lr", "weight_decay", "momentum"))
        shares = None
        if steps is not None and group["dampening"]:  # The first gradient starts the momentum undamped.
            shares = self._by_type(1 - settings["dampening"] * (1 - self._p.relu(2 - steps)))

        def rule(place: int, weights: View, gradient: View, moments: Sequence[View]) -> None:
            old, change = self._wide(weights), self._wide(gradient)
            change = self._add(change, old, decay) if group["weight_decay"] else change
            for velocity in moments:
                damped = change if shares is None else change * shares[old.dtype][place]
                latest = self._store(self._add(damped, self._wide(velocity), momentum), velocity)
                change = self._add(change, latest, momentum) if group["nesterov"] else latest
            self._store(old - change * rates[old.dtype], weights)

        return rule

    def _adam(self, group: Mapping[str, Any], settings: Mapping[str, Any], steps: View | None) -> _Rule:
        assert steps is not None
        p, betas, has_decay = self._p, (settings["beta1"], settings["beta2"]), bool(group["weight_decay"])
        is_decoupled = isinstance(self._optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")
        with np.errstate(divide="ignore"):
            of_mean, of_square = (
                1 - p.exp(steps * (np.log(beta) if isinstance(beta, View) else float(np.log(beta))))
                for beta in betas
            )
        rate = p.cast(settings["lr"], np.float64)
        factors = rate / of_mean, 1 / p.sqrt(of_square), 1 - rate * settings["weight_decay"]
        sizes, unbiasing, shrinking = map(self._by_type, factors)
        decay, eps, *kept = map(self._by_type, (settings["weight_decay"], settings["eps"], *betas))
        taken = [self._by_type(1 - beta) for beta in betas]

        def rule(place: int, weights: View, gradient: View, moments: Sequence[View]) -> None:
            old, gradient, (mean, square) = self._wide(weights), self._wide(gradient), moments
            dtype = old.dtype
            gradient = self._add(gradient, old, decay) if has_decay and not is_decoupled else gradient
            mean = self._store(self._add(self._wide(mean) * kept[0][dtype], gradient, taken[0]), mean)
            square = self._store(
                self._add(self._wide(square) * kept[1][dtype], gradient * gradient, taken[1]), square
            )
            spread = p.sqrt(square) * unbiasing[dtype][place] + eps[dtype]
            change = mean / spread * sizes[dtype][place]
            self._store((old * shrinking[dtype] if has_decay and is_decoupled else old) - change, weights)

        return rule
