"""`scheduler.TrainStep`. Its work is in `training/`, which imports PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from pykernels._internal import WarnsOfAssignment
from scheduler.plan import Plan

if TYPE_CHECKING:
    import torch


class TrainStep(WarnsOfAssignment):
    """`loss = step(*args, **kwargs)` does forward, `backward()`, clipping, `step()` and `zero_grad()`.

    The loss is the model's result, or the first tensor in it. The step works in the model's and the
    optimizer's own tensors, on their device, and reads the optimizer's groups at each call.

    `dtype` is float16 or bfloat16, for mixed precision. `max_grad_norm` clips the norm of all the gradients.
    With `accumulate=n`, each n-th call updates the weights, by the mean gradient. With a `process_group` that
    mean is also over its processes. `options` are those of `compile`, such as `memory_budget`.
    """

    _ASSIGNMENT_ADVICE = dict.fromkeys(
        ("model", "optimizer", "dtype", "max_grad_norm", "accumulate", "process_group", "memory_budget"),
        "make a new TrainStep with it",
    )

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        dtype: object = None,
        max_grad_norm: float | None = None,
        accumulate: int = 1,
        process_group: torch.distributed.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        from scheduler.frontends.training import Trainer, checked_recipe

        recipe = checked_recipe(model, optimizer, dtype, max_grad_norm, accumulate, process_group)
        self._trainer = Trainer(recipe, options)

    @property
    def plan(self) -> Plan | None:
        """The plan that ran the last batch. It is None until the first call."""
        return self._trainer.last_plan

    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Trains on the model's result for these arguments, and returns that loss."""
        return self._trainer.step(args, kwargs)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "TrainStep: it cannot be copied or pickled, and has nothing to keep; save the model and the "
            "optimizer, and make a new step for them"
        )
