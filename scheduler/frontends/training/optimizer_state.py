"""An optimizer's state as plans' state. Moments are used in place, and numbers copied at each call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from scheduler.frontends.optimizers import (
    OPTIONS,
    SETTINGS,
    UpdateState,
    moment_keys,
    parameters_of,
    refusals_of,
    setting,
    step_counts,
)
from scheduler.frontends.translation import external_state
from scheduler.program import Program

_SETTINGS, _STEPS = "optimizer:settings", "optimizer:steps"
_SWITCHES = ("nesterov", "maximize", "decoupled_weight_decay")


def structure_of(optimizer: torch.optim.Optimizer) -> object:
    """All of an optimizer that decides the commands of its update."""
    keys = () if any(refusals_of(optimizer)) else (*OPTIONS, *_SWITCHES)
    return [
        ([*map(id, group["params"])], [bool(setting(group, key)) for key in keys])
        for group in optimizer.param_groups
    ]


class OptimizerState:
    def __init__(self, optimizer: torch.optim.Optimizer, place: torch.device) -> None:
        self._optimizer, groups = optimizer, optimizer.param_groups
        self._parameters = parameters_of(optimizer)
        self._keys = {id(each): moment_keys(group) for group in groups for each in group["params"]}
        self._settings = torch.zeros(len(groups), len(SETTINGS), dtype=torch.float64, device=place)
        self._steps = torch.zeros(len(self._parameters), dtype=torch.int64, device=place)
        # The moments of a parameter that has had no step. The optimizer gets them once it has had one.
        self._new: dict[tuple[int, str], torch.Tensor] = {}

    def tensors(self, trained: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        tensors = {_SETTINGS: self._settings, _STEPS: self._steps}
        for name, parameter in trained.items():
            known = self._optimizer.state.get(parameter, {})
            for key in self._keys[id(parameter)]:
                if known.get(key) is not None:
                    self._new.pop((id(parameter), key), None)
                elif (id(parameter), key) not in self._new:
                    self._new[id(parameter), key] = torch.zeros_like(parameter)
                tensors[f"{name}:{key}"] = self._new.get((id(parameter), key), known.get(key))
        return tensors

    def declare(self, p: Program, trained: Mapping[str, torch.Tensor]) -> UpdateState:
        """A setting that is 0 stays a number, so that its arithmetic is left out."""
        views = {name: external_state(p, name, tensor) for name, tensor in self.tensors(trained).items()}
        settings = [
            {
                key: views[_SETTINGS][number, at] if key == "lr" or setting(group, key) else 0.0
                for at, key in enumerate(SETTINGS)
            }
            for number, group in enumerate(self._optimizer.param_groups)
        ]
        moments = {
            id(each): [views[f"{name}:{key}"] for key in self._keys[id(each)]]
            for name, each in trained.items()
        }
        return UpdateState(settings, views[_STEPS], moments)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The plan's counts tell which parameters it has updated, even if it is interrupted."""
        values = [[setting(group, key) for key in SETTINGS] for group in self._optimizer.param_groups]
        self._settings.copy_(torch.tensor(values, dtype=torch.float64))
        before = step_counts(self._optimizer)
        self._steps.copy_(torch.tensor(before))
        try:
            yield
        finally:
            counts = zip(self._parameters, before, self._steps.tolist(), strict=True)
            self._count_step({id(parameter) for parameter, old, new in counts if new != old})

    def _count_step(self, updated: set[int]) -> None:
        steps = []
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in updated or not (keys := self._keys[id(parameter)]):
                    continue
                known = self._optimizer.state[parameter]
                if "betas" in group:
                    if "step" not in known:
                        place = parameter.device if group["fused"] or group["capturable"] else "cpu"
                        known["step"] = torch.zeros((), dtype=torch.float32, device=place)
                    steps.append(known["step"])
                for key in keys if self._new else ():
                    known[key] = self._new.pop((id(parameter), key), known.get(key))
        if steps and all(each.is_cpu for each in steps):  # There a number would become a tensor for each.
            torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1)
        elif steps:
            torch._foreach_add_(steps, 1)
