"""From some steps and their actual inputs to a `Graph`, and to what must be done around its plans.

A plan gives only tensors that own their memory. A result that is a view of one of those, or of an input, is
made again by PyTorch, and so shares memory and gradients as it does in eager.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pykernels._internal import as_dtype
from scheduler.frontends.dynamo.examples import StepRecorder, ViewOf
from scheduler.frontends.dynamo.steps import (
    NO_WARNING,
    Split,
    Step,
    is_pytorchs,
    name_of,
    origin_of,
    sets_a_mode,
    unpacks,
)
from scheduler.frontends.functionalizing import Functionalizer, is_write
from scheduler.frontends.graph import Graph, Node, Source, call_node, swapped
from scheduler.frontends.memory import Extents, is_strided
from scheduler.frontends.refusals import Refusal, first_line

_DATA = attrgetter("data")  # It is like `detach`, but has its own count of writes.
_CONSTANTS = (type(None), int, float, complex, str, slice, type(...), torch.dtype, torch.device, torch.layout)
# Their second operand gives only its shape or type, and so must get no gradient, not even zeros.
_LIKE_ANOTHER = ("aten.expand_as", "aten.view_as", "aten.reshape_as", "aten.type_as", "aten.to")
# These compute nothing, but need the real tensor.
_ABOUT_A_TENSOR = ("requires_grad_", "setattr", "data_ptr", "storage_offset", "detach_")


class Result(NamedTuple):
    base: int  # Its place among the inputs and then the graph's results.
    views: Sequence[Callable[[Any], Any]]


@dataclass(frozen=True)
class Made:
    """Stands for one of `Capture.results`."""

    number: int


class Write(NamedTuple):
    place: int  # Among the inputs.
    value: Node
    has_gradient: bool  # Autograd sees it.
    is_counted: bool  # It raises the tensor's version.


@dataclass
class Capture:
    graph: Graph = field(default_factory=Graph)
    device: Any = None
    places: dict[Node, int] = field(default_factory=dict)  # Of the sources, among the inputs.
    tracked: set[Node] = field(default_factory=set)  # The values that have a gradient.
    writes: list[Write] = field(default_factory=list)
    writers: list[Step] = field(default_factory=list)  # The steps that write an input.
    examples: list[Any] = field(default_factory=list)  # The graph's results, with eager's strides.
    results: list[Result] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # With a `Made` for each tensor.
    steps: dict[Node, Step] = field(default_factory=dict)  # The one that made each call.

    @cached_property
    def extents(self) -> Extents:
        tensors = {place: self.graph.sources[node].tensor for node, place in self.places.items()}
        return Extents(tensors, {each.place for each in self.writes})

    def refuse(self, refusals: Collection[Refusal]) -> None:
        reasons = {(op, place): reason for op, place, reason in refusals}
        left: dict[Step, str] = {}
        for call, step in self.steps.items() if reasons else ():
            if (reason := reasons.get((call.origin.op, call.origin.place))) is not None:
                left.setdefault(step, f"{call.origin.op} ({reason})" if reason else call.origin.op)
        if left:
            raise Split(left)
        if refusals:
            raise ValueError(next(iter(refusals)).reason)


def capture(
    steps: Sequence[Step], inputs: Mapping[Step, Any], outputs: Sequence[Step], names: Mapping[Step, str]
) -> Capture:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return capture(steps, inputs, outputs, names)
    _check_inputs(steps, inputs)
    found, recorder, values = Capture(), StepRecorder(), dict(inputs)
    for place, (step, value) in enumerate(inputs.items()):
        if isinstance(value, torch.Tensor):
            values[step] = example = recorder.example_of(value)
            recorder.know(example, node := Node("source", example=example))
            found.graph.sources[node] = Source("input", names.get(step, step.name), value)
            found.places[node] = place
    with _modes_kept(steps, values):
        _record(steps, values, recorder, found)
    functionalizer = _functionalized(recorder, found)
    _note_writes(recorder, functionalizer, found)
    _note_results([values[each] for each in outputs], len(inputs), recorder, functionalizer, found)
    ends = [*found.graph.results, *(each.value for each in found.writes)]
    found.graph.calls, found.tracked = functionalizer.calls_for(ends), functionalizer.tracked
    seen = [*found.graph.results, *(each.value for each in found.writes if each.has_gradient)]
    try:
        found.refuse([*functionalizer.refusals_for(seen)])
    except Split as split:
        # In a part of its own, such a write is to an input, which autograd can be told of.
        heads = [each for each in steps if not unpacks(each)]
        ends = [a for a, b in pairwise(heads) if a in split.left or b in split.left]
        raise (Split(after=ends) if ends else split) from None
    found.refuse([*_complex_gradients(found)])
    return found


def _why_unusable(value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        is_constant = all(isinstance(each, _CONSTANTS) for each in tree_leaves(value))
        return None if is_constant or isinstance(value, torch.Size) else f"it takes a {type(value).__name__}"
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return f"it takes a {type(value).__name__}"
    if not is_strided(value) or value.device.type not in ("cpu", "cuda"):
        return "it takes a tensor that is sparse, nested or on another kind of device"
    try:
        as_dtype("", "", value.dtype)
    except TypeError:
        return f"it takes {value.dtype}"
    return None


def _check_inputs(steps: Sequence[Step], inputs: Mapping[Step, Any]) -> None:
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise Split(dict.fromkeys(steps, "a transform of torch.func"))
    unusable = {step: reason for step, value in inputs.items() if (reason := _why_unusable(value))}
    left = {}
    for step in steps if unusable else ():
        for reason in filter(None, map(unusable.get, step.all_input_nodes)):
            left[step] = f"{name_of(step)} ({reason})"
    if left:
        raise Split(left)


@contextmanager
def _modes_kept(steps: Sequence[Step], values: Mapping[Step, Any]) -> Iterator[None]:
    """A plan sets no mode, so steps that leave one changed must really run."""
    had_grad = torch.is_grad_enabled()
    try:
        yield
        is_changed = torch.is_grad_enabled() != had_grad
    finally:
        torch.set_grad_enabled(had_grad)
        entered = [each for each in steps if name_of(each) == "_enter_autocast" and each in values]
        still_open = [each for each in entered if not any(user in values for user in each.users)]
        for step in reversed(still_open):
            torch.amp._exit_autocast(values[step])
    if is_changed or still_open:
        raise Split


def _record(steps: Sequence[Step], values: dict[Step, Any], recorder: StepRecorder, found: Capture) -> None:
    for number, step in enumerate(steps):
        arguments, keywords = torch.fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
        if step.op == "call_method":
            call = partial(getattr(arguments[0], step.target), *arguments[1:], **keywords)
        else:
            call = partial(
                torch.detach if name_of(step) == "_get_data_attr" else step.target, *arguments, **keywords
            )
        start, had_grad = len(recorder.calls), torch.is_grad_enabled()
        try:
            values[step] = call() if sets_a_mode(step) else recorder.call(origin_of(step), call)
            swapped(values[step], torch.Tensor, recorder.node_of)  # It refuses one that no call has made.
        except Exception as error:
            cause = first_line(error)
            if type(error).__name__.startswith(("DataDependent", "DynamicOutputShape")):
                cause = "a number or a shape depends on a tensor's values"
            raise Split({step: f"{name_of(step)} ({cause})"}) from None
        if name_of(step) == "_get_data_attr":
            recorder.views[id(values[step])] = ViewOf(arguments[0], _DATA)
        calls = recorder.calls[start:]
        found.steps.update(dict.fromkeys(calls, step))
        if name_of(step) in _ABOUT_A_TENSOR or any(map(_changes_a_shape, calls)):
            raise Split({step: NO_WARNING})
        if reason := _why_unseen(step, calls, had_grad):
            raise Split({step: f"{name_of(step)} ({reason})"})
        if (device := _device_of(step, calls)) and found.device not in (None, device):
            raise Split(after=steps[number - 1 : number])
        found.device = device or found.device


def _changes_a_shape(call: Node) -> bool:
    """`torch.tensor` calls `detach_`, which has that tag too, on its own new tensor."""
    return call.has_tag(torch.Tag.inplace_view) and call.op != "aten.detach_"


def _why_unseen(step: Step, calls: Sequence[Node], had_grad: bool) -> str | None:
    """Whether the step does more than its calls show."""
    if had_grad and not is_pytorchs(step) and any(each.origin.no_grad for each in calls):
        return "it may have a gradient of its own"
    if any("as_strided" in each.op and each.arguments[-1] is not None for each in calls):
        return "it names a place in its operand's memory"
    return None


def _device_of(step: Step, calls: Sequence[Node]) -> Any:
    """A 0-d tensor on the CPU may meet tensors on any device."""
    made = [each.example for each in calls if each.function and isinstance(each.example, torch.Tensor)]
    read = [each.example for call in calls for each in call.operands() if each.op != "literal"]
    tensors = (
        *made,
        *(each for each in read if isinstance(each, torch.Tensor) and (each.ndim or not each.is_cpu)),
    )
    devices = {each.device for each in tensors}
    if len(devices) > 1 or any(each.type not in ("cpu", "cuda") for each in devices):
        raise Split({step: NO_WARNING})
    return devices.pop() if devices else None


def _functionalized(recorder: StepRecorder, found: Capture) -> Functionalizer:
    sources, calls = found.graph.sources, recorder.calls
    functionalizer = Functionalizer(sources, recorder.fake_mode, any(map(is_write, calls)))
    if not all(each.origin.no_grad for each in calls):
        functionalizer.tracked.update(node for node, each in sources.items() if each.tensor.requires_grad)
    for call in calls:
        call.origin = call.origin if functionalizer.tracked else call.origin._replace(no_grad=False)
        if call.op in _LIKE_ANOTHER and isinstance(other := call.arguments[1], Node):
            blank = call_node(torch.ops.aten.empty_like.default, [other], {}, other.example.detach())
            functionalizer.add(blank := replace(blank, origin=call.origin))
            call.arguments[1] = blank
        functionalizer.add(call)
    return functionalizer


def _base_of(tensor: Any, recorder: StepRecorder) -> tuple[Any, list[Callable[[Any], Any]]]:
    views = []
    while view := recorder.views.get(id(tensor)):
        tensor = view.operand
        views.append(view.make)
    return tensor, views[::-1]


def _note_writes(recorder: StepRecorder, functionalizer: Functionalizer, found: Capture) -> None:
    writers: dict[int, dict[Step, None]] = defaultdict(dict)
    counted = set()
    for call in filter(is_write, recorder.calls):
        pairs = [*zip(call.schema.arguments, call.arguments, strict=True)]
        written = [value for each, value in pairs if each.alias_info and each.alias_info.is_write]
        for node in tree_leaves(written or call.arguments):  # A norm's schema does not say.
            if isinstance(node, Node):
                base, views = _base_of(node.example, recorder)
                writers[id(base)][found.steps[call]] = None
                if written and _DATA not in views:
                    counted.add(id(base))
    for node, place in found.places.items():
        if (last := functionalizer.value_of(node)) is node:
            continue
        steps = [*writers[id(node.example)]]
        is_unseen = last in functionalizer.tracked and any(functionalizer.refusals_for([last]))
        if is_unseen and steps[1:]:  # One copy back cannot stand for writes with and without a gradient.
            raise Split(after=steps[:-1])
        has_gradient = last in functionalizer.tracked and not is_unseen
        found.writes.append(Write(place, last, has_gradient, has_gradient or id(node.example) in counted))
        found.writers += steps


def _note_results(
    outputs: list[Any], inputs: int, recorder: StepRecorder, functionalizer: Functionalizer, found: Capture
) -> None:
    bases = {id(node.example): place for node, place in found.places.items()}
    made: dict[int, Made] = {}

    def note(tensor: Any) -> Made:
        if id(tensor) not in made:
            base, views = _base_of(tensor, recorder)
            if id(base) not in bases:
                bases[id(base)] = inputs + len(found.graph.results)
                found.graph.results.append(functionalizer.value_of(recorder.node_of(base)))
                found.examples.append(base)
            made[id(tensor)] = Made(len(found.results))
            found.results.append(Result(bases[id(base)], views))
        return made[id(tensor)]

    found.outputs = [tree_map_only(torch.Tensor, note, each) for each in outputs]


def _complex_gradients(found: Capture) -> Iterator[Refusal]:
    for call in found.tracked.intersection(found.graph.calls):
        examples = (each.example for each in (call, *call.operands()) if each in found.tracked)
        if any(isinstance(each, torch.Tensor) and each.is_complex() for each in examples):
            yield call.origin.refused("the gradient of a complex number")
