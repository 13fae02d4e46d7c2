"""Runs steps on tensors that have no values, and notes their calls of ATen with each op still whole."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from scheduler.frontends.graph import COMPOSITE, Origin, found_in, has_kernel, swapped
from scheduler.frontends.memory import meta_tensor
from scheduler.frontends.recording import Recorder

_Key = torch._C.DispatchKey
_has_kernel = cache(has_kernel)
_AUTOCAST = {"cpu": _Key.AutocastCPU, "cuda": _Key.AutocastCUDA}


class ViewOf(NamedTuple):
    """How a tensor came to share the memory of `operand`."""

    operand: Any
    make: Callable[[Any], Any]  # Does the same to a real tensor.


@dataclass(frozen=True)
class _Result:
    form: tuple[Any, ...]
    viewed: int | None  # The place of the operand whose memory it shares.
    is_operand: bool

    @staticmethod
    def of(tensor: Any, operands: Sequence[Any]) -> "_Result":
        same = [at for at, each in enumerate(operands) if each is tensor]
        shared = (at for at, each in enumerate(operands) if torch._C._is_alias_of(each, tensor))
        return _Result(_form_of(tensor), same[0] if same else next(shared, None), bool(same))

    def new(self, operands: Sequence[Any], mode: Any) -> Any:
        return operands[self.viewed or 0] if self.is_operand else _fake(mode, *self.form)


def _form_of(tensor: Any) -> tuple[Any, ...]:
    if tensor.layout != torch.strided:
        raise ValueError("its result is sparse")
    device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, device


def _fake(mode: Any, shape: Any, strides: Any, offset: int, dtype: Any, device: Any) -> Any:
    with torch._C._DisableTorchDispatch():
        return FakeTensor(mode, meta_tensor(shape, strides, offset, dtype), device)


def _is_special(function: Any, operands: Sequence[Any]) -> bool:
    """Whether there is more to the call than the forms of its tensors tell."""
    has_values = any(getattr(each, "constant", True) is not None or each.is_complex() for each in operands)
    may_resize = torch.Tag.inplace_view in function.tags or any(a.is_out for a in function._schema.arguments)
    return has_values or may_resize or not operands


def _is_ambiguous(forms: Any, operands: Sequence[Any]) -> bool:
    """Whether a result shares the memory of several operands, as in `x.view_as(x)`."""
    viewed = [operands[each.viewed] for each in found_in([forms], _Result) if each.viewed is not None]
    return any(sum(torch._C._is_alias_of(a, b) for b in operands) > 1 for a in viewed[:1])


class StepRecorder(Recorder):
    """Autocast comes before it in PyTorch's dispatcher, so its casts are among the calls.

    Autograd, which would take ops such as linear apart, is switched off.
    """

    def __init__(self) -> None:
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.fake_mode.cache_enabled = False  # It would only repeat what `run` remembers.
        super().__init__(self.fake_mode)
        self.views: dict[int, ViewOf] = {}  # By the `id` of the view.
        self._origin, self._autocast_devices = Origin(), list[str]()
        self._known: dict[Hashable, Any] = {}
        self._keys: tuple[Any, Any] = None, None

    def example_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return _fake(self.fake_mode, tensor.shape, tensor.stride(), 0, tensor.dtype, tensor.device)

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
        """Fake tensors are slow, and layers repeat, so each form of a call is run only once."""
        given = [arguments, [*keywords.values()]]
        operands = [*found_in(given, torch.Tensor)]
        key = function, *keywords, repr(swapped(given, torch.Tensor, _form_of))
        is_known_by_form = not _is_special(function, operands)
        if is_known_by_form and key in self._known:
            forms = self._known[key]
            result = swapped(forms, _Result, lambda each: each.new(operands, self.fake_mode))
            result = tuple(result) if len(function._schema.returns) > 1 else result
        else:
            # Here the op is taken apart as in eager PyTorch, which gives its result eager's strides.
            with torch._C._ForceDispatchKeyGuard(*self._keys):
                result = function(*arguments, **keywords)
            forms = swapped(result, torch.Tensor, lambda each: _Result.of(each, operands))
            if is_known_by_form and not _is_ambiguous(forms, operands):
                self._known[key] = forms
        pairs = zip(result, forms, strict=True) if isinstance(forms, list) else [(result, forms)]
        for index, (part, form) in enumerate(pairs):
            if isinstance(form, _Result) and form.viewed is not None and not form.is_operand:
                make = _view_maker(function, arguments, keywords, operands[form.viewed], index)
                self.views[id(part)] = ViewOf(operands[form.viewed], make)
        return result

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if self._autocast_devices and self._has_casts_inside(function, arguments, keywords or {}):
            with self, torch._C._PreserveDispatchKeyGuard():
                for device in self._autocast_devices:
                    torch.set_autocast_enabled(device, True)
                return function._op_dk(COMPOSITE, *arguments, **keywords or {})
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
        if (
            function.is_view
            or not _has_kernel(function, COMPOSITE)
            or any(_has_kernel(function, key) for key in keys)
        ):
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
        if not _has_kernel(function, COMPOSITE):
            return function(*arguments, **keywords or {})
        with self:
            return function._op_dk(COMPOSITE, *arguments, **keywords or {})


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
