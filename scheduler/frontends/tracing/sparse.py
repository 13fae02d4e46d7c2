"""Keeps sparse tensors from the tracer, whose stand-ins for them have no entries and lack most ops.

A sparse tensor is followed as its entries, which are dense tensors, and each call on it becomes calls on
those. The module sees an empty sparse tensor of the right shape and type, which no op is ever given.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from scheduler.frontends.graph import found_in
from scheduler.frontends.tracing.entries import CONSTRUCTORS, Entries, Unsupported, result_of, untraced

# These say nothing of the entries.
_DESCRIPTIONS = {
    *(
        "shape",
        "size",
        "ndim",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "sparse_dim",
        "dense_dim",
        "__len__",
    ),
    *("dtype", "is_floating_point", "is_complex", "layout", "is_sparse", "is_sparse_csr", "is_nested"),
    *("device", "is_cuda", "is_cpu", "is_meta", "get_device", "__hash__"),
}


def is_sparse(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return value.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class SparseTensors(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`originals` has the module's own tensor, by the `id` of its stand-in. `trained` has `id`s too."""

    def __init__(self, originals: Mapping[int, torch.Tensor], trained: Collection[int]) -> None:
        super().__init__()
        self._originals, self._trained = originals, trained
        self._known: dict[int, tuple[torch.Tensor, Entries]] = {}  # It keeps each tensor, and so its `id`.

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        name = (
            getattr(function.__self__, "__name__", "") if name == "__get__" else name.removesuffix(".default")
        )
        tensors = found_in([*arguments, *keywords.values()], torch.Tensor)
        if name in _DESCRIPTIONS or not (name in CONSTRUCTORS or any(map(is_sparse, tensors))):
            return function(*arguments, **keywords)
        given = [self._followed(each) for each in arguments]
        named = {key: self._followed(each) for key, each in keywords.items()}
        return self._shown(result_of(name, given, named))

    def _followed(self, value: Any) -> Any:
        if not is_sparse(value):
            return value
        if id(value) not in self._known:
            if id(value) in self._trained and value.requires_grad:
                raise Unsupported(
                    "a sparse parameter cannot be trained; keep its values in a dense one, and call "
                    "torch.sparse_coo_tensor in forward"
                )
            if isinstance(original := self._originals.get(id(value), value), FakeTensor):
                raise Unsupported("it makes a sparse tensor whose entries depend on a dense one's values")
            self._known[id(value)] = value, Entries.of(original)
        return self._known[id(value)][1]

    def _shown(self, result: Any) -> Any:
        if not isinstance(result, Entries):
            return result
        shape, dtype, device = tuple(map(int, result.shape)), result.values.dtype, result.values.device
        with untraced():
            shown = torch.empty(shape, dtype=dtype, device=device, layout=torch.sparse_coo)
            shown = shown if result.layout == torch.sparse_coo else shown.to_sparse(layout=result.layout)
        self._known[id(shown)] = shown, result
        return shown
