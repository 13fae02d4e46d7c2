"""Turns `sum = a + f(x)` into `a = f(x) + beta * a`, so that the add and f's own buffer both go.

A sum of several terms loses one at each step, which leaves a chain of producers on one accumulator.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pykernels._internal import wide_type
from scheduler.analysis import Position, Timeline
from scheduler.ir import Command, Record, View
from scheduler.ir.regions import is_reshaped, is_same, moved, overlaps, steps_between
from scheduler.ops.checks import fits_epilogue
from scheduler.passes.constants import adds_onto_zeros
from scheduler.passes.context import Context, first_refusal
from scheduler.passes.dead import drop_if_dead


@dataclass(frozen=True)
class Term:
    view: View
    factor: complex


@dataclass(frozen=True)
class Fold:
    """The producer of `term` is to add its result onto `accumulator`."""

    sum_at: Position
    terms: list[Term]
    term: Term
    accumulator: Term
    producer_at: Position
    producer: Command
    result: View  # The producer's, that holds the term.

    @property
    def other_results(self) -> list[View]:
        return [out for out in self.producer.outs if out is not self.result]


def addto(timeline: Timeline, context: Context) -> Iterator[Record]:
    for at in timeline.positions():
        if timeline[at].is_sum:
            yield from _fold_sum(timeline, at, context.max_inplace_grad_add)
    for at in timeline.positions():
        if timeline[at].beta:
            yield from _skip_zeros(timeline, at)


def _fold_sum(timeline: Timeline, at: Position, max_terms: int) -> Iterator[Record]:
    command = timeline[at]
    assert command.row.algebra.factors is not None
    terms = list(map(Term, command.inputs, command.row.algebra.factors(command)))
    while len(terms) > 1:
        fold, records = _first_legal_fold(timeline, at, terms, max_terms)
        yield from records
        if fold is None:
            return
        terms = _apply(fold, timeline)


def _first_legal_fold(
    timeline: Timeline, at: Position, terms: list[Term], max_terms: int
) -> tuple[Fold | None, list[Record]]:
    """With its record, or else None and the refusals."""
    source, refused = timeline[at].source, []
    for fold in _candidates(timeline, at, terms):
        change = f"{fold.producer.op} adds {fold.term.view} onto {fold.accumulator.view}"
        if len(terms) >= max_terms:
            limit = f"the sum has {len(terms)} terms, and max_inplace_grad_add is {max_terms}"
            return None, [Record("addto", change, source, limit)]
        refusal = first_refusal(CONDITIONS, fold, timeline)
        if refusal is None:
            return fold, [Record("addto", change, source, merged=_merged(fold, timeline[at].out))]
        refused.append(Record("addto", change, source, refusal, (fold.term.view.buffer.name,)))
    return None, refused


def _merged(fold: Fold, total: View) -> tuple[tuple[str, str], ...]:
    """After the last fold, the accumulator and the total may become one buffer, under either's name."""
    term, accumulator = fold.term.view.buffer.name, fold.accumulator.view.buffer.name
    last = ((total.buffer.name, accumulator), (accumulator, total.buffer.name))
    return ((term, accumulator), *(last if len(fold.terms) == 2 else ()))


def _candidates(timeline: Timeline, at: Position, terms: list[Term]) -> Iterator[Fold]:
    """Early producers come first, and each tries the latest term that exists before it runs."""
    out = timeline[at].out
    writes = [(term, timeline.last_write(term.view, at)) for term in terms if term.view.shape == out.shape]
    made = sorted(((write, term) for term, write in writes if write), key=lambda pair: pair[0].at)
    places = list(range(len(made)))
    for place in places[1:] + places[:1]:  # The very first would have to wait for another.
        write, term = made[place]
        producer = write.command
        if producer and producer.takes_beta and write.view not in producer.accumulators:
            for _, accumulator in made[:place][::-1] + made[place + 1 :]:
                yield Fold(at, terms, term, accumulator, write.at, producer, write.view)


# The conditions. Each returns the reason for refusing, or None.


def producer_gives_only_the_term(fold: Fold, timeline: Timeline) -> str | None:
    term, out = fold.term.view, fold.result
    if out.size != term.size or steps_between(term, out) is None:
        return f"{fold.producer.label} writes {out}, which is not just the term"
    return None


def producer_runs_once_for_each_sum(fold: Fold, timeline: Timeline) -> str | None:
    if fold.producer.scope != timeline[fold.sum_at].scope:
        return f"{fold.producer.label} is outside the loop that holds the sum"
    return None


def producer_is_linear(fold: Fold, timeline: Timeline) -> str | None:
    """An activation would apply to the accumulator too, and alpha does not scale a bias."""
    if fold.producer.attributes.get("activation"):
        return f"{fold.producer.label} has an activation"
    if fold.term.factor != 1 and fold.producer.has_bias:
        return f"the sum scales the bias of {fold.producer.label}"
    return None


def factors_fit_alpha_and_beta(fold: Fold, timeline: Timeline) -> str | None:
    dtype = fold.term.view.dtype
    if fold.term.factor != 1 and not fold.producer.takes_alpha:
        return f"the sum scales {fold.term.view}, and {fold.producer.label} has no alpha"
    for factor in (fold.term.factor * fold.producer.alpha, fold.accumulator.factor):
        if not fits_epilogue(factor, dtype):
            return f"the factor {factor} does not fit {wide_type(dtype)}" if factor else "a factor is zero"
    return None


def term_has_no_other_reader(fold: Fold, timeline: Timeline) -> str | None:
    term = fold.term.view
    if term.buffer.role != "temporary":
        return f"{term} is {term.buffer.role}"
    between = next(timeline.after(term, fold.producer_at))
    reader = between if between.at < fold.sum_at else timeline.next_reader(term, fold.sum_at)
    return reader and f"{timeline.describe(reader.at)} also reads {term}"


def terms_are_apart(fold: Fold, timeline: Timeline) -> str | None:
    for own in (fold.term, fold.accumulator):
        if any(other is not own and overlaps(other.view, own.view) for other in fold.terms):
            return f"the sum reads {own.view} twice"
    return None


def accumulator_is_no_operand(fold: Fold, timeline: Timeline) -> str | None:
    if any(overlaps(view, fold.accumulator.view) for view in fold.producer.inputs):
        return f"{fold.accumulator.view} is an operand of {fold.producer.label}"
    if any(overlaps(out, fold.accumulator.view) for out in fold.other_results):
        return f"{fold.accumulator.view} is another result of {fold.producer.label}"
    return None


def accumulator_is_free_to_change(fold: Fold, timeline: Timeline) -> str | None:
    accumulator = fold.accumulator.view
    if accumulator.buffer.role == "state" and not is_same(accumulator, timeline[fold.sum_at].out):
        return f"{accumulator} is state"
    reader = timeline.next_reader(accumulator, fold.sum_at)
    return reader and f"{timeline.describe(reader.at)} needs {accumulator} as it was"


def accumulator_stays_a_view(fold: Fold, timeline: Timeline) -> str | None:
    """Layout would copy it out and back again, which costs more than the add."""
    accumulator = fold.accumulator.view
    has_strides = accumulator.placement or moved(fold.result, fold.term.view, accumulator).placement
    users = (access.command for access in timeline.of_buffer(accumulator.buffer) if access.command)
    if not has_strides or (
        is_reshaped(accumulator) and any(user.row.operands.channels_last for user in users)
    ):
        return f"{accumulator} is a reshape that needs a copy"
    return None


def producer_can_wait(fold: Fold, timeline: Timeline) -> str | None:
    """It must run after the accumulator exists. Waiting keeps its operands alive, in place of its result."""
    ready = _accumulator_ready(fold, timeline)
    if ready < fold.producer_at:
        return None
    if fold.producer.can_stop:
        return f"{fold.producer.label} may stop the run, so it cannot wait for {fold.accumulator.view}"
    for out in fold.other_results:
        if (use := next(timeline.after(out, fold.producer_at), None)) and use.at <= ready:
            return f"{timeline.describe(use.at)} uses {out} before {fold.accumulator.view} is ready"
    for view in fold.producer.inputs:
        if write := timeline.next_write(view, fold.producer_at, until=ready):
            return f"{timeline.describe(write.at)} overwrites {view} before {fold.accumulator.view} is ready"
    operands = {view.buffer for view in fold.producer.inputs if view.buffer.role == "temporary"}
    kept = sum(buffer.nbytes for buffer in operands if timeline.of_buffer(buffer)[-1].at <= ready)
    if kept > fold.term.view.nbytes:
        return f"waiting for {fold.accumulator.view} would keep more memory alive than it frees"
    return None


CONDITIONS = (
    producer_gives_only_the_term,
    producer_runs_once_for_each_sum,
    producer_is_linear,
    factors_fit_alpha_and_beta,
    term_has_no_other_reader,
    terms_are_apart,
    accumulator_is_no_operand,
    accumulator_is_free_to_change,
    accumulator_stays_a_view,
    producer_can_wait,
)


def _accumulator_ready(fold: Fold, timeline: Timeline) -> Position:
    """The last command that must see the old accumulator. For state, that includes any that may stop."""
    accumulator = fold.accumulator.view
    last_use = next(timeline.before(accumulator, fold.sum_at)).at
    return max(last_use, timeline.last_stop(fold.sum_at)) if accumulator.buffer.role == "state" else last_use


def _apply(fold: Fold, timeline: Timeline) -> list[Term]:
    """Returns the terms that are left."""
    accumulator, ready = fold.accumulator.view, _accumulator_ready(fold, timeline)
    index, out = fold.producer.outs.index(fold.result), moved(fold.result, fold.term.view, accumulator)
    producer = fold.producer.with_result(index, out, fold.accumulator.factor)
    if producer.takes_alpha:
        producer = producer.with_attributes(alpha=fold.term.factor * producer.alpha)
    timeline.remove(fold.producer_at)
    at = fold.producer_at if ready < fold.producer_at else timeline.gap_after(ready)
    timeline.put(at, producer)

    terms = [Term(accumulator, 1) if t is fold.accumulator else t for t in fold.terms if t is not fold.term]
    command = timeline.remove(fold.sum_at)
    if len(terms) > 1:  # Only gradients make such sums, and their factors are all 1.
        timeline.put(fold.sum_at, replace(command, inputs=tuple(term.view for term in terms)))
    elif not (is_same(accumulator, command.out) or _rename(accumulator, command.out, fold.sum_at, timeline)):
        timeline.put(fold.sum_at, command.copy_beside(accumulator, command.out))
    return terms


def _rename(accumulator: View, result: View, at: Position, timeline: Timeline) -> bool:
    """Makes the two one buffer, if one ends where the other starts. Other cases are left to merge."""
    old, new = accumulator.buffer, result.buffer
    if accumulator.steps or result.steps or old.scope != new.scope or old.role != "temporary":
        return False
    if timeline.of_buffer(old)[-1].at > at or any(access.at < at for access in timeline.of_buffer(new)[:1]):
        return False
    if new.role == "temporary" and not new.contiguous:
        timeline.substitute(result, accumulator)
    else:
        timeline.substitute(accumulator, result)
    return True


def _skip_zeros(timeline: Timeline, at: Position) -> Iterator[Record]:
    """`y = 0; y += f(x)` needs neither the read of y nor, if nothing else sees it, the zeroing."""
    command = timeline[at]
    if adds_onto_zeros(timeline, at):
        timeline.put(at, command.with_attributes(beta=0))
        for out in command.accumulators:
            if fill := timeline.last_write(out, at):
                drop_if_dead(timeline, fill.at, "addto")
            yield Record("addto", f"{command.op} overwrites the zeros in {out}", command.source)
