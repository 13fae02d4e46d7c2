"""The gradients that wait for an update, summed over batches and then over processes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import compress

import torch
from torch import distributed

from scheduler.frontends.steps import aligned_starts
from scheduler.frontends.training.recipe import Recipe


def gradient_name(parameter: str) -> str:
    return f"{parameter}:grad"


def start_alike(recipe: Recipe) -> None:
    """Every process takes the first one's weights and buffers."""
    for tensor in (*recipe.model.parameters(), *recipe.model.buffers()):
        if tensor.layout == torch.strided:
            dense = tensor.detach().contiguous()
            distributed.broadcast(dense, group=recipe.process_group, group_src=0)
            if not tensor.is_contiguous() and not torch.equal(tensor, dense):
                tensor.detach().copy_(dense)


class Gradients:
    """Those of one type are parts of one vector, so that one call reduces them all.

    Until the update each is its parameter's `.grad`, so `zero_grad` drops it, as it would in PyTorch's loop.
    """

    def __init__(self, recipe: Recipe, parameters: Mapping[str, torch.Tensor]) -> None:
        self.parameters, self._group = parameters, recipe.process_group
        self._kinds = _kinds_of(parameters)
        self.batches = 0
        self.reached: set[str] = set()  # The parameters that have had a gradient since the last update.
        self.has_overflowed = False
        self.tensors: dict[str, torch.Tensor] = {}
        self._vectors: list[torch.Tensor] = []
        by_type = defaultdict(list)
        for name, parameter in self.parameters.items():
            by_type[parameter.dtype, parameter.device].append(name)
        for (dtype, place), names in by_type.items():
            *starts, size = aligned_starts([parameters[name].numel() for name in names], dtype.itemsize)
            self._vectors.append(torch.zeros(size, dtype=dtype, device=place))
            for name, start in zip(names, starts, strict=True):
                like = torch.empty_like(self.parameters[name], device="meta")
                self.tensors[gradient_name(name)] = self._vectors[-1].as_strided(
                    like.shape, like.stride(), start
                )

    def are_for(self, parameters: Mapping[str, torch.Tensor]) -> bool:
        return _kinds_of(parameters) == self._kinds

    def is_grad_of(self, name: str) -> bool:
        return name in self.reached and self.parameters[name].grad is self.tensors[gradient_name(name)]

    def follow_zero_grad(self) -> bool:
        """Whether it has dropped all the batches so far."""
        dropped = {name for name in self.reached if not self.is_grad_of(name)}
        for name in dropped:
            self.tensors[gradient_name(name)].zero_()
        self.reached -= dropped
        if not self.reached:
            self.batches, self.has_overflowed = 0, False
        return bool(dropped) and not self.reached

    def count_batch(self, reached: Iterable[str], has_overflowed: bool) -> None:
        self.batches += 1
        self.has_overflowed |= has_overflowed
        self._reach(reached)

    def reduce(self) -> None:
        """The processes also learn of each other's overflows, and of parameters that only some reached."""
        flags = [self.has_overflowed, *(name in self.reached for name in self.parameters)]
        counts = torch.tensor(flags, dtype=torch.int32, device=self._vectors[0].device)
        for tensor in (counts, *self._vectors):
            distributed.all_reduce(tensor, group=self._group)
        self.has_overflowed, *are_reached = map(bool, counts.tolist())
        self._reach(compress(self.parameters, are_reached))

    def clear(self) -> None:
        for name in self.reached:
            self.parameters[name].grad = None
        self.batches, self.reached, self.has_overflowed = 0, set(), False
        for vector in self._vectors:
            vector.zero_()

    def _reach(self, names: Iterable[str]) -> None:
        for name in set(names) - self.reached:
            self.parameters[name].grad = self.tensors[gradient_name(name)]
            self.reached.add(name)


def _kinds_of(parameters: Mapping[str, torch.Tensor]) -> dict[str, object]:
    return {name: (id(each), each.shape, each.dtype, each.device) for name, each in parameters.items()}
