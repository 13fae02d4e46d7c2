"""The arguments of one call: its tensors, which are a plan's inputs, and all else, which a trace fixes."""

import inspect
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_unflatten

from scheduler.frontends.importing import examples_for
from scheduler.frontends.tracing.arguments import Arguments, tensors_in
from scheduler.frontends.tracing.sparse import is_sparse
from scheduler.frontends.training.recipe import OP

_FIXED = (Number, np.bool_, str, bytes, type(None), Enum, torch.dtype, torch.device)
_FUNCTIONS = (FunctionType, BuiltinFunctionType)


@dataclass(frozen=True)
class _Fixed:
    """A sparse tensor is a constant of the plan, for as long as it is the same one and is not written."""

    identity: int
    version: int
    tensor: torch.Tensor = field(compare=False)  # So that no other takes its `id`.


def _is_input(leaf: object) -> bool:
    return torch.is_tensor(leaf) and not is_sparse(leaf)


class Batch:
    def __init__(self, model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._model = model
        leaves, self._structure = tree_flatten((args, dict(kwargs)))
        self._leaves = [torch.from_numpy(np.array(x)) if isinstance(x, np.ndarray) else x for x in leaves]
        self.tensors: list[torch.Tensor] = [each for each in self._leaves if _is_input(each)]
        self.shapes = tuple(each.shape for each in self.tensors)
        # Batches of one signature can share a trace.
        self.signature = (str(self._structure), *map(self._kind_of, range(len(leaves)), self._leaves))

    def arguments(self, taken: Container[str]) -> Arguments:
        """Each input is named after its argument, unless that name is taken."""
        inputs: dict[str, torch.Tensor] = {}
        for name, leaf in zip(self._names(), self._leaves, strict=True):
            while name in taken or name in inputs:
                name += "'"
            if _is_input(leaf):
                inputs[name] = leaf.contiguous()
        fixed = [_INPUT if _is_input(each) else each for each in self._leaves]
        return _Nested(examples_for(self._model, inputs), None, None, self._structure, fixed)

    def functions(self) -> dict[str, object]:
        return {
            name: it
            for name, it in zip(self._names(), self._leaves, strict=True)
            if isinstance(it, _FUNCTIONS)
        }

    def differences_from(self, signature: Sequence[Hashable]) -> list[str]:
        """The names of the arguments that have other fixed values, or other types, in that signature."""
        pairs = zip(self._names(), self.signature[1:], signature[1:], strict=False)
        return [name for name, own, theirs in pairs if own != theirs and signature[0] == self.signature[0]]

    def _kind_of(self, place: int, leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            if leaf.requires_grad:
                raise ValueError(
                    f"{OP}: the argument {self._names()[place]} requires grad, but would get none; "
                    "compute it inside the model, or pass its .detach()"
                )
            return (leaf.dtype, leaf.ndim) if _is_input(leaf) else _Fixed(id(leaf), leaf._version, leaf)
        if not isinstance(leaf, _FIXED + _FUNCTIONS):
            raise TypeError(
                f"{OP}: the argument {self._names()[place]} is a {type(leaf).__name__}, but must be a "
                "tensor, a number, a str, None, a function, or a plain list, tuple or dict of those"
                + "; pass it with ** or as dict(...)"
                * isinstance(leaf, Mapping)
            )
        return leaf if isinstance(leaf, _FUNCTIONS) else (type(leaf), repr(leaf))

    def _names(self) -> list[str]:
        parameters = inspect.signature(self._model.forward).parameters.values()
        positional = {at: each.name for at, each in enumerate(parameters) if each.kind < each.VAR_POSITIONAL}
        paths = tree_flatten_with_path(tree_unflatten([0] * len(self._leaves), self._structure))[0]
        return [
            (key.key if side.idx else positional.get(key.idx, f"args[{key.idx}]")) + keystr(rest)
            for (side, key, *rest), _ in paths
        ]


_INPUT = object()


@dataclass(frozen=True)
class _Nested(Arguments):
    structure: Any
    leaves: Sequence[object]  # The fixed values, with `_INPUT` in each tensor's place.

    def call(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> object:
        given = iter(inputs)
        leaves = [next(given) if each is _INPUT else each for each in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return module(*args, **kwargs)

    def results_in(self, result: object, is_training: bool) -> dict[str, torch.Tensor]:
        return dict(zip(["output"], tensors_in(result), strict=False))
