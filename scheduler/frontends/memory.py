"""Where PyTorch's tensors lie in memory, and which of them share it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pykernels._internal import order_of
from scheduler.frontends.graph import Source


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it is neither sparse nor nested, so that a plan can work in its memory."""
    return bool(tensor.layout == torch.strided and not tensor.is_nested)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous in some order of its axes."""
    return bool(tensor.permute(order_of(tensor.stride())).is_contiguous())


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements there are from the first of such a tensor to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def meta_tensor(shape: Sequence[int], strides: Sequence[int], offset: int, dtype: Any) -> torch.Tensor:
    """One that lies that way, and has no memory."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if not offset:
        return tensor
    count = offset + tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.new_empty(count).as_strided(shape, strides, offset).detach()


def overlapping(tensors: Iterable[Any], sources: Iterable[Source]) -> Iterator[tuple[Any, Source]]:
    """Each of the tensors with each source that shares memory with it, which may be itself."""
    by_storage = defaultdict(list)
    for tensor in filter(_has_memory, tensors):
        by_storage[storage_of(tensor)].append(tensor)
    for source in sources:
        for tensor in by_storage.get(storage_of(source.tensor), ()) if _has_memory(source.tensor) else ():
            if (
                -_bytes_spanned(tensor)
                < tensor.data_ptr() - source.tensor.data_ptr()
                < _bytes_spanned(source.tensor)
            ):
                yield tensor, source


def aliased(tensors: Iterable[Any], sources: Iterable[Source]) -> set[int]:
    """The `id` of each tensor that shares memory with a source other than itself."""
    return {id(tensor) for tensor, each in overlapping(tensors, sources) if each.tensor is not tensor}


class Extents:
    """The bytes that each input spans."""

    def __init__(self, tensors: Mapping[int, torch.Tensor], written: Collection[int]) -> None:
        self._spans = [
            (place, _bytes_spanned(each), place in written) for place, each in tensors.items() if each.numel()
        ]

    def overlap(self, inputs: Sequence[Any]) -> bool:
        """Whether one that is written may share memory with another."""
        end = written_end = 0
        for start, nbytes, is_written in sorted([(inputs[at].data_ptr(), n, w) for at, n, w in self._spans]):
            if start < (end if is_written else written_end):
                return True
            end = max(end, start + nbytes)
            written_end = max(written_end, start + nbytes) if is_written else written_end
        return False


def _has_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.layout == torch.strided and tensor.numel() and storage_of(tensor))


def _bytes_spanned(tensor: torch.Tensor) -> int:
    return span_of(tensor.shape, tensor.stride()) * int(tensor.element_size())
