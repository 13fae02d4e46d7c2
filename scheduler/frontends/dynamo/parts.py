"""Runs Dynamo's graph as a list of parts. It starts as one, which splits if it finds that it must."""

import operator
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, noop_context_fn

from scheduler.frontends.dynamo.capturing import capture
from scheduler.frontends.dynamo.settings import OP, WARNED, Settings
from scheduler.frontends.dynamo.steps import (
    NO_WARNING,
    Split,
    Step,
    body_of,
    can_be_a_tensor,
    context_function_of,
    is_checkpoint,
    makers_of_watched,
    may_write,
    name_of,
    place_of,
    plain_path,
    sets_a_mode,
    unpacks,
    why_left_to_pytorch,
)
from scheduler.frontends.dynamo.variants import COMPILING, LaterWrites, Variant
from scheduler.inspection import collector_paused, warn
from scheduler.plan_cache import MOST_PLANS
from scheduler.program import RANDOM_KEY

Values = dict[Step, Any]


class CompiledGraph:
    def __init__(self, module: torch.fx.GraphModule, settings: Settings) -> None:
        self.settings, self.interpreter = settings, torch.fx.Interpreter(module)
        *steps, self._output = module.graph.nodes
        self._inputs = [each for each in steps if each.op == "placeholder"]
        self._attributes = {s: operator.attrgetter(s.target)(module) for s in steps if s.op == "get_attr"}
        self.names: dict[Step, str] = {}
        self.weights = {step for step, each in self._attributes.items() if torch.is_tensor(each)}
        # Dynamo passes a float that may vary as a tensor, and calls `item`. This has its first value.
        self._floats: dict[Step, Any] = {}
        self._reported: set[str] = set()
        self.reports = 0  # How often it has found something to warn of.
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
        self._later_values = {
            each: deque[float](maxlen=4096) for each in self._floats if can_be_a_tensor(each)
        }
        given = {*self._inputs, *self._attributes, *self._floats}
        reads = ((each, user) for user in (*steps, self._output) for each in user.all_input_nodes)
        self.last_users = {each: user for each, user in reads if each not in given}  # The caller holds those.
        writers = [number for number, each in enumerate(steps) if may_write(each)]
        self._before_a_write = set(steps[: max(writers, default=0)])
        self.plan_ends = set(makers_of_watched(module))
        self._part = _Part(self, [each for each in steps if each not in given])

    def run(self, *arguments: Any) -> Any:
        values = dict(zip(self._inputs, arguments, strict=True))
        values.update(self._attributes)
        for step in self._floats:
            values[step] = self._float(step, values[step.args[0]])
        self._part.run(values)
        return torch.fx.node.map_arg(self._output.args[0], values.__getitem__)

    def _float(self, step: Step, tensor: torch.Tensor) -> Any:
        """Rules can do more with a number, but each would need a new plan. So only the first value is one.

        A checkpoint runs a call again during the backward pass, and expects it to save the same tensors. If
        the value is new by then, the first run was by an earlier graph, in which it was a constant.
        """
        number, later = tensor.item(), self._later_values.get(step)
        if self._floats[step] is None:
            self._floats[step] = number
        if later is None or number == self._floats[step]:
            return number
        if torch._C._current_graph_task_id() < 0:
            later.append(number)
        return tensor if number in reversed(later) else number

    def writes_after(self, steps: Sequence[Step], inputs: Sequence[Step]) -> LaterWrites:
        """Weights are too large to copy on a suspicion, and autograd reports a write to one."""
        if not steps or steps[-1] not in self._before_a_write:
            return LaterWrites()
        return LaterWrites([place for place, each in enumerate(inputs) if each not in self.weights], True)

    def report(self, left: dict[Step, str]) -> None:
        """Says which ops run in PyTorch."""
        places: dict[str, dict[str, None]] = {}
        for step, what in left.items():
            if what != NO_WARNING:
                places.setdefault(what, {})[place_of(step)] = None
        self.reports += len(places)
        if places and self.settings.strict:
            lines = (f"  {what}, in {'; '.join(found)}" for what, found in places.items())
            raise ValueError("\n".join([f'{OP}: "strict" is set, and pykernels cannot run:', *lines]))
        for what, found in places.items():
            keys = {(what, place) for place in found}
            if what not in self._reported and not keys <= WARNED:
                warn(f"{OP}: pykernels cannot run {what}, in {next(iter(found))}, so PyTorch runs it")
            self._reported.add(what)
            WARNED.update(keys)

    def report_failure(self, steps: Sequence[Step], failure: str) -> None:
        self.reports += 1
        first, last = (place_of(each) for each in (steps[0], steps[-1]))
        if (failure, first) not in WARNED:
            what = f"the ops from {first} to {last}"
            warn(f"{OP}: pykernels runs {what} as several plans, since one failed: {failure}")
        WARNED.add((failure, first))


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
        self._failure = ""  # Why it was halved, until the halves have run.

    def run(self, values: Values) -> None:
        if self._parts is None:
            inputs = [*map(values.__getitem__, self._inputs)]
            if variant := self._known_variant(inputs) or self._new_variant(inputs):
                values.update(zip(self._outputs, variant.run(inputs), strict=True))
                for step in self._finished:
                    del values[step]
                return
            del inputs
        failure, self._failure, reports = self._failure, "", self._graph.reports
        for part in self._parts or ():
            part(values)
        if failure and reports == self._graph.reports:  # No step was to blame, so the fault is ours.
            self._graph.report_failure(self._steps, failure)

    def _known_variant(self, inputs: list[Any]) -> Variant | None:
        for variant in self._variants:
            if not variant.takes(inputs) or (variant.frozen and not variant.frozen.holds(inputs)):
                continue
            if variant.written and variant.is_in_place == variant.extents.overlap(inputs):
                continue
            if variant is not self._variants[0]:
                self._variants = (variant, *(each for each in self._variants if each is not variant))
            return variant
        return None

    def _new_variant(self, inputs: list[Any]) -> Variant | None:
        """None if the part has been split."""
        with COMPILING, collector_paused():
            changed = self._make_room(inputs)
            try:
                variant = self._compiled(inputs)
            except Split as split:
                self._split(dict(split.left), split.after)
                self._failure = split.failure
                return None
            if variant.frozen:
                variant.frozen.just_changed = changed
            self._variants = (variant, *self._variants)
            return variant

    def _make_room(self, inputs: list[Any]) -> set[int]:
        """Also drops the variants whose frozen weights have gone or changed, and gives the places that have.

        Layers of one class share a graph, so the bound is for each set of frozen weights.
        """
        own = [each for each in self._variants if not each.frozen or each.frozen.is_of(inputs)]
        changes = {each: each.frozen.changed(inputs) for each in own if each.frozen}
        changed = set[int]().union(*changes.values())
        if last := next((each.frozen for each in own if each.frozen), None):
            # What changes from each call to the next, such as a counter, is read where it lies from now on.
            thawed = changed & last.just_changed
            self._weights = [each for each in self._weights if each not in thawed]
        dropped = {*own[MOST_PLANS - 1 :], *filter(changes.get, own)}
        dropped.update(each for each in self._variants if each.frozen and each.frozen.is_gone)
        self._variants = tuple(each for each in self._variants if each not in dropped)
        return changed

    def _compiled(self, inputs: list[Any]) -> Variant:
        graph, steps = self._graph, self._steps
        if left := {each: what for each in steps if (what := why_left_to_pytorch(each)) is not None}:
            raise Split(left)
        heads = [each for each in steps if not unpacks(each)]
        ends = [
            each for each in takewhile(lambda each: [each] != heads[-1:], steps) if each in graph.plan_ends
        ]
        if ends:
            raise Split(after=ends)
        try:
            found = capture(steps, dict(zip(self._inputs, inputs, strict=True)), self._outputs, graph.names)
            in_place = not found.extents.overlap(inputs)
            if not in_place and (writers := [each for each in found.writers if each is not heads[-1]]):
                raise Split(after=writers)  # The steps after a write must read what it has left in memory.
            later = graph.writes_after(steps, self._inputs)
            return Variant(found, inputs, graph.settings, self._weights, in_place, later)
        except (TypeError, ValueError) as error:  # It names no step, so the halves are tried.
            if heads[1:]:
                raise Split(after=[heads[len(heads) // 2 - 1]], failure=repr(error)) from None
            raise Split({steps[0]: f"{name_of(steps[0])} ({error})"}) from None

    def _split(self, left: dict[Step, str], after: Collection[Step]) -> None:
        self._graph.report(left)
        numbers, number, is_ended = {}, 0, False
        for step in self._steps:
            if sets_a_mode(step) or (unpacks(step) and step.args[0] in left):
                left[step] = NO_WARNING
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
        # Its contexts choose among PyTorch's ops, and so could not see into a plan.
        context, body = context_function_of(step), body_of(step)
        forward = body.forward if context else CompiledGraph(body, graph.settings).run
        call = partial(_checkpointed, torch.compiler.disable(forward), context or noop_context_fn)

    def run(values: Values) -> None:
        values[step] = call(*torch.fx.node.map_arg((step.args, step.kwargs), values.__getitem__))
        for each in finished:
            del values[each]

    return run


def _checkpointed(
    body: Callable[..., Any], context: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Dynamo passes the body's weights as arguments, and has traced it as one that is not reentrant."""
    return checkpoint(body, *arguments[1:], **{**keywords, "use_reentrant": False, "context_fn": context})
