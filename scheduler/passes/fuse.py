"""Runs neighbouring commands as one kernel, so that the value between them never reaches memory.

A product reads through the copies that lead to it, and its epilogue takes over what follows it. A residual
add is best made in place, by `addto`, so epilogues are filled both before that pass and after it.
Elementwise chains come last, since they would swallow the adds.
"""

from __future__ import annotations

from collections.abc import Iterator

from scheduler.analysis import Timeline
from scheduler.commands import Command, Record
from scheduler.history import Access, Position
from scheduler.passes.casts import widens_to_float32
from scheduler.passes.chains import extend_chain
from scheduler.passes.epilogue import with_epilogue
from scheduler.passes.moves import bypass, fusion_record, join, only_read
from scheduler.passes.split import split
from scheduler.regions import is_reshaped, is_same, is_scattered, moved, overlaps
from scheduler.views import View

_EPILOGUE = "an epilogue scales by a constant, adds one bias and one residual, and then applies relu"


def fuse_products(uses: Timeline) -> list[Record]:
    records: list[Record] = []
    for at in uses.positions(backwards=True):  # So that a copy of a copy goes too.
        if uses[at].is_assignment:
            records += _read_through(uses, at)
        elif widens_to_float32(uses[at]):
            records += _read_narrow(uses, at)
    for at in uses.positions():
        if uses[at].row.part:
            records += split(uses, at)
    for at in uses.positions():
        if uses[at].takes_beta:
            filled = _fill_epilogue(uses, at, before_addto=True)
            records += (record for record in filled if not record.refusal)  # It is tried again.
    return records


def fuse_chains(uses: Timeline, adds_residuals: bool) -> list[Record]:
    records: list[Record] = []
    for at in uses.positions():
        if uses[at].takes_beta:
            records += _fill_epilogue(uses, at, before_addto=False, adds_residuals=adds_residuals)
        elif uses[at].row.expression:
            records += extend_chain(uses, at)
    return records


def _read_through(uses: Timeline, at: Position) -> Iterator[Record]:
    copy = uses[at]
    (source,) = copy.inputs
    reads = uses.readers(at) if source.shape == copy.out.shape else None
    if reads and all(uses[read.at].row.takes_any_strides for read in reads):
        reader, is_slow = uses[reads[0].at], len(reads) > 1 and is_scattered(source)
        yield fusion_record(
            copy, reader, f"each would gather {source}" if is_slow else bypass(uses, at, reads)
        )


def _read_narrow(uses: Timeline, at: Position) -> Iterator[Record]:
    cast = uses[at]
    reads = uses.readers(at) if cast.inputs[0].shape == cast.out.shape else None
    if reads and all(uses[read.at].row.reads_narrow for read in reads):
        yield fusion_record(cast, uses[reads[0].at], bypass(uses, at, reads))


def _fill_epilogue(
    uses: Timeline, at: Position, before_addto: bool, adds_residuals: bool = False
) -> Iterator[Record]:
    """A product that moves to its reader's place is met again there."""
    while at in uses and uses[at].takes_beta and (read := only_read(uses, at)):
        product, reader = uses[at], uses[read.at]
        if before_addto and _may_accumulate(reader, read.view):
            return
        finished = with_epilogue(product, reader, read.view, adds_residuals)
        if finished is None:
            if product.row.takes_activation and _looks_like_an_epilogue(reader):
                yield fusion_record(product, reader, _EPILOGUE)
            return
        refusal = _write_through(uses, at, read, finished)
        if refusal is None or _finish_in_place(uses, at, read, finished):
            yield fusion_record(product, reader, None)
            continue
        if not (reader.is_assignment and product.beta):  # Such a copy is merge's to deal with.
            yield fusion_record(product, reader, refusal)
        return


def _looks_like_an_epilogue(reader: Command) -> bool:
    row = reader.row
    return bool(row.activation or row.factors or (row.scaling and row.scaling(reader)))


def _may_accumulate(reader: Command, read: View) -> bool:
    """Adding onto the other term would need less memory than taking it as a bias."""
    others = (view for view in reader.inputs if view.size == read.size and not is_same(view, read))
    return any(view.buffer.role == "temporary" or overlaps(view, reader.out) for view in others)


def _write_through(uses: Timeline, at: Position, read: Access, finished: Command) -> str | None:
    """The product writes its reader's `out`."""
    target, is_conv = uses[read.at].out, finished.row.channels_last
    if finished.beta and not is_same(read.view, target):
        return f"{finished.op} adds onto {finished.out}"
    out = moved(finished.out, read.view, target.reshape(read.view.shape))
    if out.placement is None or (is_conv and is_reshaped(out)):
        return f"{out} is a reshape that needs a copy"
    if is_scattered(out):
        return f"{finished.op} would write {out} one element at a time"
    return join(uses, at, read.at, finished.on(finished.inputs, out))


def _finish_in_place(uses: Timeline, at: Position, read: Access, finished: Command) -> bool:
    """The product keeps its own `out`, and its reader is left as a copy."""
    reader = uses[read.at]
    terms = finished.inputs[finished.row.bias_at :] if len(finished.inputs) > len(uses[at].inputs) else ()
    if reader.out.dtype != finished.out.dtype:
        return False
    if reader.is_assignment or any(uses.write_between(term, at, read.at) for term in terms):
        return False
    uses.put(at, finished)
    if is_same(read.view, reader.out):
        uses.remove(read.at)
    else:
        uses.put(read.at, reader.copy_beside(read.view, reader.out))
    return True
