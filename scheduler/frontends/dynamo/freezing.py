"""Notices a change to the weights that a plan has made constants of.

PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor a fused optimizer's. So
every optimizer's step is noted, and on the CPU some of each weight's values are compared too.
"""

import weakref
from collections.abc import Sequence
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from scheduler.frontends.dynamo.tensors import Layout, memory_at

_address, _version = torch.Tensor.data_ptr, attrgetter("_version")
_WORD = 4  # Bytes.
# Each call compares about this many words, which takes some tens of microseconds. A weight that is larger
# than its share has runs of words compared, which are spread evenly over it and include both its ends.
_WORDS, _RUN, _LEAST_RUNS = 2**14, 8, 4
_WATCHED: list[weakref.ref["Frozen"]] = []


def can_freeze(tensor: torch.Tensor) -> bool:
    """PyTorch counts no write at all to a tensor that was made in inference mode."""
    is_dense = Layout.like(tensor, tensor.device).fits(tensor)
    return bool(tensor.numel()) and is_dense and not tensor.is_inference()


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_note_step))


def _note_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    if watched := [frozen for each in _WATCHED.copy() if (frozen := each())]:
        weights = (each for group in optimizer.param_groups for each in group["params"])
        trained = (each for each in weights if each.requires_grad or each.grad is not None)
        storages = {torch._C._storage_address(each) for each in trained if torch._C._has_storage(each)}
        for frozen in watched:
            frozen.note_writes_to(storages)


class Frozen:
    def __init__(self, inputs: Sequence[Any], places: Sequence[int]) -> None:
        self.places, tensors = places, [inputs[place] for place in places]
        self.just_changed: set[int] = set()  # Those whose change led to this, until a call finds no other.
        self._addresses, self._versions = [*map(_address, tensors)], [*map(_version, tensors)]
        self._storage_addresses, self._stepped = [*map(torch._C._storage_address, tensors)], set[int]()
        # Once one has gone, another may get its address.
        self._gone: list[Any] = []
        self._storages = [weakref.ref(each.untyped_storage(), self._gone.append) for each in tensors]
        on_cpu = {place: inputs[place] for place in places if inputs[place].is_cpu}
        words = [*_sampled_words([*on_cpu.values()])]
        self._owners = np.repeat([*on_cpu], [*map(len, words)])
        addresses = np.concatenate(words) if words else np.zeros(0, np.int64)
        first = int(addresses.min()) if words else 0
        self._indices = addresses - first
        self._memory = memory_at(first * _WORD, int(self._indices.max(initial=0)) + 1, "<u4")
        self._values = self._memory.take(self._indices).tobytes()
        _watch_optimizers()
        _WATCHED.append(weakref.ref(self, _WATCHED.remove))

    @property
    def is_gone(self) -> bool:
        return bool(self._gone)

    def is_of(self, inputs: Sequence[Any]) -> bool:
        """Whether these are the same tensors, and not those of another module."""
        return not self._gone and [*map(_address, map(inputs.__getitem__, self.places))] == self._addresses

    def note_writes_to(self, storages: set[int]) -> None:
        self._stepped.update(compress(self.places, map(storages.__contains__, self._storage_addresses)))

    def holds(self, inputs: Sequence[Any]) -> bool:
        """Whether a call on these inputs can use the constants."""
        if not self.is_of(inputs) or self.changed(inputs):
            return False
        self.just_changed = set()
        return True

    def changed(self, inputs: Sequence[Any]) -> set[int]:
        """The places of those that have been written. They must be the same tensors."""
        versions = [*map(_version, map(inputs.__getitem__, self.places))]
        values = self._memory.take(self._indices)
        if versions == self._versions and values.tobytes() == self._values:
            return self._stepped
        counted = (
            at for at, new, old in zip(self.places, versions, self._versions, strict=True) if new != old
        )
        differing = self._owners[values != np.frombuffer(self._values, values.dtype)]
        return self._stepped.union(counted, differing.tolist())


def _sampled_words(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """For each tensor, addresses that are counted in words. A mapped file may start one inside a word."""
    sizes = [-(-(each.data_ptr() % _WORD + each.nbytes) // _WORD) for each in tensors]
    share = _WORDS if sum(sizes) <= _WORDS else max(_WORDS // 4 // len(sizes), _RUN * _LEAST_RUNS)
    words = []
    for tensor, size in zip(tensors, sizes, strict=True):
        starts = np.linspace(0, size - _RUN, share // _RUN).astype(np.int64)
        places = np.arange(size) if size <= share else (starts[:, None] + np.arange(_RUN)).ravel()
        words.append(tensor.data_ptr() // _WORD + places)
    return words
