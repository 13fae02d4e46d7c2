"""A program under construction, as users see it. Its ops are the methods of `Builder` and `Layers`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pykernels._internal import Array, WarnsOfAssignment, host_copy
from scheduler.inspection import user_line
from scheduler.ir import Operand, View
from scheduler.ops.checks import shared_dtype
from scheduler.program.autodiff import add_gradients
from scheduler.program.editor import Editor
from scheduler.program.layers import Layers
from scheduler.program.loop import Loop, watched_loop


class Program(WarnsOfAssignment, Layers):
    """A list of commands over buffers. Nothing is computed until it is compiled and run.

    Declare data with `input`, `state` and `constant`, compute with NumPy's functions and the methods below,
    and name the results with `output`. Then call `scheduler.compile`.

    Each op returns a view of a new buffer, or writes the view given as `out` and returns that. `name` labels
    its commands in errors and in `explain()`. An array as an operand becomes a constant.
    """

    _ASSIGNMENT_ADVICE = (
        dict.fromkeys(("input", "inputs", "output", "outputs", "state"), "call p.input, p.output or p.state")
        | dict.fromkeys(("device", "memory_budget", "optimize", "tune"), "give it to scheduler.compile")
        | {"dtype": "use scheduler.convert"}
    )

    def __init__(self) -> None:
        self._editor = Editor(self)
        self._rebound: set[str] = set()

    def input(self, name: str, shape: int | Sequence[int], dtype: DTypeLike, *, donate: bool = False) -> View:
        """Declares an array that each run is given under `name`, and returns its view.

        With `donate=True` the plan may overwrite the array, so its contents are undefined after a run.
        """
        self._editor.check_name("input", name, self._editor.named)
        view = self._editor.declare("input", name, shape, dtype, role="input", donated=bool(donate))
        self._editor.named[name] = view.buffer
        return view

    def state(self, name: str, initial: Array) -> View:
        """A copy of `initial` that commands may write, and that each plan keeps from run to run."""
        self._editor.check_name("state", name, self._editor.named)
        array = host_copy("state", repr(name), initial)
        view = self._editor.declare("state", name, array.shape, array.dtype, role="state", initial=array)
        self._editor.named[name] = view.buffer
        return view

    def constant(self, array: Array, *, name: str | None = None) -> View:
        """A copy of `array` that is never written."""
        return self._editor.constant("constant", "array", array, name)

    def buffer(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        contiguous: bool = False,
        name: str | None = None,
    ) -> View:
        """Declares temporary memory, to be written with `out=` or by assignment.

        With `contiguous=True`, it is never merged into a strided part of another buffer.
        """
        return self._editor.temporary(shape, dtype, name, bool(contiguous))

    def output(self, name: str, view: View) -> None:
        """Makes what `view` holds when the program ends a result of each run."""
        self._editor.check_name("output", name, self._editor.outputs)
        self._editor.check_view("output", repr(name), view, scope=())
        self._editor.outputs[name] = view, user_line()

    def gradients(self, y: View, wrt: Sequence[View], *, seed: Operand | None = None) -> list[View]:
        """Adds the backward pass, and returns the gradient of `y` with respect to each view in `wrt`.

        Unless `y` is one number, give a `seed` of its shape: the gradient is then that of `sum(seed * y)`. If
        a view was written more than once, the gradient is for the last value that `y` used.
        """
        op = "gradients"
        if isinstance(wrt, View):
            raise TypeError(f"{op}: wrt is one view, but must be a list of them")
        wrt = list(wrt)
        for argument, view in [("y", y), *(("an item of wrt", view) for view in wrt)]:
            self._editor.check_view(op, argument, view, self._editor.scope)
            shared_dtype(op, [view], "f")
        if seed is None and y.size != 1:
            raise ValueError(f"{op}: y is {y.shape} and not one number, so give a seed of that shape")
        _, seed = self._operands(op, (y, np.ones(y.shape, y.dtype) if seed is None else seed), None)
        shared_dtype(op, [y, seed], "f")
        if seed.shape != y.shape:
            raise ValueError(f"{op}: seed is {seed.shape}, but must have y's shape {y.shape}")
        return add_gradients(self._editor, y, wrt, seed)

    def loop(self, rounds: int) -> AbstractContextManager[Loop]:
        """Repeats the commands of a `with` block up to `rounds` times: `with p.loop(10) as loop:`.

        The block's Python runs only once. To carry a value from round to round, make its view before the loop
        and write it in place, as in `x[...] = x * 0.5`.
        """
        return watched_loop(self._editor, rounds, self._rebound)

    @contextmanager
    def _naming(self, name: str | None) -> Iterator[None]:
        before, self._editor.name = self._editor.name, name or self._editor.name
        try:
            yield
        finally:
            self._editor.name = before

    def _random_key(self) -> View:
        return self._editor.random_key()

    def _operands(self, op: str, operands: Sequence[Operand], out: View | None) -> tuple[View, ...]:
        return self._editor.operands(op, operands, out)

    def _emit_all(
        self, op: str, operands: Sequence[Operand], out: View | None, name: str | None, /, **attributes: Any
    ) -> tuple[View, ...]:
        return self._editor.emit_all(op, operands, () if out is None else (out,), name, **attributes)


def editor_of(program: Program) -> Editor:
    return program._editor  # noqa: SLF001
