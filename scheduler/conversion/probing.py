"""Runs a copy of a program that also records what happens inside it, in state of its own."""

from collections.abc import Mapping
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from pykernels._internal import Array, host_copy
from scheduler.conversion.converter import Converter
from scheduler.ir import Command, View
from scheduler.ir.literals import is_literal
from scheduler.program import Program, editor_of


class Probe(Converter):
    def __init__(self, source: Program, device: str) -> None:
        super().__init__(source)
        self._device = device
        self._names = (name for n in count() if (name := f"probe{n}") not in editor_of(source).named)

    def new_record(self, initial: ArrayLike) -> View:
        return self.program.state(next(self._names), np.asarray(initial))

    def morph(self, command: Command) -> None:
        needs_gpu = self._device == "cpu" and command.attributes.get("engine") == "cudnn"
        super().morph(command.with_attributes(engine="native") if needs_gpu else command)


def private_inputs(op: str, argument: str, inputs: object) -> dict[str, Array]:
    """Copies on the host, so that a donated one is left as it was."""
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"{op}: {argument} is a {type(inputs).__name__}, but must be a dict of inputs by name"
        )
    return {
        name: value if is_literal(value) else np.array(host_copy(op, repr(name), value))
        for name, value in inputs.items()
    }
