"""Runs a plan on PyTorch's tensors, where they lie."""

from collections.abc import Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from scheduler.frontends.dynamo.settings import OP, RECORDS
from scheduler.ir import Buffer, View
from scheduler.ir.geometry import Order, Placement, Shape
from scheduler.plan import Plan, executor_of


class Layout(NamedTuple):
    """A plan's buffer is dense, and has a tensor's axes in the order of their strides."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: Any
    device: Any

    @staticmethod
    def like(tensor: torch.Tensor, device: Any, may_repeat: bool = False) -> "Layout":
        """With `may_repeat`, an axis that is expanded has one element."""
        pairs = [*zip(tensor.shape, tensor.stride(), strict=True)]
        shape = tuple(min(size, 1) if may_repeat and not stride else size for size, stride in pairs)
        own = Layout(shape, tensor.stride(), tensor.dtype, device)
        dense = Placement.dense(shape, own.order).strides
        strides = (new if size > 1 else old for size, old, new in zip(shape, own.strides, dense, strict=True))
        return own._replace(strides=(*strides,)) if 0 not in shape else own

    @staticmethod
    def of(buffer: Buffer, device: Any) -> "Layout":
        dtype = getattr(torch, buffer.dtype.name)
        return Layout(buffer.shape, torch.empty(buffer.shape, device="meta").stride(), dtype, device)

    @property
    def order(self) -> Order:
        """An axis of one element stays where it is, and an expanded one goes outermost."""
        longer = [axis for axis, size in enumerate(self.shape) if size != 1]
        by_stride = iter(sorted(longer, key=lambda axis: (self.strides[axis] > 0, -self.strides[axis])))
        return tuple(next(by_stride) if axis in longer else axis for axis in range(len(self.shape)))

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def seen_in(self, stored: View) -> View:
        return stored.transpose(np.argsort(self.order).tolist())

    def new(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def fits(self, tensor: torch.Tensor) -> bool:
        if tensor.dtype != self.dtype or tensor.device != self.device or tensor.is_conj() or tensor.is_neg():
            return False
        axes = zip(self.shape, self.strides, tensor.shape, tensor.stride(), strict=True)
        return all(size <= 1 or (size, stride) == (own, step) for size, stride, own, step in axes)

    def holding(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it lies this way, and else a copy."""
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        if self.fits(tensor) and not tensor._is_zerotensor():
            return tensor
        once = tuple(slice(1 if size == 1 else None) for size in self.shape)
        return self.new().copy_(tensor.detach()[once])


def memory_at(address: int, count: int, dtype: str) -> Any:
    """An array that does not keep the memory alive."""
    interface = {"data": (address, False), "shape": (count,), "typestr": dtype, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)) if address else np.empty(count, dtype)


@lru_cache(4096)
def _pointer(address: int) -> Any:
    """A script takes only the address of each block, so any tensor that lies there can use this."""
    return memory_at(address, 1, "|b1")


class Runner:
    def __init__(self, plan: Plan, device: Any, layouts: Mapping[str, Layout]) -> None:
        """`layouts` has those of the outputs that are not contiguous."""
        self.plan, self._executor = plan, executor_of(plan)
        self._executor.skip_reclaiming()
        self._buffers = [*self._executor.inputs.values(), *self._executor.outputs.values()]
        outputs = self._executor.outputs.items()
        self.outputs = {name: layouts.get(name) or Layout.of(each, device) for name, each in outputs}

    def run(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Each value must lie as its input does."""
        executor, results = self._executor, {name: each.new() for name, each in self.outputs.items()}
        tensors = [*map(values.__getitem__, executor.inputs), *results.values()]
        for plans in [*RECORDS.values()]:
            plans.append(self.plan)
        with executor.device.lock:
            if executor.device.context is None:
                arrays = map(_pointer, map(torch.Tensor.data_ptr, tensors))
                executor.run(dict(zip(self._buffers, arrays, strict=True)), 0)
            else:
                self._run_on_gpu(tensors)
        return results

    def _run_on_gpu(self, tensors: list[torch.Tensor]) -> None:
        """A tensor that is not aligned goes through a copy."""
        device, arrays, copied = self._executor.device, {}, []
        stream = device.stream(None, tensors)
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            stored = tensor.detach().as_strided((buffer.size,), (1,)).view(buffer.shape)
            arrays[buffer] = array = device.take(
                OP, repr(buffer.name), stored, stream, not buffer.is_read_only
            )
            if not device.is_usable(array):
                arrays[buffer] = device.stand_in(buffer, stream)
                copied += [] if buffer.is_read_only else [(array, arrays[buffer])]
                if buffer.role == "input":
                    device.copy(arrays[buffer], array, stream)
        self._executor.run(arrays, stream)
        for array, stand_in in copied:
            device.copy(array, stand_in, stream)
