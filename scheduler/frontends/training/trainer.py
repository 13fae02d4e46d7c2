"""One call of a `TrainStep`: follow what has changed, run the batch, and update if it is time to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from pykernels._internal import DType
from scheduler.frontends.refusals import listed
from scheduler.frontends.training.batch import Batch
from scheduler.frontends.training.gradients import Gradients, start_alike
from scheduler.frontends.training.plans import Plans
from scheduler.frontends.training.recipe import OP, Recipe, narrow_type
from scheduler.inspection import warn
from scheduler.plan import Plan

_REPEATS_BEFORE_WARNING = 3  # In as many calls in a row.
_LONGEST_PATH = 80  # A key in one may be a whole tensor.


@contextmanager
def _in_own_name() -> Iterator[None]:
    """Errors name the call that the user made."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (re.sub(r"^(from_torch|compile|run): ", f"{OP}: ", error.args[0]), *error.args[1:])
        raise


class Trainer:
    @_in_own_name()
    def __init__(self, recipe: Recipe, options: Mapping[str, Any]) -> None:
        self.last_plan: Plan | None = None
        self._recipe, self._options = recipe, options
        self._plans = Plans(recipe, options)
        self._last_signature: Sequence[Any] | None = None
        self._traces_in_a_row = self._drops_in_a_row = 0
        if recipe.process_group is not None:
            start_alike(recipe)

    @_in_own_name()
    def step(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        if not torch.is_grad_enabled():
            raise RuntimeError(f"{OP}: it trains, but gradients are turned off; to evaluate, call the model")
        batch, dtype = Batch(self._recipe.model, args, kwargs), self._recipe.dtype or self._autocast_type()
        with torch.autocast(self._plans.state.place.type, enabled=False):
            self._follow_zero_grad()
            plans = self._current_plans(batch)
            plan = self._plan_for(batch, dtype)
            loss = plans.state.run(plan, batch.tensors)
            self.last_plan, self._last_signature = plan, batch.signature
            self._drop_stray_gradients()
            if sums := plans.state.sums:
                sums.count_batch(plans.trained_by(plan), plans.state.counters.has_overflowed)
                if sums.batches == self._recipe.accumulate:
                    self._update(sums)
        self._recipe.optimizer._opt_called = True  # Or a scheduler warns that it was stepped first.
        return loss

    def _follow_zero_grad(self) -> None:
        sums = self._plans.state.sums
        is_dropped = sums is not None and sums.follow_zero_grad()
        self._drops_in_a_row = self._drops_in_a_row + 1 if is_dropped else 0
        if self._drops_in_a_row == _REPEATS_BEFORE_WARNING:
            warn(
                f"{OP}: zero_grad() drops each batch's gradients before {self._recipe.accumulate} have added "
                "up, so the step never updates; take zero_grad() and optimizer.step() out of your loop"
            )

    def _autocast_type(self) -> DType | None:
        kind = self._plans.state.place.type
        return narrow_type(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)

    def _current_plans(self, batch: Batch) -> Plans:
        old, recipe, sums = self._plans, self._recipe, self._plans.state.sums
        if changes := old.traces.changes(batch) or old.state.changes():
            new = Plans(recipe, self._options, sums)
            if sums and sums.batches and new.state.sums is not sums:
                raise RuntimeError(
                    f"{OP}: the parameters to train have changed ({listed(changes)}), but {sums.batches} "
                    f"of {recipe.accumulate} batches are waiting for an update; change them just after one"
                )
            if lost := new.state.replaced_since(old.state):
                warn(f"{OP}: {listed(lost)} was replaced by one that the optimizer lacks, and is not trained")
            old.close()
            self._plans, self.last_plan = new, None
        elif self._last_signature and not old.traces.knows(batch):
            changes = batch.differences_from(self._last_signature)
        self._traces_in_a_row = self._traces_in_a_row + 1 if changes else 0
        if self._traces_in_a_row == _REPEATS_BEFORE_WARNING:
            paths = (path.partition("[")[0] if len(path) > _LONGEST_PATH else path for path in changes)
            warn(
                f"{OP}: each call is traced and compiled again, which is slow, since {listed(paths)} keeps "
                "changing. Pass such a value as a tensor, or register it as a buffer or a submodule and "
                "change it in place; if forward does not use it, keep it outside the model"
            )
        return self._plans

    def _plan_for(self, batch: Batch, dtype: DType | None) -> Plan:
        """The update that will follow is compiled first, so that a failure to do so changes nothing."""
        plans = self._plans
        plan, sums = plans.for_batch(batch, dtype), plans.state.sums
        if sums and plans.state.optimizer and sums.batches + 1 == self._recipe.accumulate:
            plans.for_update({*sums.reached, *plans.trained_by(plan)})
            return plans.for_batch(batch, dtype)
        return plan

    def _drop_stray_gradients(self) -> None:
        sums = self._plans.state.sums
        stray = {
            name: each
            for name, each in self._plans.state.trainable.items()
            if each.grad is not None and not (sums and sums.is_grad_of(name))
        }
        used = [name for name, each in stray.items() if each.grad.count_nonzero()]
        for parameter in stray.values():
            parameter.grad = None
        if used:
            warn(
                f"{OP}: {listed(used)} had a .grad already, which is dropped rather than added to; "
                "make every term a part of the model's loss, or call optimizer.zero_grad() first"
            )

    def _update(self, sums: Gradients) -> None:
        try:
            if self._recipe.process_group is not None:
                sums.reduce()
            if sums.has_overflowed:
                return
            if self._plans.state.optimizer:
                self._plans.state.run(self._plans.for_update(sums.reached), ())
                return
            if self._recipe.max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(sums.parameters.values(), self._recipe.max_grad_norm)
            self._recipe.optimizer.step()
        finally:
            sums.clear()
