"""Tensors that share memory, followed by PyTorch's functionalization.

That runs eager PyTorch's own view ops. It turns a write through a view into a new value for the whole
base, and makes the base's other views again when they are next read.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from scheduler.frontends.graph import Node, found_in, swapped
from scheduler.frontends.recording import Recorder, by_schema

_aten = torch.ops.aten
_FUNCTIONALIZE = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
# Functionalization would undo these by sums that round, or as though they covered each element once.
_NOT_INVERTIBLE = {"aten.expand", "aten.unfold", "aten.as_strided"}
_SCATTERS = {
    getattr(_aten, f"{view}_scatter").default for view in ("slice", "select", "diagonal", "as_strided")
}


@dataclass(eq=False)
class Tensor:
    """One of the module's tensors, whose value changes when its memory is written."""

    first_value: Node
    viewed: Tensor | None = None  # The tensor that owns the memory, if this is a view.
    is_invertible: bool = True
    wrapper: Any = None  # PyTorch's functional tensor, from when one is first needed.

    @property
    def base(self) -> Tensor:
        return self.viewed or self


class Aliases(Recorder):
    """The calls that functionalization makes are added to `calls`, whether or not anything needs them."""

    def value_of(self, tensor: Tensor) -> Node:
        if tensor.wrapper is None:
            return tensor.first_value
        return self._value_in(tensor.wrapper)

    def run_call(self, function: Any, arguments: Sequence[Any]) -> Any:
        """Gives its results. Each is one of its operands, a view of one, or a new base."""
        operands, start = [*found_in(arguments, Tensor)], len(self.calls)
        given = swapped(arguments, Tensor, self._wrapper_of)
        with self._functionalizing():
            if torch.Tag.inplace_view in function.tags:  # Later calls read its result, not its operand.
                given[0] = _aten.alias(given[0])
            results = by_schema(function, function, *given)
        is_invertible = _NOT_INVERTIBLE.isdisjoint(each.op for each in self.calls[start:])

        def tensor_of(result: Any) -> Tensor:
            shared = [each for each in operands if torch._C._is_alias_of(each.wrapper, result)]
            if same := next((each for each in shared if each.wrapper is result), None):
                return same
            value = self._value_in(result)
            if not shared:
                return Tensor(value)
            return Tensor(value, shared[0].base, is_invertible and shared[0].is_invertible, result)

        return swapped(results, torch.Tensor, tensor_of)

    def write(self, target: Tensor, value: Node) -> None:
        self.value_of(target)
        wrapper = self._wrapper_of(target)
        with self._functionalizing():
            if target.viewed and not (target.is_invertible and _is_dense(target.viewed)):
                place = wrapper.shape, wrapper.stride(), wrapper.storage_offset()
                wrapper = _aten.as_strided(target.viewed.wrapper, *place)
        # As in eager PyTorch it keeps its strides, which decide whether a later reshape is a view.
        restrided = torch._from_functional_tensor(wrapper).detach()
        self.add(Node("aten.alias", "default", [value], restrided, _aten.alias.default))
        with self._functionalizing():
            torch._functionalize_replace(wrapper, restrided)
            torch._functionalize_commit_update(wrapper)
            torch._sync(wrapper)

    def run(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE):
            # A scatter's result has its base's strides.
            return _aten.alias(arguments[0]) if function in _SCATTERS else function(*arguments, **keywords)

    def _value_in(self, wrapper: Any) -> Node:
        with self._functionalizing():
            torch._sync(wrapper)
        return self.node_of(torch._from_functional_tensor(wrapper))

    def _wrapper_of(self, tensor: Tensor) -> Any:
        if tensor.wrapper is None:
            example = tensor.first_value.example
            if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
                raise ValueError("it takes a sparse tensor, or a number that depends on a tensor's values")
            self.know(example := example.detach(), tensor.first_value)
            tensor.wrapper = torch._to_functional_tensor(example)
        return tensor.wrapper

    @contextmanager
    def _functionalizing(self) -> Iterator[None]:
        with self.recording():
            torch._enable_functionalization(reapply_views=True)
            try:
                yield
            finally:
                torch._disable_functionalization()


def _is_dense(base: Tensor) -> bool:
    """A base that was expanded before the module got it has elements that share memory."""
    return bool(torch._debug_has_internal_overlap(base.first_value.example) != 1)
