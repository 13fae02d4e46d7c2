"""The few numbers that a step keeps for itself: dropout's random key, and float16's loss scale.

They are kept in the optimizer's first group, so that its `state_dict` carries them to a resumed run.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from scheduler.frontends.training.recipe import Recipe
from scheduler.ir import Buffer
from scheduler.program import RANDOM_KEY

_ENTRY = "pykernels"
_SKIPPED = "loss_scale.skipped_steps"
_KEYS_A_RANK = 2**40  # Processes that are seeded alike must still drop other elements.


class Counters:
    def __init__(self, recipe: Recipe, place: torch.device) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.has_overflowed = False  # In the last run.
        self._optimizer, self._place = recipe.optimizer, place
        self._offsets = {RANDOM_KEY: recipe.rank * _KEYS_A_RANK}
        self._first: dict[str, float] = {}

    def add(self, state: Buffer) -> None:
        if state.name not in self.tensors:
            self._first[state.name] = np.asarray(state.initial).item()
            self.tensors[state.name] = torch.tensor(np.array(state.initial), device=self._place)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        group = self._optimizer.param_groups[0]
        before = self._first | group.get(_ENTRY, {})
        if RANDOM_KEY in self.tensors and RANDOM_KEY not in group.get(_ENTRY, ()):
            before[RANDOM_KEY] = int(torch.randint(2**62, (), device="cpu"))  # So `manual_seed` repeats it.
        for name, tensor in self.tensors.items():
            tensor.fill_(before[name] + self._offsets.get(name, 0))
        yield
        after = {name: tensor.item() - self._offsets.get(name, 0) for name, tensor in self.tensors.items()}
        self.has_overflowed = _SKIPPED in after and after[_SKIPPED] != before[_SKIPPED]
        if after:
            group[_ENTRY] = before | after
