"""Binds plans' state to the memory of tensors, and binds it again when a tensor moves."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from scheduler.devices.base import Native
from scheduler.frontends.memory import aliased, is_dense, is_strided, storage_of
from scheduler.frontends.tracing import named_tensors
from scheduler.frontends.training.recipe import OP
from scheduler.plan import executor_of
from scheduler.plan_cache import PlanCache

_GPU_ALIGNMENT = 16


def align(model: torch.nn.Module) -> None:
    """A mapped file can leave floats at odd addresses. They are moved once, rather than at each step."""
    sources = [each for each in named_tensors(model) if is_strided(each.tensor)]
    odd = {id(it): it for _, _, it in sources if it.data_ptr() % it.element_size()}
    for tensor in (odd[each] for each in odd.keys() - aliased(odd.values(), sources)):
        tensor.data = tensor.detach().clone()


class _Binding(NamedTuple):
    tensor: torch.Tensor
    alias: torch.Tensor  # The memory that the tensor had, which this keeps alive.
    address: int
    used: torch.Tensor  # That too, or else a stand-in, if a plan cannot work in it.
    array: Native

    def is_for(self, tensor: torch.Tensor) -> bool:
        return tensor is self.tensor and tensor.data_ptr() == self.address and tensor.is_set_to(self.alias)

    @property
    def layout(self) -> tuple[object, ...]:
        return self.used.shape, self.used.stride(), self.used.dtype


class Bindings:
    """By the names of the state."""

    def __init__(self, cache: PlanCache, place: torch.device) -> None:
        self._cache, self._place = cache, place
        self._bindings: dict[str, _Binding] = {}
        self._storages: set[int] = set()
        self._with_stand_ins: dict[str, _Binding] = {}

    @property
    def stream(self) -> object:
        """PyTorch's current one."""
        return None if self._place.type == "cpu" else torch.cuda.current_stream(self._place)

    def follow(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        """Points the plans at the tensors. It is False if they cannot be, as one's layout or type is new."""
        moved = {
            name: self._bound(name, tensor)
            for name, tensor in tensors.items()
            if not ((binding := self._bindings.get(name)) and binding.is_for(tensor))
        }
        if not moved:
            return True
        if any(self._bindings.get(name, binding).layout != binding.layout for name, binding in moved.items()):
            return False
        self._bindings |= moved
        self._storages = {storage_of(each.alias) for each in self._bindings.values()}
        self._with_stand_ins = {name: it for name, it in self._bindings.items() if it.used is not it.alias}
        for plan in self._cache.plans:
            executor_of(plan).rebind(self.arrays(moved))
        return True

    def arrays(self, names: Iterable[str]) -> dict[str, Native]:
        return {name: self._bindings[name].array for name in names}

    def apart(self, inputs: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """An input that lies in the state is copied, as the run may write there."""
        return (x.clone() if storage_of(x) in self._storages else x for x in inputs)

    @contextmanager
    def in_use(self, written: Collection[str]) -> Iterator[None]:
        stand_ins = self._with_stand_ins
        for binding in stand_ins.values():
            binding.used.copy_(binding.alias)
        try:
            yield
        finally:
            for name in stand_ins.keys() & written:
                stand_ins[name].alias.copy_(stand_ins[name].used)
            torch.autograd.graph.increment_version([self._bindings[name].tensor for name in written])

    def _bound(self, name: str, tensor: torch.Tensor) -> _Binding:
        used = alias = tensor.detach()
        if not self._is_usable(alias):
            used = torch.empty_like(alias, device=self._place)
        device = self._cache.device
        array = device.take(OP, repr(name), used, device.stream(None, [used]), True)
        return _Binding(tensor, alias, tensor.data_ptr(), used, array)

    def _is_usable(self, tensor: torch.Tensor) -> bool:
        unit = _GPU_ALIGNMENT if tensor.is_cuda else tensor.element_size()
        return tensor.device == self._place and tensor.data_ptr() % unit == 0 and is_dense(tensor)
