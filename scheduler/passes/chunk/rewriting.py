"""Chooses the chunks, and writes out the commands of each. A result that sums over rows becomes a total."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from math import prod

from pykernels._internal import wide_type
from scheduler.analysis import Timeline
from scheduler.ir import Buffer, Command, Record, View
from scheduler.ir.boxes import meet
from scheduler.ir.geometry import Shape
from scheduler.ir.regions import is_whole, steps_back
from scheduler.ops.bounds import as_checked, check_for
from scheduler.passes.chunk.cuts import (
    Cut,
    as_slice,
    axes_lacking,
    cut_from,
    parts_of,
    row_boxes,
    seen_through,
    shape_of,
    share_of,
)
from scheduler.passes.chunk.group import Group, group_around
from scheduler.passes.context import CannotRewrite, Context, first_refusal

# Each chunk reads the weights again, and passes over their gradient. With these rows that is a few hundredths
# of its products' time. A GPU does several times as much arithmetic for each byte.
_CPU_ROWS, _GPU_ROWS = 512, 4096
_LEAST_ROWS, _LEAST_BYTES = 256, 2**22  # Logits that cannot give two such chunks are left alone.
_MOST_CHUNKS = 32  # Each has commands of its own, which take time to compile.
_LEANER, _FEWEST_ROWS = (1, 2, 8), 64  # Under a budget: how many times as many chunks, and their least size.


def chunk(timeline: Timeline, context: Context) -> Iterator[Record]:
    usual_rows = _CPU_ROWS if context.device.context is None else _GPU_ROWS
    pending = dict.fromkeys(timeline[at] for at in timeline.positions() if _chunk_count(timeline[at], 1) > 1)
    while pending:
        loss = next(iter(pending))
        loss_at = next(use.at for use in timeline.of_buffer(loss.out.buffer) if use.command is loss)
        group = group_around(timeline, loss_at)
        for command in group.members.values():
            pending.pop(command, None)
        for buffer, reason in group.left_whole.items():
            yield _record(loss, [buffer], "chunks", reason)
        if not group.cut or not group.has_product:
            continue
        try:
            chunks = _chunks_for(loss, group, context.pressure.choose(_counts(loss, usual_rows)), timeline)
        except CannotRewrite as refusal:
            yield _record(loss, group.cut, "chunks", str(refusal))
        else:
            _replace(timeline, group, list(chunks.commands()))
            yield _record(loss, group.cut, f"{len(chunks.cuts)} chunks", None)


def _record(loss: Command, buffers: Sequence[Buffer], chunks: str, refusal: str | None) -> Record:
    names = tuple(buffer.name for buffer in buffers)
    return Record(
        "chunk", f"{loss.op} takes {', '.join(names)} in {chunks} of rows", loss.source, refusal, names
    )


def _chunk_count(loss: Command, usual_rows: int) -> int:
    if not loss.row.algebra.reads_logits:
        return 0
    rows, nbytes = prod(loss.inputs[0].shape[:-1]), loss.inputs[0].nbytes
    return min(max(round(rows / usual_rows), 2), rows // _LEAST_ROWS, nbytes // _LEAST_BYTES, _MOST_CHUNKS)


def _counts(loss: Command, usual_rows: int) -> list[int]:
    """The usual number of chunks, and the larger ones that a memory budget may ask for."""
    usual, most = _chunk_count(loss, usual_rows), prod(loss.inputs[0].shape[:-1]) // _FEWEST_ROWS
    return sorted({max(usual, min(usual * factor, most, _MOST_CHUNKS)) for factor in _LEANER})


def _chunks_for(loss: Command, group: Group, count: int, timeline: Timeline) -> "Chunks":
    """Chunks keep to the edges of a batch's sequences, if some view of the logits has those as an axis."""
    logits, members, refusals = loss.inputs[0], list(group.members.values()), []
    views = (view for command in members for view in command.views if view.buffer in group.cut)
    shapes = [logits.shape, *(shape for view in views for _, shape in steps_back(view))]
    alike: dict[Shape, None] = dict.fromkeys(
        shape for shape in shapes if prod(shape) == logits.size and shape[-1] == logits.shape[-1]
    )
    most_rows = -(-prod(logits.shape[:-1]) // count)
    for shape in sorted(alike, key=len, reverse=True):
        try:
            cuts = [cut_from(loss, shape, box, members) for box in row_boxes(shape, most_rows)]
            chunks = Chunks(members, cuts, timeline)
            if refusal := first_refusal(CONDITIONS, chunks):
                raise CannotRewrite(refusal)
            return chunks
        except CannotRewrite as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _replace(timeline: Timeline, group: Group, commands: list[Command]) -> None:
    last, moved = max(group.members), {*group.members, *group.later}
    before = [timeline[at] for at in timeline.positions() if at < last and at not in moved]
    after = [timeline[at] for at in (*group.later, *(at for at in timeline.positions() if at > last))]
    timeline.reset(replace(timeline.listing(), commands=(*before, *commands, *after)))


class Chunks:
    def __init__(self, members: list[Command], cuts: list[Cut], timeline: Timeline) -> None:
        self.members, self.cuts = members, cuts
        self.totals = {
            command: self._total_for(command)
            for command in members
            if any(axes_lacking(command, cut.spans[command], -1) for cut in cuts if command in cut.spans)
        }
        outs = (out for command in members if command not in self.totals for out in command.outs)
        self.written = dict.fromkeys(out.buffer for out in outs)  # Each chunk has its own rows of these.
        inside = set(members)
        self.private = [
            each for each in self.written if all(use.command in inside for use in timeline.of_buffer(each))
        ]

    def _total_for(self, command: Command) -> View:
        """Its own result, unless that is narrow, or is something that must not change bit by bit."""
        out, dtype = command.out, wide_type(command.out.dtype)
        is_read = any(view.buffer is out.buffer for each in self.members for view in each.inputs)
        if out.dtype == dtype and is_whole(out) and out.placement and not (is_read or command.writes_state):
            return out
        return View(Buffer(f"{out.buffer.name}:total", out.shape, dtype, scope=command.scope))

    @cached_property
    def _checked_first(self) -> list[Command]:
        """So that an error gives a bad label's place among all the labels."""
        return [each for each in self.members if each.can_stop and each.inputs[1].buffer not in self.written]

    def commands(self) -> Iterator[Command]:
        yield from map(check_for, self._checked_first)
        for command, total in self.totals.items():
            yield from _start_of_total(command, total)
        for number, cut in enumerate(self.cuts):
            parts = {
                buffer: View(replace(buffer, name=f"{buffer.name}.{number}", shape=shape_of(box)))
                if buffer in self.private
                else View(buffer).then(as_slice(box))
                for buffer, box in cut.boxes.items()
                if buffer in self.written
            }
            for command in filter(cut.spans.__contains__, self.members):
                yield from self._piece(command, cut, parts)
        for command, total in self.totals.items():
            if total is not command.out:
                yield _converted(command, total, command.out)

    def _piece(self, command: Command, cut: Cut, parts: dict[Buffer, View]) -> Iterator[Command]:
        spans = cut.spans[command]
        views, boxes = [], parts_of(command, spans)
        for view, box in zip(command.views, boxes, strict=True):
            seen = view.buffer in parts and seen_through(view, cut.boxes[view.buffer])
            views.append(parts[view.buffer].through(seen[1]) if seen else view.then(as_slice(box)))
        at, share = command.row.algebra.averaged_at, 1.0
        if at is not None:
            share = float(share_of(command, spans, axes_lacking(command, spans, at)))
            if 0 <= at < len(command.inputs) and share != 1:
                given, views[at] = views[at], command.scratch_like(views[at])
                yield command.copy_beside(given, views[at]).with_attributes(alpha=share)
        piece = command.on(tuple(views[: len(command.inputs)]), *views[len(command.inputs) :])
        piece = as_checked(piece) if command in self._checked_first else piece
        if command in self.totals:
            yield from _added_to(self.totals[command].then(as_slice(boxes[-1])), piece, share)
        else:
            yield piece


def _converted(beside: Command, source: View, target: View) -> Command:
    if source.dtype == target.dtype:
        return beside.copy_beside(source, target)
    return beside.replacement("cast", (source,), target, {"dtype": target.dtype})


def _start_of_total(command: Command, total: View) -> Iterator[Command]:
    """`addto` then lets the first chunk overwrite the zeros."""
    if not command.beta:
        yield command.fill_beside(total, 0)
    elif total is not command.out:
        yield _converted(command, command.out, total)
    if command.beta not in (0, 1):
        yield command.copy_beside(total, total).with_attributes(alpha=command.beta)


def _added_to(total: View, piece: Command, share: float) -> Iterator[Command]:
    if piece.takes_alpha:
        piece = piece.with_attributes(out_dtype=total.dtype) if total.dtype != piece.out.dtype else piece
        alpha = piece.alpha if share == 1 else piece.alpha * share
        yield piece.on(piece.inputs, total).with_attributes(alpha=alpha, beta=1)
        return
    term, wide = piece.scratch_like(piece.out), piece.scratch_like(total)
    yield piece.on(piece.inputs, term)
    yield _converted(piece, term, wide)
    yield piece.replacement("add", (total, wide), total, {"alpha": 1 if share == 1 else share})


# The conditions. Each returns the reason for refusing, or None.


def totals_are_used_only_afterwards(chunks: Chunks) -> str | None:
    """The gradient of `log(loss)`, for one, needs the loss of all rows before it can start on any."""
    summed: dict[Buffer, Command] = {}
    for command in chunks.members:
        for view in command.views:
            if view.buffer in summed:
                return f"{command.label} needs {view}, which {summed[view.buffer].label} sums over all rows"
        if command in chunks.totals:
            summed[command.out.buffer] = command
            if command.out.buffer in chunks.written:
                return f"{command.label} sums into {command.out}, which other rows write too"
    return None


def totals_are_plain_sums(chunks: Chunks) -> str | None:
    for command in chunks.totals:
        if command.attributes.get("activation") or command.inputs[2:]:
            return f"{command.label} has an epilogue, which must wait for all rows"
    return None


def each_row_is_done_once(chunks: Chunks) -> str | None:
    for command in chunks.members:
        every = [cut.spans[command] for cut in chunks.cuts if command in cut.spans]
        if sum(share_of(command, spans, spans) for spans in every) != 1:
            return f"{command.label} does not work row by row"
    for buffer in chunks.written:
        boxes = [cut.boxes[buffer] for cut in chunks.cuts if buffer in cut.boxes]
        if any(meet(*pair) for pair in combinations(boxes, 2)):
            return f"two chunks would need the same part of {buffer.name}"
    return None


def chunks_keep_to_their_own_rows(chunks: Chunks) -> str | None:
    for cut in chunks.cuts:
        for command, spans in cut.spans.items():
            for view, part in zip(command.views, parts_of(command, spans), strict=True):
                seen = view.buffer in cut.boxes and seen_through(view, cut.boxes[view.buffer])
                if view.buffer in chunks.written and not (seen and seen[0] == part):
                    return f"{command.label} needs rows of {view} that are in another chunk"
    return None


def state_waits_for_the_labels(chunks: Chunks) -> str | None:
    """A run that stops must leave state as it would without chunks."""
    stops = [at for at, command in enumerate(chunks.members) if command.row.flow.can_stop]
    for at, command in enumerate(chunks.members):
        if command.writes_state and stops and (command not in chunks.totals or at <= stops[-1]):
            return f"{chunks.members[stops[-1]].label} may stop the run when part of {command.out} is written"
    return None


def memory_is_saved(chunks: Chunks) -> str | None:
    added = sum(total.nbytes for command, total in chunks.totals.items() if total is not command.out)
    saved = sum(buffer.nbytes for buffer in chunks.private) * (len(chunks.cuts) - 1) // len(chunks.cuts)
    return f"the totals would take {added} bytes, and chunks save {saved}" if added >= saved else None


CONDITIONS = (
    totals_are_used_only_afterwards,
    totals_are_plain_sums,
    each_row_is_done_once,
    chunks_keep_to_their_own_rows,
    state_waits_for_the_labels,
    memory_is_saved,
)
