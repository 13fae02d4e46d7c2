"""Runs Dynamo's graph as a list of parts. It starts as one, which splits if it finds that it must."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from scheduler.frontends.dynamo.capturing import capture
from scheduler.frontends.dynamo.settings import OP, WARNED, Settings
from scheduler.frontends.dynamo.steps import (
    Split,
    Step,
    can_be_a_tensor,
    is_checkpoint,
    may_write,
    name_of,
    origin_of,
    plain_path,
    sets_a_mode,
    unpacks,
    why_left_to_pytorch,
)
from scheduler.frontends.dynamo.variants import COMPILING, Variant
from scheduler.frontends.graph import RANDOM_KEY
from scheduler.inspection import collector_paused, warn
from scheduler.plan_cache import MOST_PLANS

Values = dict[Step, Any]


class CompiledGraph:
    def __init__(self, module: torch.fx.GraphModule, settings: Settings) -> None:
        self.settings, self.interpreter = settings, torch.fx.Interpreter(module)
        *steps, self._output = module.graph.nodes
        self._inputs = [each for each in steps if each.op == "placeholder"]
        self._attributes = {s: operator.attrgetter(s.target)(module) for s in steps if s.op == "get_attr"}
        self.names: dict[Step, str] = {}
        self.weights = {step for step, each in self._attributes.items() if torch.is_tensor(each)}
        # Dynamo passes a float that may vary as a tensor, and calls `item`. This has its last value.
        self._floats: dict[Step, Any] = {}
        self._varying: set[Step] = set()
        self._reported: set[str] = set()
        taken = {RANDOM_KEY, *(each.name for each in steps)}
        for step in self._inputs:
            argument = step.meta.get("grapharg")
            source = getattr(getattr(argument, "source", None), "name", "")
            source = source() if callable(source) else source
            if (name := plain_path(source)) and name not in taken:
                self.names[step] = name
                taken.add(name)
            if isinstance(step.meta.get("example_value"), torch.nn.Parameter) or "._buffers[" in source:
                self.weights.add(step)
            if getattr(argument, "pass_arg_as_tensor", False):
                self._floats |= {each: None for each in step.users if each.target == "item"}
        given = {*self._inputs, *self._attributes, *self._floats}
        reads = ((each, user) for user in (*steps, self._output) for each in user.all_input_nodes)
        self.last_users = {each: user for each, user in reads if each not in given}  # The caller holds those.
        writers = [number for number, each in enumerate(steps) if may_write(each)]
        self.before_a_write = set(steps[: max(writers, default=0)])
        self._part = _Part(self, [each for each in steps if each not in given])

    def run(self, *arguments: Any) -> Any:
        values = dict(zip(self._inputs, arguments, strict=True))
        values.update(self._attributes)
        for step in self._floats:
            values[step] = self._float(step, values[step.args[0]])
        self._part.run(values)
        return torch.fx.node.map_arg(self._output.args[0], values.__getitem__)

    def _float(self, step: Step, tensor: torch.Tensor) -> Any:
        """Rules can do more with a number. But one that has changed would need a new plan for each value."""
        if step not in self._varying:
            last, self._floats[step] = self._floats[step], tensor.item()
            if last in (None, self._floats[step]) or not can_be_a_tensor(step):
                return self._floats[step]
            self._varying.add(step)
        return tensor

    def report(self, left: dict[Step, str]) -> None:
        """Says which ops run in PyTorch."""
        places: dict[str, dict[str, None]] = {}
        for step, what in left.items():
            if what:
                places.setdefault(what, {})[origin_of(step).place] = None
        if places and self.settings.strict:
            lines = (f"  {what}, in {'; '.join(found)}" for what, found in places.items())
            raise ValueError("\n".join([f'{OP}: "strict" is set, and pykernels cannot run:', *lines]))
        for what, found in places.items():
            keys = {(what, place) for place in found}
            if what not in self._reported and not keys <= WARNED:
                warn(f"{OP}: pykernels cannot run {what}, in {next(iter(found))}, so PyTorch runs it")
            self._reported.add(what)
            WARNED.update(keys)


class _Part:
    """Steps that run as one plan, unless it has been split into `_parts`."""

    def __init__(self, graph: CompiledGraph, steps: Sequence[Step]) -> None:
        self._graph, self._steps, own = graph, steps, set(steps)
        self._inputs = [*dict.fromkeys(each for s in steps for each in s.all_input_nodes if each not in own)]
        self._outputs = [each for each in steps if not own.issuperset(each.users)]
        self._finished = [each for each in self._inputs if graph.last_users.get(each) in own]
        self._variants: tuple[Variant, ...] = ()  # The one that was used last is first.
        self._parts: list[Callable[[Values], None]] | None = None
        weights = (place for place, each in enumerate(self._inputs) if each in graph.weights)
        self._weights = [*weights] if graph.settings.freeze else []
        self._changed: set[int] = set()  # The frozen weights that the last call found changed.

    def run(self, values: Values) -> None:
        if self._parts is None:
            inputs = [*map(values.__getitem__, self._inputs)]
            if variant := self._known_variant(inputs) or self._new_variant(inputs):
                values.update(zip(self._outputs, variant.run(inputs), strict=True))
                for step in self._finished:
                    del values[step]
                return
            del inputs
        for part in self._parts or ():
            part(values)

    def _known_variant(self, inputs: list[Any]) -> Variant | None:
        for variant in self._variants:
            if not variant.takes(inputs) or (variant.frozen and not variant.frozen.is_of(inputs)):
                continue
            if variant.written and variant.is_in_place == variant.extents.overlap(inputs):
                continue
            changed = variant.frozen.changed(inputs) if variant.frozen else set()
            # What changes from each call to the next, such as a counter, is read where it lies from now on.
            if thawed := changed & self._changed:
                self._weights = [each for each in self._weights if each not in thawed]
            self._changed = changed
            if changed:
                return None
            if variant is not self._variants[0]:
                self._variants = (variant, *(each for each in self._variants if each is not variant))
            return variant
        return None

    def _new_variant(self, inputs: list[Any]) -> Variant | None:
        """None if the part has been split."""
        with COMPILING, collector_paused():
            self._variants = tuple(
                each for each in self._variants[: MOST_PLANS - 1] if not each.is_stale(inputs)
            )
            try:
                variant = self._compiled(inputs)
            except Split as split:
                self._split(dict(split.left), split.after)
                return None
            self._variants = (variant, *self._variants)
            return variant

    def _compiled(self, inputs: list[Any]) -> Variant:
        graph, steps = self._graph, self._steps
        if left := {each: what for each in steps if (what := why_left_to_pytorch(each)) is not None}:
            raise Split(left)
        heads = [each for each in steps if not unpacks(each)]
        try:
            found = capture(steps, dict(zip(self._inputs, inputs, strict=True)), self._outputs, graph.names)
            in_place = not found.extents.overlap(inputs)
            if not in_place and (writers := [each for each in found.writers if each is not heads[-1]]):
                raise Split({}, writers)  # The steps after a write must read what it has left in memory.
            is_exposed = bool(steps) and steps[-1] in graph.before_a_write
            spared = (
                [at for at, each in enumerate(self._inputs) if each in graph.weights] if is_exposed else None
            )
            return Variant(found, inputs, graph.settings, self._weights, in_place, spared)
        except (TypeError, ValueError) as error:  # It names no step, so the halves are tried.
            if heads[1:]:
                raise Split({}, [heads[len(heads) // 2 - 1]]) from None
            raise Split({steps[0]: f"{name_of(steps[0])} ({error})"}) from None

    def _split(self, left: dict[Step, str], after: Collection[Step]) -> None:
        self._graph.report(left)
        numbers, number, is_ended = {}, 0, False
        for step in self._steps:
            if sets_a_mode(step) or (unpacks(step) and step.args[0] in left):
                left[step] = ""
            if is_ended and not unpacks(step):
                number, is_ended = number + 1, False
            numbers[step] = None if step in left else number
            is_ended |= step in after
        parts: list[Callable[[Values], None]] = []
        for key, steps in groupby(self._steps, numbers.get):
            if key is None:
                parts += (_in_pytorch(self._graph, each) for each in steps)
            else:
                parts.append(_Part(self._graph, [*steps]).run)
        self._parts, self._variants = parts, ()


def _in_pytorch(graph: CompiledGraph, step: Step) -> Callable[[Values], None]:
    call = partial(getattr(graph.interpreter, step.op), step.target)
    finished = [each for each in step.all_input_nodes if graph.last_users.get(each) is step]
    if is_checkpoint(step):
        body = CompiledGraph(graph.interpreter.fetch_attr(step.args[0].target), graph.settings)
        call = partial(_checkpointed, torch.compiler.disable(body.run))

    def run(values: Values) -> None:
        values[step] = call(*torch.fx.node.map_arg((step.args, step.kwargs), values.__getitem__))
        for each in finished:
            del values[each]

    return run


def _checkpointed(body: Callable[..., Any], arguments: Sequence[Any], keywords: object) -> Any:
    return checkpoint(body, *arguments[1:], use_reentrant=False)
