"""Finds the weights that `share_state` was probably meant to share, but that its names do not match.

That a name is on one side only proves nothing: layers are frozen, and a model is evaluated in part. So a
weight that is left out needs a likely counterpart, by its name, its values, its layer or its shape.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from scheduler.inspection import warn
from scheduler.ir import Buffer
from scheduler.ir.values import Digest, digest_of
from scheduler.runtime.executor import Executor
from scheduler.runtime.handover import BOTH_PARTS
from scheduler.runtime.weights import Weight

_MOST_LISTED = 20


def warn_of_unshared(op: str, own: Executor, shared: Executor) -> None:
    found = list(_Comparison(own, shared).findings())
    if found:
        more = f"; and {len(found) - _MOST_LISTED} more" * (len(found) > _MOST_LISTED)
        warn(
            f"{op}: these keep values of their own, and will not follow share_state: "
            f"{'; '.join(found[:_MOST_LISTED])}{more}. State is shared by name, so give a weight the same "
            "name in both, and make it state, or in a module a registered parameter or buffer"
        )


class _Comparison:
    def __init__(self, own: Executor, shared: Executor) -> None:
        self._own, self._shared = own, shared
        # An update has no constants, so it cannot vouch for the frozen layers of the other part.
        self._are_parts = {own.part, shared.part} == BOTH_PARTS
        self._by_shape: dict[tuple[int, ...], list[Weight]] = defaultdict(list)
        self._values: dict[tuple[int, ...], dict[Digest, list[Weight]]] = {}
        for weight in shared.all_weights.values():
            if weight.buffer.role == "state" and not weight.is_optimizer_state:
                self._by_shape[_axes(weight.buffer)].append(weight)

    def findings(self) -> Iterator[str]:
        for name, weight in self._own.weights.items():
            is_shared = weight.buffer.role == "state" and name in self._shared.all_state
            if not is_shared and not weight.is_optimizer_state and (reason := self._why_suspect(weight)):
                yield f"{name!r}, {reason}" if weight.is_named else f"a {weight.buffer.shape} array, {reason}"

    def _why_suspect(self, own: Weight) -> str | None:
        namesake = self._shared.all_weights.get(own.buffer.name) if own.is_named else None
        if namesake and namesake.buffer.shape == own.buffer.shape:
            if namesake.buffer.role == "state":
                return "which is a constant here, but state there" if namesake.changes else None
            if own.changes:
                return "which is state here, but a constant there"
            is_comparable = namesake.buffer.dtype == own.buffer.dtype  # Or one of them was converted.
            is_other = is_comparable and namesake.buffer.digest != own.buffer.digest
            return "which is a constant there, with other values" if is_other else None
        if own.changes and own.is_zero_at_first:  # A total of its own.
            return None
        alike = [each for each in self._by_shape.get(_axes(own.buffer), ()) if each.changes or own.changes]
        if alike and not self._are_parts:
            twin = self._with_values_of(own)
            if (not twin or twin.buffer.name in self._own.state) and self._is_frozen_there(own):
                return None
            if twin:
                return f"which has the values of {twin.buffer.name!r} there"
        if not own.is_named:
            return None
        layer, _, kind = own.buffer.name.rpartition(".")
        for each in alike:
            if layer and layer in each.layers and each.buffer.name.endswith(f".{kind}") and not own.changes:
                return f"whose layer uses {each.buffer.name!r} there"
        if own.buffer.size == 1:  # A shape says too little: batch norm's count would match any number.
            alike = [each for each in alike if each.buffer.dtype == own.buffer.dtype]
        unused = [each.buffer.name for each in alike if each.buffer.name not in self._own.state]
        likeliest = min(unused, key=lambda name: name.rpartition(".")[2] != kind, default=None)
        return likeliest and f"which may be {likeliest!r} there"

    def _is_frozen_there(self, own: Weight) -> bool:
        """Under another name. Values that are all alike, such as a norm's first ones, prove nothing."""
        digest = own.buffer.digest
        return not own.changes and not digest.is_uniform and (own.buffer.shape, digest) in self._constants

    @cached_property
    def _constants(self) -> set[tuple[tuple[int, ...], Digest]]:
        buffers = (each.buffer for each in self._shared.all_weights.values() if not each.changes)
        return {(buffer.shape, buffer.digest) for buffer in buffers}

    def _with_values_of(self, own: Weight) -> Weight | None:
        """State that had these values at first, or has them now, in any order."""
        axes, digest, shared = _axes(own.buffer), own.buffer.digest, self._shared
        if digest.is_uniform:
            return None
        if axes not in self._values:
            self._values[axes] = defaultdict(list)
            for weight in (each for each in self._by_shape[axes] if each.changes):
                now = np.asarray(shared.device.expose(shared.all_state_arrays[weight.buffer.name]))
                for theirs in (weight.buffer.digest, digest_of(now)):
                    self._values[axes][theirs].append(weight)
        candidates = self._values[axes].get(digest, ())
        return min(candidates, key=lambda each: each.buffer.name in self._own.state, default=None)


def _axes(buffer: Buffer) -> tuple[int, ...]:
    """The same for an array and its transpose."""
    return tuple(sorted(size for size in buffer.shape if size != 1))
