"""Runs steps on tensors that have no values, and notes their calls of ATen with each op still whole."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from scheduler.frontends.graph import Origin, found_in, swapped
from scheduler.frontends.recording import Recorder

_Key = torch._C.DispatchKey
_AUTOCAST = {"cpu": _Key.AutocastCPU, "cuda": _Key.AutocastCUDA}


class ViewOf(NamedTuple):
    """How a tensor came to share the memory of `operand`."""

    operand: Any
    make: Callable[[Any], Any]  # Does the same to a real tensor.


class StepRecorder(Recorder):
    """Autocast comes before it in PyTorch's dispatcher, so its casts are among the calls.

    Autograd, which would take ops such as linear apart, is switched off.
    """

    def __init__(self) -> None:
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        super().__init__(self.fake_mode)
        self.views: dict[int, ViewOf] = {}  # By the `id` of the view.
        self._origin, self._autocast_devices = Origin(), list[str]()
        self._keys: tuple[Any, Any] = None, None

    def example_of(self, tensor: torch.Tensor) -> torch.Tensor:
        with self.fake_mode:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Unlike a decomposition, a step keeps the modes that the steps before it have set."""
        with self.fake_mode:
            self._keys = (
                torch._C._dispatch_tls_local_include_set(),
                torch._C._dispatch_tls_local_exclude_set(),
            )
            for key in _AUTOCAST.values():
                self._keys = self._keys[0], self._keys[1].add(key)
            self._autocast_devices = [each for each in _AUTOCAST if torch.is_autocast_enabled(each)]
            with self, torch._C._AutoDispatchBelowADInplaceOrView():
                yield

    def call(self, origin: Origin, function: Callable[[], Any]) -> Any:
        self._origin = origin
        with self.recording():
            return function()

    def run(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Here the op is taken apart as eager PyTorch would, which gives its result eager's strides."""
        operands = [*found_in([*arguments, *keywords.values()], torch.Tensor)]
        with torch._C._ForceDispatchKeyGuard(*self._keys):
            result = function(*arguments, **keywords)
        for index, part in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            is_new = isinstance(part, torch.Tensor) and all(part is not each for each in operands)
            for operand in (each for each in operands if is_new and torch._C._is_alias_of(each, part)):
                make = _view_maker(function, arguments, keywords, operand, index)
                self.views[id(part)] = ViewOf(operand, make)
        return result

    def __torch_dispatch__(
        self,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        if self._autocast_devices and self._has_casts_inside(function, arguments, keywords or {}):
            with self, torch._C._PreserveDispatchKeyGuard():
                for device in self._autocast_devices:
                    torch.set_autocast_enabled(device, True)
                return function._op_dk(_Key.CompositeImplicitAutograd, *arguments, **keywords or {})
        start = len(self.calls)
        result = super().__torch_dispatch__(function, types, arguments, keywords)
        if added := self.calls[start:]:
            no_grad = not torch.is_grad_enabled()
            origin = self._origin._replace(op=str(self._call_among(added)), no_grad=no_grad)
            for node in added:
                node.origin = origin
        return result

    @staticmethod
    def _call_among(nodes: Sequence[Any]) -> Any:
        return next((each for each in nodes if each.function), nodes[0])

    def _has_casts_inside(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """Autocast may have no rule for an op, but one for an op that it calls."""
        keys = [_AUTOCAST[device] for device in self._autocast_devices]
        if function.is_view or not _is_composite(function) or any(_has_kernel(function, key) for key in keys):
            return False
        try:
            with _CastFinder(keys):
                function(*arguments, **keywords)
        except _Found:
            return True
        return False


class _Found(Exception):
    pass


class _CastFinder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, keys: Sequence[Any]) -> None:
        super().__init__()
        self._keys = keys

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if any(_has_kernel(function, key) for key in self._keys):
            raise _Found
        if not _is_composite(function):
            return function(*arguments, **keywords or {})
        with self:
            return function._op_dk(_Key.CompositeImplicitAutograd, *arguments, **keywords or {})


@cache
def _has_kernel(function: Any, key: Any) -> bool:
    name = function.name()
    return bool(
        torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def _is_composite(function: Any) -> bool:
    return _has_kernel(function, _Key.CompositeImplicitAutograd)


def _view_maker(
    function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], viewed: Any, index: int
) -> Callable[[Any], Any]:
    """Any other operand gives only its shape or its type, as in `view_as`."""
    names, has_grad = [*keywords], torch.is_grad_enabled()

    def hole(each: Any) -> Callable[[Any], Any]:
        if each is viewed:
            return lambda tensor: tensor
        shape, dtype = each.shape, each.dtype
        return lambda tensor: tensor.new_empty((), dtype=dtype).expand(shape)

    holes = swapped([arguments, [*keywords.values()]], torch.Tensor, hole)

    def make(tensor: Any) -> Any:
        positional, named = swapped(holes, FunctionType, lambda each: each(tensor))
        with torch.set_grad_enabled(has_grad):
            result = function(*positional, **dict(zip(names, named, strict=True)))
        return result[index] if isinstance(result, (list, tuple)) else result

    return make
