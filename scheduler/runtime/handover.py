"""The state through which the first part of a training step gives its gradients to the second.

The parts are known by their commands rather than by a mark, so that every release's files are covered.
"""

from typing import Literal, TypeAlias

import numpy as np

from scheduler.devices.base import Device, Native
from scheduler.inspection import warn
from scheduler.ir import Buffer, Listing
from scheduler.ir.values import digest_of
from scheduler.runtime.step_names import GRADIENTS

Part: TypeAlias = Literal["gradients", "update"]
BOTH_PARTS = {"gradients", "update"}


def part_of(source: Listing) -> Part | None:
    """Whether the program writes that state, or is an update that only reads it."""
    slot = next((each for each in source.named if (each.name, each.role) == (GRADIENTS, "state")), None)
    if slot is None:
        return None
    if any(out.buffer is slot for command in source.commands for out in command.outs):
        return "gradients"
    is_read = any(view.buffer is slot for command in source.commands for view in command.inputs)
    return "update" if is_read and all(each.phase == "update" for each in source.commands) else None


class Handover:
    """Whether anything gives an update its gradients. Plans that share that state share one of these."""

    def __init__(self, slot: Buffer, array: Native, device: Device) -> None:
        self._initial, self._array, self._device = slot.digest, array, device
        self.has_writer = False
        self.is_exposed = False  # The user has a live array of it.
        self.is_written_by_hand = False
        self._is_new = not slot.digest.is_zero  # The parts may have been saved between their runs.

    def note_run(self, part: Part, has_own_stream: bool) -> None:
        if part == "update" and not (self.has_writer and self._is_new) and not self._by_hand(has_own_stream):
            problem = (
                "the plan of part='gradients' that shares its state has made no new gradients for it"
                if self.has_writer
                else "it shares its state with no plan of part='gradients', so nothing gives it gradients"
            )
            warn(
                f"run: this plan is the part='update' of a step, but {problem}. Pass one part as "
                "share_state= when you compile or load the other, and run them in turn; or write its "
                "state['gradients'] yourself"
            )
        self._is_new = part == "gradients"

    def _by_hand(self, has_own_stream: bool) -> bool:
        """The caller's stream may be recording a graph, during which nothing can be copied to the host."""
        if self.is_exposed and not self.is_written_by_hand:
            self.is_written_by_hand = has_own_stream or self._initial != digest_of(
                np.asarray(self._device.expose(self._array))
            )
        return self.is_written_by_hand
