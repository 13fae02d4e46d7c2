"""The plans of one part for one form of its inputs, and all that is done around them on each call."""

import threading
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.utils._pytree import tree_map_only

from scheduler.devices import open_device
from scheduler.frontends.dynamo.backward import BackwardPiece, backward_pieces, with_gradients
from scheduler.frontends.dynamo.capturing import Capture, Made
from scheduler.frontends.dynamo.freezing import Frozen, can_freeze
from scheduler.frontends.dynamo.programs import PartTranslation, differentiated
from scheduler.frontends.dynamo.settings import OP, Settings
from scheduler.frontends.dynamo.tensors import Layout, Runner
from scheduler.inspection import collector_paused
from scheduler.plan_cache import SharedArena
from scheduler.planner import Compiled, compile_listing
from scheduler.planner.cutting import Cut, with_state_given
from scheduler.program import RANDOM_KEY

COMPILING = threading.RLock()
_ARENAS: WeakValueDictionary[Any, SharedArena] = WeakValueDictionary()  # One for each device.


def arena_on(device: Any) -> SharedArena:
    name = str(device)
    return _ARENAS.get(name) or _ARENAS.setdefault(name, SharedArena(open_device(OP, name)))


class LaterWrites(NamedTuple):
    """What the steps after a part may write. Its backward pass must save a copy of any that it needs."""

    to_inputs: Collection[int] = ()
    to_results: bool = False


class Variant:
    def __init__(
        self,
        found: Capture,
        inputs: Sequence[Any],
        settings: Settings,
        weights: Collection[int],
        in_place: bool,
        later: LaterWrites,
    ) -> None:
        """`weights` are the places that may be frozen. With `in_place`, no input overlaps a written one."""
        self._tensor_places = [*found.places.values()]
        self._other_places = sorted(set(range(len(inputs))).difference(self._tensor_places))
        # Dynamo's own guards skip a module's tensors unless the module has been given new ones.
        tensors = [inputs[place] for place in self._tensor_places]
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._others, self._device = self._others_among(inputs), found.device
        self._results, self._outputs = found.results, found.outputs
        self.is_in_place, self.written = in_place, [each.place for each in found.writes]
        self.extents = found.extents

        sources = differentiated(found)
        frozen = (
            []
            if sources
            else [each for each in weights if each not in self.written and can_freeze(inputs[each])]
        )
        self.frozen = Frozen(inputs, frozen) if frozen else None
        direct = self.written if in_place and not sources else []
        self._direct = [each for each in direct if Layout.like(inputs[each], found.device).fits(inputs[each])]
        self._writes = [each for each in found.writes if each.place not in self._direct]
        self._counted = [
            each.place for each in found.writes if each.place in self._direct and each.is_counted
        ]
        self._runner: Runner | None = None
        self._pieces: list[BackwardPiece] = []
        if found.device is not None:
            self._compile(inputs, settings, PartTranslation(found, frozen, self._direct), sources, later)

    def _compile(
        self,
        inputs: Sequence[Any],
        settings: Settings,
        made: PartTranslation,
        sources: list[Any],
        later: LaterWrites,
    ) -> None:
        self._arena = arena = arena_on(self._device)
        self._names, self._draws, self._places = made.outputs, made.draws, made.places
        layouts, device = made.layouts, self._device

        def runner(compiled: Compiled) -> Runner:
            return Runner(arena.plan(compiled), device, layouts)

        self._copied = {
            name: layouts[name] for name, at in made.places.items() if not layouts[name].fits(inputs[at])
        }
        if not sources:
            listing = made.last_listing()
            # The state is the caller's, so layout may not choose its strides.
            orders = {b.name: tuple(range(len(b.shape))) for b in listing.named if b.role == "state"}
            self._runner = runner(
                with_state_given(compile_listing(listing, arena.device, settings.options, orders))
            )
            return
        seeds, gradients = made.add_gradients(sources)
        cut = Cut(made.last_listing(), arena.device, settings.options, made.outputs, seeds)
        self._runner = runner(cut.compiled(cut.forward))
        self._seeds, self._tracked = {name: layouts[name] for name in seeds}, [*seeds.values()]

        def backward_runner(piece: Any, zeros: frozenset[str]) -> Runner:
            with COMPILING, collector_paused():
                return runner(cut.compiled(piece, zeros))

        known = {name: layouts[name] for name in made.places} | self._runner.outputs
        known |= {RANDOM_KEY: Layout((), (), torch.int64, device)}
        self._pieces = backward_pieces(cut.backward, known, gradients, backward_runner)
        saved = {name for each in self._pieces for name in each.saved}
        # Autograd refuses to save a tensor that was made in inference mode.
        unsafe = {
            *self.written,
            *later.to_inputs,
            *(at for at in made.places.values() if inputs[at].is_inference()),
        }
        names = [name for name, at in made.places.items() if at in unsafe]
        self._saved_copies = saved.intersection([*names, *(made.outputs if later.to_results else ())])
        self._saved_results = saved.intersection(self._tracked)

    def takes(self, inputs: Sequence[Any]) -> bool:
        """Whether it was made for their shapes, strides, types and numbers, and for the present modes."""
        return self._others_among(inputs) == self._others and self._guards.check(
            *map(inputs.__getitem__, self._tensor_places)
        )

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        bases = [*inputs, *self._run_plans(inputs, self._runner)] if self._runner else inputs
        tensors = []
        for base, views in self._results:
            tensor = bases[base]
            for view in views:
                tensor = view(tensor)
            tensors.append(tensor)
        return [
            tensors[each.number]
            if type(each) is Made
            else tree_map_only(Made, lambda m: tensors[m.number], each)
            for each in self._outputs
        ]

    def _run_plans(self, inputs: Sequence[Any], runner: Runner) -> list[torch.Tensor]:
        values = {name: inputs[place] for name, place in self._places.items()}
        for name, layout in self._copied.items():
            values[name] = layout.holding(values[name])
        if self._draws:
            values[RANDOM_KEY] = torch.randint(2**62, (), device=self._device)
        results = runner.run(values)
        if self._counted:
            torch.autograd.graph.increment_version([inputs[place] for place in self._counted])
        if self._pieces:
            values |= results
            values |= {name: values[name].detach().clone() for name in self._saved_copies}
            # With its gradient function, a saved result would keep that function alive for ever.
            values |= {name: values[name].detach() for name in self._saved_results}
            tracked = with_gradients(
                self._pieces, inputs, values, [*map(results.get, self._tracked)], self._seeds
            )
            results.update(zip(self._tracked, tracked, strict=True))
        tensors = [*map(results.__getitem__, self._names)]
        for write, value in zip(self._writes[::-1], tensors[::-1], strict=False):
            with torch.set_grad_enabled(write.has_gradient):
                (inputs[write.place] if write.is_counted else inputs[write.place].data).copy_(value)
        return tensors

    def _others_among(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """As text, since 1 equals True, and NaN equals nothing."""
        types = torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda"), torch.get_default_dtype()
        others = [inputs[place] for place in self._other_places]
        return torch.is_grad_enabled(), types, [torch.is_tensor(each) or repr(each) for each in others]
