"""The module that is traced: it calls the user's, watches what that changes, and puts it back."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import copy, deepcopy
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
from torch.nn.modules import module as every_module
from torch.nn.modules import transformer
from torch.utils._pytree import tree_map_only

from scheduler.frontends.graph import Graph, Source, type_of
from scheduler.frontends.tracing.arguments import Arguments
from scheduler.frontends.tracing.reachable import Snapshot, shared_generators
from scheduler.frontends.tracing.sparse import SparseTensors, is_sparse
from scheduler.frontends.tracing.symbols import SymbolsAsNumbers, compares_types, equate_sizes
from scheduler.frontends.tracing.untraced import (
    CallWatcher,
    backward_in,
    reached_by_autograd,
    unseen_gradients,
    watching_saved_tensors,
)

_Tensors = TypeVar("_Tensors")


def named_tensors(module: torch.nn.Module) -> Iterator[Source]:
    """In the order of `state_dict`, but with tied tensors under each of their names."""
    for name, tensor in module.named_parameters(remove_duplicate=False):
        yield Source("parameter", name, tensor)
    for name, tensor in module.named_buffers(remove_duplicate=False):
        yield Source("buffer", name, tensor)


def _held_by(fixed: Mapping[str, object], module: torch.nn.Module) -> Iterator[Source]:
    """The tensors in fixed values, such as a cache's, count as buffers."""
    reached, own = Snapshot(None, fixed), {id(each.tensor) for each in named_tensors(module)}
    for tensor in reached.tensors:
        if id(tensor) not in own and tensor.layout == torch.strided:
            yield Source("buffer", reached.paths[id(tensor)], tensor)


class Effects(NamedTuple):
    """Of one call. The traced outputs are its results, those buffers, and then a mark for its end."""

    results: int
    assigned: list[str]  # The buffers that hold another tensor, of the shape and type that they had.
    changes: list[str]  # All else that it changed.


class Wrapper(torch.nn.Module):  # type: ignore[misc]
    """If a call changes anything, a second one shows whether that matters."""

    def __init__(self, module: torch.nn.Module, findings: "Findings") -> None:
        super().__init__()
        self.imported_module = module
        # Tracing copies a module's lists and dicts, so what it finds is kept in an object of another kind.
        self.findings = findings

    def forward(
        self,
        inputs: Sequence[torch.Tensor],
        held: Sequence[torch.Tensor],
        next_inputs: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        stand_ins = _StandIns([each.tensor for each in self.findings.held], held)
        # Export's own hook confuses buffers of one name in different layers, and fails on new ones.
        hooks = patch.dict(every_module._global_buffer_registration_hooks, clear=True)
        with hooks, patch.object(transformer, "_detect_is_causal_mask", _is_said_to_be_causal):
            try:
                with stand_ins if held else nullcontext():
                    return stand_ins.swap(self.findings.call(inputs, next_inputs))
            except RuntimeError as error:  # For some of these, export would print its whole graph.
                raise Untraceable from error


def _is_said_to_be_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    """`nn.Transformer` would look at its mask's values, though only to choose a kernel."""
    return is_causal is True


class Untraceable(Exception):
    """Its cause is what the module raised."""


class _StandIns(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Tracing would run an op on a real tensor and a number for real, even in place, and trust its value."""

    def __init__(self, originals: Sequence[torch.Tensor], stand_ins: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = dict(zip(map(id, originals), stand_ins, strict=True))
        self._originals = dict(zip(map(id, stand_ins), originals, strict=True))

    def swap(self, tensors: _Tensors) -> _Tensors:
        swapped: _Tensors = tree_map_only(torch.Tensor, lambda it: self._stand_ins.get(id(it), it), tensors)
        return swapped

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*self.swap(arguments), **self.swap(keywords or {}))
        return self._originals.get(id(result), result)


class Findings:
    """`optimized` names the optimizer's parameters, and is None without one."""

    def __init__(
        self,
        module: torch.nn.Module,
        arguments: Arguments,
        optimized: Collection[str] | None,
        may_repeat: bool,
        is_symbolic: bool,
    ) -> None:
        self.graph, self.arguments, self.is_symbolic = Graph(), arguments, is_symbolic
        self.held = [*_held_by(arguments.fixed, module)]
        self.effects: list[Effects] = []
        self.draws: list[str] = []  # The generators, other than PyTorch's, that the first call used.
        self.reached: set[str] = set()  # Those of `optimized` that get a gradient.
        self.before: Snapshot | None = None
        self.is_repeating = False
        self.leaves_values = False  # The first call left a tensor or a size where the second could read it.
        self.news: tuple[str, ...] | None = ()  # What it left, as `Snapshot.news_since` gives that.
        self._buffers: dict[str, torch.Tensor] = {}
        self._sparse = {name: tensor for _, name, tensor in named_tensors(module) if is_sparse(tensor)}
        self._module, self._optimized, self._may_repeat = module, optimized, may_repeat

    def call(self, inputs: Sequence[torch.Tensor], next_inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        equate_sizes(inputs, next_inputs[-len(inputs) :])
        is_training, generators = self._optimized is not None, shared_generators()
        self._buffers = dict(self._module.named_buffers())
        parameters = dict(self._module.named_parameters(remove_duplicate=False))
        optimized = {name: parameters[name] for name in self._optimized or ()}
        for parameter in optimized.values():  # These are stand-ins.
            parameter.grad = None
        watcher = CallWatcher(self.graph, optimized.values(), is_training)
        originals = {id(each.tensor): self._sparse.get(each.name) for each in named_tensors(self._module)}
        sparse = SparseTensors(originals, set(map(id, optimized.values())))
        self.before = before = Snapshot(self._module, self.arguments.fixed)
        if self.is_symbolic and any(map(compares_types, before.functions)):
            raise TypeError("forward may ask for the type of a size")
        try:
            with watching_saved_tensors(self.graph) if is_training else nullcontext(), watcher, sparse:
                named = self._results_of(inputs)
            self.graph.outputs, results = [*named], [*named.values()]
            if is_training and results:
                self.graph.refusals += unseen_gradients(results)
                if any(each.grad is not None for each in optimized.values()):
                    self.graph.refusals.append(backward_in("forward"))
                leaves = reached_by_autograd(results[0])
                self.reached = {name for name, each in optimized.items() if id(each) in leaves}
            self.draws = [name for name, now in shared_generators().items() if now != generators[name]]
            self.draws += before.draws()
            outputs = self._outputs(results, before)
            _, assigned, changes = self.effects[0]
            if self.draws or not self._may_repeat or not (assigned or changes or not before.is_complete):
                return [*outputs, torch.empty(0)]
            self.is_repeating, between = True, Snapshot(self._module, self.arguments.fixed)
            self.leaves_values = bool(assigned) or between.has_values_beyond(before)
            self.news = between.news_since(before)
            # An output stands for the last call that returned that very tensor, which may be the second's.
            outputs = [*map(torch.ops.aten.alias, outputs), torch.empty(0)]
            with watcher, sparse:
                results = [*self._results_of(self.chosen(next_inputs)).values()]
            return [*outputs, *self._outputs(results, between), torch.empty(0)]
        finally:
            before.restore(arrays=False)  # Their values are read once the trace is done.

    def chosen(self, next_inputs: Sequence[_Tensors]) -> list[_Tensors]:
        """A symbolic trace has plain inputs for the second call, and then symbolic ones.

        The plain ones are much quicker, but would fix the sizes of any value that they met.
        """
        count = len(self.arguments.examples)
        return [*(next_inputs[-count:] if self.leaves_values else next_inputs[:count])]

    def summary(self, arguments: Arguments | None = None) -> "Findings":
        """A copy for other arguments, which keeps nothing of the trace alive."""
        other = copy(self)
        other.graph, other.before, other._buffers = deepcopy(self.graph), None, {}
        other.arguments = arguments or Arguments({}, None, None)
        return other

    def _results_of(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        with SymbolsAsNumbers() if self.is_symbolic else nullcontext():
            result = self.arguments.call(self._module, inputs)
        return self.arguments.results_in(result, is_training=self._optimized is not None)

    def _outputs(self, results: list[torch.Tensor], before: Snapshot) -> list[torch.Tensor]:
        now = dict(self._module.named_buffers(remove_duplicate=False))
        assigned = {
            name: new
            for name, old in self._buffers.items()
            if (new := now.get(name, old)) is not old and type_of(new) == type_of(old)
        }
        # The hooks of weight_norm, spectral_norm and prune work their layer's weight out for each call.
        derived = (
            vars(layer).get(getattr(hook, "_tensor_name", getattr(hook, "name", None)))
            for layer in self._module.modules()
            for hook in layer._forward_pre_hooks.values()
        )
        ignored = {id(each) for each in (*assigned.values(), *derived) if each is not None}
        if any(map(is_sparse, (*results, *assigned.values()))):
            raise RuntimeError("it returns a sparse tensor, or stores one in a buffer; use to_dense()")
        self.effects.append(Effects(len(results), [*assigned], before.changes(ignored=ignored)))
        return [*results, *assigned.values()]
