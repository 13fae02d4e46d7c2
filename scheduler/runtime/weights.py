"""The state and constants that programs use, and how. `unshared.py` compares two sets of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from scheduler.ir import Buffer, Listing
from scheduler.runtime.handover import Part
from scheduler.runtime.step_names import is_step_state

# The names that constants get when the user gives none. A Python number's is its value.
# A plan file keeps only the name, so that is all there is to go by.
_UNNAMED = re.compile(
    r"(c\d+|(.*\.)?lifted_tensor.*|True|False|\(?([-+.\dej]|inf|nan)*(\d|inf|nan)j?\)?)(#\d+)?"
)


@dataclass(frozen=True)
class Weight:
    buffer: Buffer
    changes: bool  # A run writes it, or makes the gradients that it is trained by.
    layers: frozenset[str]  # The names of the commands that read it.
    is_only_updated: bool  # No forward or backward pass reads it.

    @property
    def is_named(self) -> bool:
        return self.buffer.role == "state" or not _UNNAMED.fullmatch(self.buffer.name)

    @property
    def is_zero_at_first(self) -> bool:
        return self.buffer.digest.is_zero

    @property
    def is_optimizer_state(self) -> bool:
        if self.buffer.role != "state":
            return False
        is_moment = self.changes and self.is_only_updated and self.is_zero_at_first
        return is_moment or is_step_state(self.buffer.name)


def weights_of(source: Listing, part: Part | None) -> dict[str, Weight]:
    layers: dict[Buffer, set[str]] = {}
    written, in_passes = set[Buffer](), set[Buffer]()
    for command in source.commands:
        written.update(out.buffer for out in command.outs)
        for buffer in (view.buffer for view in command.views if view.buffer.role in ("state", "constant")):
            layers.setdefault(buffer, set()).add(str(command.name or ""))
            if command.phase != "update":
                in_passes.add(buffer)
    return {
        buffer.name: Weight(
            buffer,
            buffer in written or (part == "gradients" and buffer.role == "state"),
            frozenset(layers[buffer]),
            buffer not in in_passes,
        )
        for buffer in sorted(layers, key=lambda each: each.role == "state")  # State wins a name.
    }


def joined(earlier: Mapping[str, Weight], later: Mapping[str, Weight]) -> dict[str, Weight]:
    """Those of plans that share state."""
    weights = {**earlier, **later}
    for name in earlier.keys() & later.keys():
        old, new = earlier[name], later[name]
        if old.buffer.role == new.buffer.role == "state":
            weights[name] = replace(
                old,
                changes=old.changes or new.changes,
                layers=old.layers | new.layers,
                is_only_updated=old.is_only_updated and new.is_only_updated,
            )
        elif old.buffer.role == "state":
            weights[name] = old
    return weights
