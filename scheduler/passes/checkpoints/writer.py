"""Writes new commands and loops in the place of a loop, and moves its body among them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from scheduler.ir import OPS, Buffer, Call, Command, Listing, Scope, View
from scheduler.ir.regions import constant_view


class Writer:
    """`numbers` gives loop numbers that nothing else has."""

    def __init__(self, beside: Command, numbers: Iterator[int]) -> None:
        self.commands: list[Command] = []
        self.scope = beside.scope
        self._beside, self._numbers, self._counts = beside, numbers, list[View]()

    def emit(self, op: str, *operands: View | int, out: View | None = None, **attributes: Any) -> View:
        inputs = tuple(each if isinstance(each, View) else _integer(each) for each in operands)
        if out is None:
            result = OPS[op].result(Call(op, inputs, attributes, None))
            assert isinstance(result, tuple)
            out = View(Buffer(f"{self._beside.out.buffer.name}:{op}", *result, scope=self.scope))
        phase, source = self._beside.phase, self._beside.source
        self.commands.append(Command(op, inputs, out, attributes, self.scope, phase, None, source))
        return out

    def add(self, view: View, number: int, out: View | None = None) -> View:
        return self.emit("add", view, number, out=out, alpha=1)

    def exit_if(self, condition: View) -> None:
        self.emit("exit_if", condition, out=self._counts[-1], loop=self.scope[-1])

    @contextmanager
    def loop(self, rounds: int) -> Iterator[View]:
        """Gives the count."""
        number, outer = next(self._numbers), self.scope
        self._counts.append(self.emit("loop", loop=number, rounds=rounds))
        self.scope = (*outer, number)
        yield self._counts[-1]
        self.emit("end_loop", out=self._counts.pop(), loop=number, below=None)
        self.scope = outer

    def transplanted(
        self, body: Sequence[Command], old: Scope, replacements: Mapping[Buffer, Buffer]
    ) -> list[Command]:
        """For the present scope, with buffers and inner loops of its own. `old` is the scope that it had."""
        inner = {number for command in body for number in command.scope[len(old) :]}
        numbers = {number: next(self._numbers) for number in sorted(inner)}

        def moved(scope: Scope) -> Scope:
            return (*self.scope, *(numbers[number] for number in scope[len(old) :]))

        def rescoped(command: Command) -> Command:
            if (loop := command.attributes.get("loop")) in numbers:
                command = command.with_attributes(loop=numbers[loop])
            return replace(command, scope=moved(command.scope), phase=self._phase_of(command))

        listing = Listing(tuple(body), ())
        own = {
            each: replace(each, scope=moved(each.scope))
            for each in listing.buffers()
            if each.scope[len(old) - 1 :]
        }
        return list(map(rescoped, listing.with_buffers({**own, **replacements}).commands))

    def _phase_of(self, command: Command) -> Any:
        return "backward" if self._beside.phase == "backward" else command.phase


def _integer(number: int) -> View:
    return constant_view(str(number), np.array(number, np.int64))
