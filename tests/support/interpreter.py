"""Runs a program's commands one by one on the op table's NumPy references, with no pass and no kernel."""

import numpy as np

from scheduler.ir import View


class Interpreter:
    """Every value is read into a fresh array, so nothing here depends on aliasing."""

    def __init__(self, program):
        self.listing = program._editor.listing()
        self.memory = {
            buffer: np.zeros(buffer.size, buffer.dtype)
            if buffer.initial is None
            else buffer.initial.flatten()
            for buffer in self.listing.buffers()
        }
        self.ran = set()
        self.largest = 1.0  # The scale of the rounding errors.

    def run(self, inputs):
        for buffer in self.listing.named:
            if buffer.role == "input":
                self.write(View(buffer), inputs[buffer.name])
        with np.errstate(all="ignore"):
            self.run_commands(self.listing.commands)
        return self.named("output")

    def named(self, role):
        return {buffer.name: self.read(View(buffer)) for buffer in self.listing.named if buffer.role == role}

    def run_commands(self, commands):
        """False if they end at an exit."""
        at = 0
        while at < len(commands):
            command = commands[at]
            if command.op == "loop":
                end = next(
                    i
                    for i, c in enumerate(commands)
                    if c.op == "end_loop" and c.out.buffer is command.out.buffer
                )
                self.run_loop(command, commands[at + 1 : end], commands[end])
                at = end
            elif command.op != "exit_if":
                self.run_command(command)
            elif self.read(command.inputs[0]).item():
                return False
            at += 1
        return True

    def run_command(self, command):
        self.ran.add(command)
        found = command.row.reference(command, *map(self.read, command.reads))
        for out, values in zip(command.outs, found if command.other_outs else [found], strict=True):
            self.write(out, values)

    def run_loop(self, begin, body, end):
        self.write(begin.out, 0)
        for done in range(1, begin.attributes["rounds"] + 1):
            if not self.run_commands(body):
                break
            self.write(begin.out, done)
            if any(not self.read(view).item() >= end.attributes["below"] for view in end.inputs):
                break

    def read(self, view):
        return np.array(self.memory[view.buffer][element_numbers(view)])

    def write(self, view, values):
        self.memory[view.buffer][element_numbers(view)] = values
        if view.dtype.kind == "f":
            self.largest = max(self.largest, np.abs(self.read(view)).max(initial=0))


def element_numbers(view):
    numbers = np.arange(view.buffer.size).reshape(view.buffer.shape)
    for step in view.steps:
        numbers = step.of(numbers)
    return numbers
