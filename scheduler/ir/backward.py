"""What an op's gradient rule works with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from scheduler.ir.builder import Builder
from scheduler.ir.geometry import Shape
from scheduler.ir.views import View

if TYPE_CHECKING:
    from scheduler.ir.commands import Command


def zeros_like(p: Builder, view: View) -> View:
    return p.fill(p.buffer(view.shape, view.dtype), 0)


@dataclass(frozen=True)
class Backward:
    """A rule never writes `dy` or a forward value, and may return `dy` itself."""

    p: Builder
    command: Command
    dys: tuple[View, ...]  # The gradient of each result. One that nothing used is zeros.
    recall: Callable[[View, bool], View]  # What a view held before the command, or with True after it.
    emit_all: Callable[..., tuple[View, ...]]  # As `Editor.emit_all`.

    @property
    def dy(self) -> View:
        return self.dys[0]

    def input(self, index: int) -> View:
        """The value that the command read, even if it has since been overwritten."""
        return self.recall(self.command.reads[index], False)

    def output(self, index: int = 0) -> View:
        return self.recall(self.command.outs[index], True)

    def emit(self, op: str, *operands: View, out: View | None = None, **attributes: Any) -> View:
        """For the ops that only gradients use."""
        return self.emit_all(op, operands, () if out is None else (out,), **attributes)[0]

    def scaled(self, view: View, factor: complex) -> View:
        return view if factor == 1 else self.p.copy(view, alpha=factor)

    def summed_to(self, view: View, shape: Shape) -> View:
        """Undoes broadcasting from `shape`."""
        padded = (1,) * (view.ndim - len(shape)) + shape
        axes = [axis for axis, size in enumerate(view.shape) if size != padded[axis]]
        return (self.p.sum(view, axes) if axes else view).reshape(shape)
