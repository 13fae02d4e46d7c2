"""A program with no loops that does what one with loops did on some inputs: a reference for gradients."""

from dataclasses import replace

import numpy as np

import scheduler
from scheduler.ir import View
from tests.support.interpreter import Interpreter


class Unrolled(Interpreter):
    """`p` gets each command as it runs, and `view` gives its view for one of the program's."""

    def __init__(self, program, inputs):
        super().__init__(program)
        self.p, self._buffers = scheduler.Program(), {}
        self._counts = {each.out.buffer for each in self.listing.commands if each.op == "loop"}
        self.listing = replace(self.listing, commands=tuple(program._editor.commands), named=())
        for command in self.listing.commands:  # Outputs are still temporaries here.
            for view in command.views:
                self.memory.setdefault(view.buffer, np.zeros(view.buffer.size, view.dtype))
        for name, buffer in program._editor.named.items():
            self.p._editor.named[name] = self.view(View(buffer)).buffer
            if buffer.role == "input":
                self.write(View(buffer), inputs[name])
        self.run({})

    def view(self, view):
        if view.buffer in self._counts:
            return self.p.constant(self.read(view))
        if view.buffer not in self._buffers:
            self._buffers[view.buffer] = replace(view.buffer, scope=(), program=self.p)
        return View(self._buffers[view.buffer]).through(view.steps)

    def run_command(self, command):
        inputs, outs = list(map(self.view, command.inputs)), list(map(self.view, command.outs))
        row = tuple(int(self.read(count)) for count in command.counts)
        if command.op == "read_round":
            self.p.copy(inputs[0][row], out=outs[0])
        elif command.op == "write_round":
            outs[0][row] = inputs[1]
        else:
            self.p._editor.emit_all(command.op, inputs, outs, **command.attributes)
        super().run_command(command)
