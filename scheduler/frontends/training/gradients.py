"""The gradients that wait for an update, summed over batches and then over processes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

import torch
from torch import distributed

from scheduler.frontends.training.recipe import Recipe
from scheduler.ir import ALIGNMENT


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
    """Those of one type are parts of one vector, so that one call reduces them all."""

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
            unit = ALIGNMENT // dtype.itemsize
            *starts, size = accumulate(
                (-(-self.parameters[n].numel() // unit) * unit for n in names), initial=0
            )
            self._vectors.append(torch.zeros(size, dtype=dtype, device=place))
            for name, start in zip(names, starts, strict=True):
                like = torch.empty_like(self.parameters[name], device="meta")
                self.tensors[gradient_name(name)] = self._vectors[-1].as_strided(
                    like.shape, like.stride(), start
                )

    def are_for(self, parameters: Mapping[str, torch.Tensor]) -> bool:
        return _kinds_of(parameters) == self._kinds

    def count_batch(self, reached: Iterable[str], has_overflowed: bool) -> None:
        self.batches += 1
        self.reached.update(reached)
        self.has_overflowed |= has_overflowed

    def reduce(self) -> None:
        """The processes also learn of each other's overflows, and of parameters that only some reached."""
        flags = [self.has_overflowed, *(name in self.reached for name in self.parameters)]
        counts = torch.tensor(flags, dtype=torch.int32, device=self._vectors[0].device)
        for tensor in (counts, *self._vectors):
            distributed.all_reduce(tensor, group=self._group)
        self.has_overflowed, *are_reached = map(bool, counts.tolist())
        self.reached = {
            name for name, is_reached in zip(self.parameters, are_reached, strict=True) if is_reached
        }

    def clear(self) -> None:
        self.batches, self.reached, self.has_overflowed = 0, set(), False
        for vector in self._vectors:
            vector.zero_()


def _kinds_of(parameters: Mapping[str, torch.Tensor]) -> dict[str, object]:
    return {name: (id(each), each.shape, each.dtype, each.device) for name, each in parameters.items()}
