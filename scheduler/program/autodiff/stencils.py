"""Adds up the gradients of overlapping slices in one pass, as the adjoint of a stencil needs.

Adding each term onto its own slice would take a pass for each. Here every large term is stretched to the
shape of the result instead: it is read through a window on its buffer, which gets a border of zeros if it
is too small, and a mask hides what else the window shows. `fuse` and `stage` then make one kernel of it all.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scheduler.ir import Buffer, View
from scheduler.ir.backward import zeros_like
from scheduler.ir.boxes import Box, holds, hull, meet, volume, without
from scheduler.ir.geometry import Slice
from scheduler.ir.regions import box_of, fills_its_box, is_same, is_whole, moved, steps_between
from scheduler.program.autodiff.adjoint import Adjoint, Term
from scheduler.program.autodiff.tapes import Hoist
from scheduler.program.editor import Editor

_MOST_MASKED_HOLES, _MOST_HOLES = 2, 8
_LEAST_SHARE = 3  # A term with less than one in so many of the elements is added onto its own slice.


class _Patch(NamedTuple):
    """A term that fills `box`, apart from `holes`."""

    box: Box
    gradient: View
    holes: list[Box]

    def within(self, box: Box) -> View:
        return _part(self.gradient, _shifted(box, self.box))


class _Window(NamedTuple):
    """`factor * base[box]` is a term in `shown`. The box has the result's shape, and may overhang."""

    base: View
    box: Box
    factor: float
    shown: Box  # This and the holes are counted from the result's corner.
    holes: list[Box]


class Gatherer:
    """For one round's body. `hoist` leads outside the loops, where borders are zeroed once."""

    def __init__(self, editor: Editor, hoist: Hoist) -> None:
        self._editor, self._p, self._hoist = editor, editor.program, hoist
        self._read, self._written = len(editor.commands), set[Buffer]()  # By the commands read so far.
        self._scalings: dict[Buffer, tuple[View, complex]] = {}
        self._padded: list[tuple[View, Box, View]] = []
        self._masks: dict[tuple[int, int, int], View] = {}

    def gather(self, patches: Sequence[_Patch], frame: Box, like: View) -> View:
        self.note_scalings()
        windows, small = [], []
        for patch in patches:
            pieces = [_common(patch.box, frame)]
            for hole in patch.holes:
                pieces = [rest for piece in pieces for rest in without(piece, hole)]
            if pieces and (window := _window(patch, pieces, frame, *self.unscaled(patch.gradient))):
                windows.append(window)
            else:
                small += [(piece, patch.within(piece)) for piece in pieces]
        total = None if windows else zeros_like(self._p, like)
        # Borders are filled first, so that the rest is one unbroken chain.
        for window, values in [(window, self._seen_through(window, windows)) for window in windows]:
            values, factor = self._masked(window, values), window.factor
            if total is not None:
                total = self._p.add(total, values, alpha=factor)
            else:
                total = (
                    values
                    if factor == 1 and (windows[1:] or not small)
                    else self._p.copy(values, alpha=factor)
                )
        assert total is not None
        for piece, gradient in small:
            place = _part(total, _shifted(piece, frame))
            place += gradient
        return total

    def note_scalings(self) -> None:
        """Reads the commands that were added since the last call, for `unscaled`."""
        for command in self._editor.commands[self._read :]:
            out, rule = command.out, command.row.algebra.scaling
            scaling = rule(command) if rule and out.buffer not in self._written and not out.steps else None
            self._scalings.pop(out.buffer, None)
            if scaling and scaling[1] != 1 and np.isfinite(scaling[1]) and scaling[0].shape == out.shape:
                self._scalings[out.buffer] = scaling
            self._written.add(out.buffer)
        self._read = len(self._editor.commands)

    def unscaled(self, gradient: View) -> tuple[View, float]:
        """The gradient that it is a multiple of, whose window it can share, and the factor."""
        factor = 1.0
        while gradient.buffer in self._scalings:
            source, multiple = self._scalings[gradient.buffer]
            gradient, factor = source.through(gradient.steps), factor * multiple.real
        return gradient, factor

    def forget(self, buffer: Buffer) -> None:
        """It is about to change."""
        self._padded = [each for each in self._padded if each[0].buffer is not buffer]

    def _seen_through(self, window: _Window, all_windows: Sequence[_Window]) -> View:
        base, extent = window.base, _extent(window.base)
        if holds(extent, window.box):
            return _part(base, window.box)
        room = hull([extent, *(each.box for each in all_windows if is_same(each.base, base))])
        room, padded = self._with_border(base, room)
        return _part(padded, _shifted(window.box, room))

    def _masked(self, window: _Window, values: View) -> View:
        real = _shifted(_common(window.box, _extent(window.base)), window.box)
        for axis, (visible, shown) in enumerate(zip(real, window.shown, strict=True)):
            if visible != shown:
                values = self._p.where(self._mask(values, axis, shown), values, 0)
        for hole in window.holes:
            inside: View | int = 0
            for axis, span in enumerate(hole):
                inside = self._p.where(self._mask(values, axis, span), inside, values)
            assert isinstance(inside, View)
            values = inside
        return values

    def _with_border(self, base: View, room: Box) -> tuple[Box, View]:
        for other, its_room, padded in self._padded:
            if is_same(other, base) and holds(its_room, room):
                return its_room, padded
        with self._hoist():
            padded = self._p.fill(self._p.buffer([end - first for first, end in room], base.dtype), 0)
        self._p.copy(base, out=_part(padded, _shifted(_extent(base), room)))
        self._padded.append((base, room, padded))
        return room, padded

    def _mask(self, values: View, axis: int, span: tuple[int, int]) -> View:
        """True in that span of one axis."""
        key = values.shape[axis], *span
        if key not in self._masks:
            places = np.arange(values.shape[axis])
            self._masks[key] = self._editor.constant(
                "gradients", "mask", (span[0] <= places) & (places < span[1])
            )
        return self._masks[key].reshape(-1, *[1] * (values.ndim - axis - 1))


class GatheredAdjoint(Adjoint):
    """`may_change` says whether a term's gradient is needed for that term alone."""

    def __init__(self, editor: Editor, gatherer: Gatherer, may_change: Callable[[View], bool]) -> None:
        super().__init__(editor)
        self._gatherer, self._may_change = gatherer, may_change

    def total(self, region: View) -> View | None:
        self._absorb_small_terms(region)
        terms, whole = self._meeting(region), View(region.buffer)
        if all(term.is_ready_for(region) for term in terms) or _in_box_order(region, region) is None:
            return super().total(region)
        if odd := [term for term in terms if _patch(term) is None]:
            self._assemble(odd, whole)
        patches = [patch for term in self._meeting(region) if (patch := _patch(term))]
        frame = box_of(region)
        total = self._gatherer.gather(patches, frame, _part(whole, frame))
        return moved(region, whole, total) if is_whole(region) else total.reshape(region.shape)

    def _absorb_small_terms(self, region: View) -> None:
        """Such as that of a few receivers. Added after a gather, they would keep it from working in place."""
        terms = [term for term in self._meeting(region) if not term.holes]
        small = [term for term in terms if _LEAST_SHARE * term.region.size < region.size]
        hosts = (term for term in terms if is_whole(term.region) and self._may_change(term.gradient))
        if small and (host := next(hosts, None)):
            self._gatherer.forget(host.gradient.buffer)
            for term in small:
                place = moved(term.region, host.region, host.gradient)
                place += term.gradient
            self._remove(small)


def _patch(term: Term) -> _Patch | None:
    gradient, holes = _in_box_order(term.region, term.gradient), term.holes_in(term.region)
    if gradient is None or len(holes) > _MOST_HOLES or not all(map(fills_its_box, holes)):
        return None
    return _Patch(box_of(term.region), gradient, list(map(box_of, holes)))


def _window(patch: _Patch, pieces: list[Box], frame: Box, gradient: View, factor: float) -> _Window | None:
    """None if it would cost more than adding the pieces one by one."""
    shown = hull(pieces)
    if shown == frame and not any(meet(hole, frame) for hole in patch.holes):
        values = patch._replace(gradient=gradient).within(frame)
        return _Window(values, _extent(values), factor, _extent(values), [])
    holes = [_shifted(_common(hole, shown), frame) for hole in patch.holes if meet(hole, shown)]
    base, box = View(gradient.buffer), box_of(gradient)
    if base.size > _LEAST_SHARE * volume(frame) or not is_same(_part(base, box), gradient):
        base, box = gradient, _extent(gradient)
    is_slight = _LEAST_SHARE * volume(shown) < max(volume(frame), base.size)
    if is_slight or len(holes) > _MOST_MASKED_HOLES:
        return None
    corner = tuple((own[0] - there[0], 0) for own, there in zip(patch.box, box, strict=True))
    return _Window(base, _shifted(frame, corner), factor, _shifted(shown, frame), holes)


def _in_box_order(region: View, values: View) -> View | None:
    """`values`, which have the region's shape, in that of its box. None if it is not a plain slice."""
    whole = View(region.buffer)
    if is_whole(region):
        return values.through(steps_between(region, whole) or ())
    plain = _part(whole, box_of(region))
    is_plain = plain.size == region.size and region.placement and is_same(plain.reshape(region.shape), region)
    return values.reshape(plain.shape) if is_plain else None


def _part(view: View, box: Box) -> View:
    return view.then(Slice(tuple(range(*span) for span in box)))


def _extent(view: View) -> Box:
    return tuple((0, size) for size in view.shape)


def _shifted(box: Box, origin: Box) -> Box:
    """Counted from the corner of `origin`."""
    return tuple((first - at, end - at) for (first, end), (at, _) in zip(box, origin, strict=True))


def _common(first: Box, second: Box) -> Box:
    return tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
