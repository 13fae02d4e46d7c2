"""Cuts a program with gradients into a forward plan, and plans for the backward pass that run later.

The cut comes after layout, so the passes that need both directions have seen them. A buffer that crosses a
cut becomes an output of one piece and an input of others, under one name. The backward pass is several
pieces, so that the caller can free what each has finished with.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from scheduler.analysis import Timeline
from scheduler.devices.base import Device, prepare_all
from scheduler.ir import Buffer, Command, Listing, Role, View
from scheduler.ir.regions import is_whole
from scheduler.passes.dead import drop_if_dead
from scheduler.passes.zeros import overwrites, without_zeros
from scheduler.planner.assembly import assemble
from scheduler.planner.options import Options
from scheduler.planner.pipeline import PIPELINE, RECOMPUTE_AT, PassManager
from scheduler.planner.planning import Compiled
from scheduler.verify import verify

# A piece holds all its inputs and outputs at once, so more pieces need less memory. Each costs a call.
MOST_PIECES, LEAST_PIECE_BYTES = 16, 2**23


@dataclass(frozen=True)
class Piece:
    commands: Sequence[Command]
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, Buffer]
    gradients: frozenset[str]  # The inputs that depend on a seed, and so may be known to be zero.

    def updated(self, zeros: Collection[str]) -> frozenset[str]:
        """The inputs that it writes in place. An earlier piece made each, so nothing else holds it."""
        return self.gradients.intersection(self.outputs).difference(zeros)


class Cut:
    """`results` names the forward pass's outputs, and `seeds` the inputs that come only after it has run."""

    def __init__(
        self,
        source: Listing,
        device: Device,
        options: Options,
        results: Collection[str],
        seeds: Collection[str],
    ) -> None:
        # Chunks would take turns between the loss and its gradient.
        self._source, self._options = source, replace(options, disable=(*options.disable, "chunk"))
        self._context = self._options.context(device)
        self._listing = listing = PassManager(source).run(PIPELINE[:RECOMPUTE_AT], self._context)
        returned = {each for each in listing.named if each.role == "output" and each.name in results}
        commands = _saved_in_results(listing.commands, returned)
        ends = (at for at, each in enumerate(commands, 1) if _is_needed_by_forward(each, returned))
        end = max(ends, default=0)
        seeded = {each for each in listing.named if each.role == "input" and each.name in seeds}
        if any(view.buffer in seeded for each in commands[:end] for view in each.reads):
            raise ValueError("its gradients cannot be kept apart from its results")
        bounds = [0, end, *_backward_cuts(commands, end), len(commands)]
        parts = [commands[a:b] for a, b in pairwise(bounds)]
        # An empty output has lost its commands, but some piece must give it.
        for empty in (each for each in listing.named if each.role == "output" and not each.size):
            parts[0 if empty in returned else -1].append(source.commands[-1].fill_beside(View(empty), 0))
        self.forward, *self.backward = _pieces(parts, listing, seeded)

    def compiled(self, piece: Piece, zeros: Collection[str] = ()) -> Compiled:
        """The inputs in `zeros` are left out, and so are the outputs that are then zero."""
        absent = [piece.inputs[name] for name in sorted(zeros)]
        present = [piece.inputs[name] for name in piece.gradients.difference(zeros)]
        commands, zero = without_zeros(piece.commands, absent, present)
        outputs = {name: each for name, each in piece.outputs.items() if each not in zero}
        inputs = {name: each for name, each in piece.inputs.items() if name not in zeros}
        timeline = Timeline(_standing_alone(commands, inputs, outputs, piece.updated(zeros)))
        for at in timeline.positions(backwards=True) if zeros else ():
            drop_if_dead(timeline, at, "simplify")
        sources = {each.source for each in commands}
        records = tuple(each for each in self._listing.records if each.source in sources)
        passes = PassManager(replace(timeline.listing(), records=records))
        listing = passes.run(PIPELINE[RECOMPUTE_AT:], self._context)
        assembly = assemble(listing, prepare_all(listing.commands, self._context.prepare), share_memory=True)
        verify(listing, assembly.arena)
        large = (each for each in self._source.buffers() if each.role == "constant" and each.size > 1)
        source = self._source.with_buffers(
            {each: replace(each) for each in large}
        )  # As in `_standing_alone`.
        return with_state_given(Compiled(source, self._options, listing, assembly))


def _is_needed_by_forward(command: Command, returned: Collection[Buffer]) -> bool:
    is_check = command.can_stop and command.phase == "forward"
    return is_check or any(out.buffer in returned for out in command.outs)


def _saved_in_results(commands: Sequence[Command], returned: Collection[Buffer]) -> list[Command]:
    """A temporary that is copied to a result as it lies is made there, so that it is not held twice."""
    last_writes = {out.buffer: at for at, each in enumerate(commands) for out in each.outs}
    places: dict[Buffer, View] = {}
    kept = []
    for at, command in enumerate(commands):
        if command.is_assignment and command.out.buffer in returned:
            source, out = command.inputs[0], command.out
            is_alike = is_whole(source) and is_whole(out) and source.placement == out.placement
            is_final = source.buffer.role == "temporary" and last_writes[source.buffer] < at
            if is_alike and is_final and source.buffer not in places:
                places[source.buffer] = _in_place_of(source.buffer, out.buffer)
                continue
        kept.append(command)
    return _moved(kept, places)


def _backward_cuts(commands: Sequence[Command], start: int) -> list[int]:
    """Each stretch frees or returns an equal share of the bytes, and is cut where the fewest are in use."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for at, command in enumerate(commands):
        for buffer in (view.buffer for view in command.views if not view.buffer.is_filled_before_run):
            first.setdefault(buffer, at)
            last[buffer] = at
    finished, changes = [0] * len(commands), [0] * len(commands)
    for buffer in (each for each in first if last[each] >= start):
        if first[buffer] < start or buffer.role == "output":
            finished[last[buffer]] += buffer.nbytes
        if first[buffer] >= start:
            changes[first[buffer]] += buffer.nbytes
            changes[last[buffer]] -= buffer.nbytes
    total, in_use = sum(finished), [*accumulate(changes)]
    share = max(total // MOST_PIECES, LEAST_PIECE_BYTES)
    stretches = defaultdict(list)
    for at, done in enumerate(accumulate(finished[:-1])):
        if share // 2 <= done <= total - share // 2:
            stretches[(done - share // 2) // share].append(at)
    return [1 + min(places, key=in_use.__getitem__) for places in stretches.values()]


def _pieces(parts: Sequence[Sequence[Command]], whole: Listing, seeds: set[Buffer]) -> Iterator[Piece]:
    names = {buffer: buffer.name for buffer in whole.named}
    taken = set(names.values())
    used = [dict.fromkeys(view.buffer for each in part for view in each.views) for part in parts]
    last_users = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    filled, gradients = {each for each in whole.named if each.role == "input"}, set(seeds)
    for number, part in enumerate(parts):
        written = dict.fromkeys(out.buffer for each in part for out in each.outs)
        outputs = [each for each in written if each.role == "output" or last_users[each] > number]
        for buffer in (each for each in outputs if each not in names):
            names[buffer] = buffer.name if buffer.name not in taken else f"{buffer.name}@{len(names)}"
            taken.add(names[buffer])
        inputs = {names[each]: each for each in used[number] if each in filled}
        seeded = frozenset(name for name, each in inputs.items() if each in gradients)
        yield Piece(part, inputs, {names[each]: each for each in outputs}, seeded)
        filled.update(written)
        for command in part:
            if any(view.buffer in gradients for view in command.reads):
                gradients.update(out.buffer for out in command.outs)


def _standing_alone(
    commands: Sequence[Command],
    inputs: Mapping[str, Buffer],
    outputs: Mapping[str, Buffer],
    updated: Collection[str],
) -> Listing:
    """Those in `updated` become state. No other input is written, since the piece may run again."""

    def dense(name: str, like: Buffer, role: Role) -> Buffer:
        return Buffer(name, tuple(like.shape[axis] for axis in like.axes), like.dtype, role)

    writers = defaultdict(list)
    for command in commands:
        for out in command.outs:
            writers[out.buffer].append(command)
    results = {
        old: dense(name, old, "state" if name in updated else "output") for name, old in outputs.items()
    }
    given = {old: dense(name, old, "input") for name, old in inputs.items() if name not in updated}
    # Each plan has constants of its own, since it lets go of their values.
    places = {
        buffer: View(replace(buffer, role="constant" if buffer.role == "constant" else "temporary"))
        for buffer in {view.buffer for each in commands for view in each.views}
        if buffer.role != "temporary"
    }
    places |= {old: _in_place_of(old, new) for old, new in given.items() if old not in writers}
    places |= {old: _in_place_of(old, new) for old, new in results.items()}
    before = defaultdict(list)
    for old, (first, *_) in writers.items():
        whole = places.get(old, View(old))
        if old in given:
            before[commands[0]].append(first.copy_beside(_in_place_of(old, given[old]), whole))
        elif (
            old in results and results[old].role == "output" and not overwrites(first, old)
        ):  # Some of it may be neither written nor read.
            before[first].append(first.replacement("reserve", (), View(whole.buffer), {}))
    pairs = zip(commands, _moved(commands, places), strict=True)
    rewritten = tuple(each for old, new in pairs for each in (*before.get(old, ()), new))
    return Listing(rewritten, (*given.values(), *results.values()))


def _in_place_of(old: Buffer, new: Buffer) -> View:
    """The view of `new` that has the shape and the strides of `old`."""
    return View(new).reshape([old.shape[axis] for axis in old.axes]).transpose(np.argsort(old.axes).tolist())


def _moved(commands: Sequence[Command], places: Mapping[Buffer, View]) -> list[Command]:
    def change(view: View) -> View:
        return places[view.buffer].through(view.steps) if view.buffer in places else view

    return [each.with_views(change) for each in commands]


def with_state_given(compiled: Compiled) -> Compiled:
    """Each run is given its state as an input, and writes it in place. That must lie in C order."""
    source, options, listing, assembly = compiled
    state = [each for each in listing.named if each.role == "state"]
    assert all(each.placement == replace(each, order=None).placement for each in state)
    inputs = {each: replace(each, role="input", donated=True, initial=None) for each in state}
    named, blocks = (tuple(inputs.get(b, b) for b in each) for each in (listing.named, assembly.blocks))
    return Compiled(source, options, replace(listing, named=named), replace(assembly, blocks=blocks))
