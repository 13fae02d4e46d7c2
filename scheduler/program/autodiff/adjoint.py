"""The gradient of one buffer's contents, kept as unsummed terms until a region of it is needed."""

from dataclasses import dataclass

from scheduler.ir import View
from scheduler.ir.backward import zeros_like
from scheduler.ir.regions import covers, moved, overlaps, steps_between
from scheduler.program.editor import Editor


@dataclass
class Term:
    region: View
    gradient: View  # Of the region's shape.
    holes: tuple[View, ...]  # Where it is the gradient of another version, and does not count.

    def holes_in(self, region: View) -> list[View]:
        return [hole for hole in self.holes if overlaps(hole, region) and overlaps(hole, self.region)]

    def is_ready_for(self, region: View) -> bool:
        return steps_between(self.region, region) is not None and not self.holes_in(region)


class Adjoint:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._p = editor, editor.program
        self._terms: list[Term] = []

    def add(self, region: View, gradient: View, holes: tuple[View, ...] = ()) -> None:
        self._terms.append(Term(region, gradient, holes))

    def overwritten(self, region: View) -> None:
        """The sweep has passed a write, so the terms so far say nothing of what `region` held before."""
        self._terms = [term for term in self._terms if not covers(region, term.region)]
        for term in self._terms:
            if overlaps(term.region, region):
                term.holes += (region,)

    def total(self, region: View) -> View | None:
        """None if it is zero."""
        meeting = self._meeting(region)
        ready = [term for term in meeting if term.is_ready_for(region)]
        if awkward := _without(meeting, ready):
            ready.append(self._assemble(awkward, region))
        parts = [moved(region, term.region, term.gradient) for term in ready]
        if len(parts) < 2:
            return parts[0] if parts else None
        return self._editor.emit("add", parts, alpha=1)

    def reaches(self, region: View) -> bool:
        """If not, it is zero there."""
        return bool(self._meeting(region))

    def gradients(self) -> list[View]:
        return [term.gradient for term in self._terms]

    def _remove(self, terms: list[Term]) -> None:
        self._terms = _without(self._terms, terms)

    def _meeting(self, region: View) -> list[Term]:
        meeting = [term for term in self._terms if overlaps(term.region, region)]
        return [term for term in meeting if not any(covers(hole, region) for hole in term.holes)]

    def _assemble(self, terms: list[Term], region: View) -> Term:
        """Replaces them by one with no holes, over `region` if that holds them all, or the whole buffer."""
        inside = [view for term in terms for view in (term.region, *term.holes_in(term.region))]
        fits = all(steps_between(region, view) is not None for view in inside)
        frame = region if fits else View(region.buffer)
        total = zeros_like(self._p, frame)
        for term in terms:
            holes = term.holes_in(term.region)
            alone = zeros_like(self._p, frame) if holes and term is not terms[0] else total
            part = moved(term.region, frame, alone)
            if holes or term is terms[0]:
                self._p.copy(term.gradient, out=part)
            else:
                part += term.gradient
            for hole in holes:
                self._p.fill(moved(hole, frame, alone), 0)
            if alone is not total:
                total += alone
        self._remove(terms)
        self.add(frame, total)
        return self._terms[-1]


class StoredAdjoint(Adjoint):
    """It lies in `stored`, which has the buffer's shape, and is changed in place."""

    def __init__(self, editor: Editor, stored: View) -> None:
        super().__init__(editor)
        self.stored = stored

    def part(self, region: View) -> View:
        return self.stored.through(region.steps)

    def add(self, region: View, gradient: View, holes: tuple[View, ...] = ()) -> None:
        part = self.part(region)
        part += gradient

    def overwritten(self, region: View) -> None:
        self._p.fill(self.part(region), 0)

    def total(self, region: View) -> View:
        return self._p.copy(self.part(region))

    def reaches(self, region: View) -> bool:
        return True


def _without(terms: list[Term], unwanted: list[Term]) -> list[Term]:
    dropped = set(map(id, unwanted))
    return [term for term in terms if id(term) not in dropped]
