"""From a traced graph to the commands of the forward pass."""

import re
from typing import Any

import numpy as np
import torch

from pykernels._internal import as_dtype, pages
from scheduler.frontends.aten import Missing
from scheduler.frontends.decomposing import is_covered
from scheduler.frontends.graph import Graph, Node, Source
from scheduler.frontends.lowering import Lowering, NoRule, has_fixed_shape, results_read
from scheduler.frontends.memory import is_strided
from scheduler.frontends.refusals import Refusal
from scheduler.ir import View
from scheduler.program import RANDOM_KEY, Program, editor_of

_UNKNOWN = Missing("")  # The result of a call that has been refused.
# Our ops' errors speak of views that the user has never seen, as in "sin: t3[0:2].T is complex64".
_OUR_OP = re.compile(r"^\w+: ")
_OUR_VIEW = re.compile(r"[\w.#]+(\[[^]]*\]|\([^)]*\)|\.\w+)*(?= is (\(|0-d|bool|int\d|b?float|complex\d))")
# `convert` looks at small tensors that stay as they are, such as rotary frequencies, for what must stay wide.
_MOST_BYTES_SHOWN = 2**16


def external_state(p: Program, name: str, tensor: torch.Tensor, shows_values: bool = False) -> View:
    """State that is to stay in the tensor. The program has zeros in its place, which take no memory."""
    zeros = pages.broadcast_zeros(tensor.shape, as_dtype("state", repr(name), tensor.dtype))
    return p.state(name, tensor if shows_values else zeros)


class Translation:
    def __init__(self, graph: Graph, is_external: bool = False) -> None:
        """With `is_external`, every parameter and buffer is state that stays in its tensor."""
        self.p, self._is_external = Program(), is_external
        self.refusals = list(graph.refusals)
        self.state: dict[str, View] = {}
        self._random_key: View | None = None
        self._draws = 0
        editor, ends = editor_of(self.p), [*graph.results, *graph.written.values()]
        changing = {
            id(each.tensor) for each in (*graph.trained, *map(graph.sources.__getitem__, graph.written))
        }
        values = {
            node: self._declare(each, id(each.tensor) in changing) for node, each in graph.sources.items()
        }
        lowering = Lowering(self.p, self._next_key, values, results_read(graph.calls, ends))
        for node in graph.calls:
            editor.name, editor.source = node.origin.layer or None, node.origin.line or None
            editor.keeps_types = node.origin.no_autocast
            values[node] = self._translate(lowering, node)
        editor.name, editor.source, editor.keeps_types = None, None, False
        for node in ends:
            if isinstance(missing := values[node], Missing) and missing.reason:
                self.refusals.append(node.origin.refused(missing.reason))
        self.results: list[Any] = [values[node] for node in graph.results]
        self._pending = [
            (values[node], self.as_it_is_now(values[last]))
            for node, last in graph.written.items()
            if graph.sources[node].name in self.state
        ]

    def as_it_is_now(self, value: Any) -> Any:
        """A value that is a view of state would change with that."""
        return self.p.copy(value) if isinstance(value, View) and value.buffer.role == "state" else value

    def store_buffers(self) -> None:
        """Last of all, so that a run which stops on a bad label changes no state."""
        for state, value in self._pending:
            self.p.copy(value, out=state)
        if self._random_key is not None:
            self._random_key += self._draws

    def _declare(self, source: Source, is_changing: bool) -> Any:
        p, (kind, name, tensor) = self.p, source
        try:
            if kind == "input":
                return p.input(name, tuple(tensor.shape), tensor.dtype)
            if source.is_registered and self._is_external and is_strided(tensor):
                is_shown = not is_changing and tensor.nbytes <= _MOST_BYTES_SHOWN
                self.state[name] = external_state(p, name, tensor, is_shown)
                return self.state[name]
            if source.is_registered and is_changing:
                self.state[name] = p.state(name, tensor)
                return self.state[name]
            view = p.constant(tensor, name=name)
        except (TypeError, ValueError) as error:
            self.refusals.append(Refusal(f"the {kind}", name, str(error)))
            return _UNKNOWN
        if source.is_registered:
            editor_of(p).provenance.imported |= {view.buffer}
        return view

    def _translate(self, lowering: Lowering, node: Node) -> Any:
        missing = [value for each in node.operands() if isinstance(value := lowering.values[each], Missing)]
        try:
            if not missing:
                return lowering.value_of(node)
            is_a_size = isinstance(node.example, (torch.SymInt, torch.SymBool))  # Of a refused call.
            is_known = is_a_size or is_covered(node)
            reasons = [each.reason for each in missing if each.reason] if is_known else [""]
        except NoRule as error:
            reasons = ["" if node.origin.op.startswith(str(error)) else f"it needs {error}"]
        except (TypeError, ValueError, IndexError) as error:
            reasons = [_OUR_VIEW.sub("a tensor", _OUR_OP.sub("", str(error)))]
        self.refusals += map(node.origin.refused, reasons)
        return self._stand_in(node.example)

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

    def _next_key(self) -> View:
        if self._random_key is None:  # It is drawn from PyTorch's generator, so `manual_seed` repeats it.
            first = np.zeros((), np.int64) if self._is_external else torch.randint(2**62, (), device="cpu")
            self._random_key = self.p.state(RANDOM_KEY, first)
        self._draws += 1
        return self._random_key + self._draws
