"""From a traced graph to the commands of the forward pass."""

import re
from collections.abc import Collection, Hashable
from typing import Any

import torch

from pykernels._internal import as_dtype, kind_of
from scheduler.frontends.aten import Missing
from scheduler.frontends.decomposing import is_covered
from scheduler.frontends.graph import RANDOM_KEY, Graph, Node, Refusal, Source
from scheduler.frontends.lowering import Lowering, NoRule, has_fixed_shape
from scheduler.frontends.writes import Writes
from scheduler.ir import View
from scheduler.program import Program, editor_of

_UNKNOWN = Missing("")  # The result of a call that has been refused.
# With nothing to do they return the very tensor, which then keeps its gradient even under no_grad.
_MAY_RETURN_OPERAND = re.compile(r"aten\.(to|type_as|contiguous|resolve_\w+|positive|\w*dropout)")


class Translation:
    """`trained` names the parameters that are to be state."""

    def __init__(self, graph: Graph, trained: Collection[str]) -> None:
        self.p = Program()
        self.refusals = list(graph.refusals)
        self.state: dict[str, View] = {}
        self._writes = Writes(graph.sources, graph.calls, graph.results)
        self._pending: list[tuple[View, View]] = []  # State, and the copy that the forward pass writes.
        self._random_key: View | None = None
        self._draws = 0
        self._makers: dict[Hashable, Node] = {}
        self._values: dict[Node, Any] = {}
        for node, source in graph.sources.items():
            self._makers.setdefault(node.memory, node)
            self._values[node] = self._declare(node, source, source.name in trained)
        for node in graph.calls:
            self._makers.setdefault(node.memory, node)
            editor_of(self.p).name, editor_of(self.p).source = node.layer or None, node.line or None
            self._values[node] = self._translate(node)
        editor_of(self.p).name = editor_of(self.p).source = None
        self.results = [self._values[node] for node in graph.results]
        for node, result in zip(graph.results, self.results, strict=True):
            if isinstance(result, Missing) and result.reason:
                self.refusals.append(node.refused(result.reason))

    def store_buffers(self) -> None:
        """Last of all, so that a run which stops on a bad label changes no state."""
        for state, copy in self._pending:
            self.p.copy(copy, out=state)
        if self._random_key is not None:
            self._random_key += self._draws

    def _declare(self, node: Node, source: Source, is_trained: bool) -> View | Missing:
        p, (kind, name, tensor), is_written = self.p, source, node.memory in self._writes.memory
        if is_written and (is_trained or kind == "attribute" or self._makers[node.memory] is not node):
            reason = (
                "register it as a buffer" if kind == "attribute" else "it is trained, or shares its memory"
            )
            self.refusals.append(Refusal(f"changing the {kind} in place", name, reason))
        try:
            if kind == "input":
                view = p.input(name, tuple(tensor.shape), tensor.dtype)
            elif kind in ("parameter", "buffer") and (is_trained or is_written):
                view = self.state[name] = p.state(name, tensor)
            else:
                view = p.constant(tensor, name=name)
        except (TypeError, ValueError) as error:
            self.refusals.append(Refusal(f"the {kind}", name, str(error)))
            return _UNKNOWN
        if view.buffer.role == "constant" and kind in ("parameter", "buffer"):
            editor_of(p).provenance.imported |= {view.buffer}
        if not is_written:
            return view
        copy = p.copy(view)
        self._pending += [(view, copy)] * (view.buffer.role == "state")
        return copy

    def _translate(self, node: Node) -> Any:
        missing = [value for each in node.operands() if isinstance(value := self._values[each], Missing)]
        try:
            if not missing:
                values = {each: self._given(node, each) for each in node.operands()}
                return Lowering(self.p, self._uniform, self._writes, values).value_of(node)
            is_a_size = isinstance(node.example, (torch.SymInt, torch.SymBool))  # Of a refused call.
            is_known = is_a_size or is_covered(node)
            reasons = [each.reason for each in missing if each.reason] if is_known else [""]
        except NoRule as error:
            reasons = ["" if str(error) == str(node) else f"it needs {error}"]
        except (TypeError, ValueError, IndexError) as error:
            reasons = [str(error)]
        self.refusals += map(node.refused, reasons)
        return self._stand_in(node.example)

    def _given(self, node: Node, operand: Node) -> Any:
        value, maker = self._values[operand], self._makers[operand.memory]
        is_tracked = isinstance(value, View) and kind_of(value.dtype) == "f" and maker.op != "buffer"
        is_returned = _MAY_RETURN_OPERAND.fullmatch(node.op) and node.memory == operand.memory
        if node.no_grad is None or is_returned or maker.no_grad is node.no_grad or not is_tracked:
            return value
        if node.is_in_place and operand is node.arguments[0]:
            raise ValueError("under no_grad, it changes a tensor from outside that block")
        return editor_of(self.p).emit("detach", (value,), alpha=1)

    def _stand_in(self, example: Any) -> Any:
        """So that the calls after a refused one are still examined."""
        if isinstance(example, (list, tuple)):
            return list(map(self._stand_in, example))
        if not isinstance(example, torch.Tensor) or not has_fixed_shape(example):
            return _UNKNOWN
        try:
            return self.p.buffer(tuple(example.shape), as_dtype("", "", example.dtype))
        except TypeError:
            return _UNKNOWN

    def _uniform(self, count: int) -> View:
        if self._random_key is None:  # It is drawn from PyTorch's generator, so `manual_seed` repeats it.
            self._random_key = self.p.state(RANDOM_KEY, torch.randint(2**62, (), device="cpu"))
        self._draws += 1
        return editor_of(self.p).emit("uniform", (self._random_key + self._draws,), count=count)
