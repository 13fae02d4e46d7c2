"""The module that is traced: it calls the user's, watches what that changes, and puts it back."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn.modules import module as every_module
from torch.utils._pytree import tree_leaves

from scheduler.frontends.graph import Graph, Source, type_of
from scheduler.frontends.tracing.reachable import Snapshot, shared_generators
from scheduler.frontends.tracing.untraced import (
    CallWatcher,
    backward_in,
    reached_by_autograd,
    unseen_gradients,
    watching_saved_tensors,
)


def named_tensors(module: torch.nn.Module) -> Iterator[Source]:
    """In the order of `state_dict`, but with tied tensors under each of their names."""
    for name, tensor in module.named_parameters(remove_duplicate=False):
        yield Source("parameter", name, tensor)
    for name, tensor in module.named_buffers(remove_duplicate=False):
        yield Source("buffer", name, tensor)


class Effects(NamedTuple):
    """Of one call. The traced outputs are its results, those buffers, and then a mark for its end."""

    results: int
    assigned: list[str]  # The buffers that hold another tensor, of the shape and type that they had.
    changes: list[str]  # All else that it changed.


class Wrapper(torch.nn.Module):  # type: ignore[misc]
    """If a call changes anything, a second one shows whether that matters.

    `optimized` names the optimizer's parameters, and is None without one.
    """

    def __init__(self, module: torch.nn.Module, optimized: Collection[str] | None, may_repeat: bool) -> None:
        super().__init__()
        self.imported_module = module
        # Tracing copies a module's lists and dicts, so what it finds is kept in an object of another kind.
        self.findings = Findings(module, optimized, may_repeat)

    def forward(
        self, inputs: Sequence[torch.Tensor], next_inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        # Export's own hook confuses buffers of one name in different layers, and fails on new ones.
        with patch.dict(every_module._global_buffer_registration_hooks, clear=True):
            return self.findings.call(self._call, inputs, next_inputs)

    def _call(self, *inputs: torch.Tensor) -> object:
        if not isinstance(self.imported_module, torch.fx.GraphModule):
            return self.imported_module(*inputs)
        with torch.fx.traceback.preserve_node_meta():  # Its nodes know their layers and lines.
            return torch.fx.Interpreter(self.imported_module).run(*inputs)


class Findings:
    def __init__(self, module: torch.nn.Module, optimized: Collection[str] | None, may_repeat: bool) -> None:
        self.graph = Graph()
        self.effects: list[Effects] = []
        self.draws: list[str] = []  # The generators, other than PyTorch's, that the first call used.
        self.reached: set[str] = set()  # Those of `optimized` that get a gradient.
        self.before: Snapshot | None = None
        self.is_repeating = False
        self._buffers: dict[str, torch.Tensor] = {}
        self._module, self._optimized, self._may_repeat = module, optimized, may_repeat

    def call(
        self,
        forward: Callable[..., object],
        inputs: Sequence[torch.Tensor],
        next_inputs: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        is_training, generators = self._optimized is not None, shared_generators()
        self._buffers = dict(self._module.named_buffers())
        parameters = dict(self._module.named_parameters(remove_duplicate=False))
        optimized = {name: parameters[name] for name in self._optimized or ()}
        for parameter in optimized.values():  # These are stand-ins.
            parameter.grad = None
        watcher = CallWatcher(self.graph, optimized.values(), is_training)
        self.before = before = Snapshot(self._module)
        try:
            with watching_saved_tensors(self.graph) if is_training else nullcontext(), watcher:
                results = _tensors_in(forward(*inputs))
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
            self.is_repeating, between = True, Snapshot(self._module)
            # An output stands for the last call that returned that very tensor, which may be the second's.
            outputs = [*map(torch.ops.aten.alias, outputs), torch.empty(0)]
            with watcher:
                results = _tensors_in(forward(*next_inputs))
            return [*outputs, *self._outputs(results, between), torch.empty(0)]
        finally:
            before.restore(arrays=False)  # Their values are read once the trace is done.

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
        self.effects.append(Effects(len(results), [*assigned], before.changes(ignored=ignored)))
        return [*results, *assigned.values()]


def _tensors_in(result: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
