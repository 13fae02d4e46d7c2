"""Gives a graph whose sizes are symbols the sizes of actual inputs, with no new trace."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from scheduler.frontends.graph import SYMBOLS, Graph, Node, swapped
from scheduler.frontends.memory import meta_tensor

_ASSERTIONS = ("aten._assert_scalar", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
# Among the names of SymPy's functions, as PyTorch has them.
_STEPS, _ONE_STEP = re.compile(r"(?i)floor|ceil|trunc|round|mod"), ("ToFloat", "IntTrueDiv")


@dataclass(frozen=True)
class _Formula:
    """A symbolic number, apart from the trace that it came from."""

    expression: Any  # SymPy's.
    kind: type


@dataclass(frozen=True)
class _Form:
    """All that a tensor with no values has. Its numbers may be formulas."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_conj: bool
    is_neg: bool


class _Sizes:
    """The value of each formula, for some inputs."""

    def __init__(self, known: dict[Any, Any]) -> None:
        self._known = known
        self._values: dict[_Formula, Any] = {}

    def of(self, number: Any) -> Any:
        if not isinstance(number, _Formula):
            return number
        if number not in self._values:
            self._values[number] = number.kind(number.expression.xreplace(self._known))
        return self._values[number]


class SymbolicGraph:
    """A graph's sources, calls and results, with formulas in place of the trace's tensors.

    The sizes of `inputs` give the symbols their values. `conditions` are SymPy's, and say for which values
    the graph is right. It raises `ValueError` if a size depends on anything else, such as a tensor's values.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Node], conditions: Iterable[Any]) -> None:
        self._formulas: dict[_Formula, _Formula] = {}
        self._fake_mode: Any = None  # The trace's, only if some example has to be kept as it is.
        self._conditions: list[Any] = [self._formula(each, bool) for each in conditions]
        nodes = {node: Node(node.op, example=self._general(node.example)) for node in graph.sources}

        def general(value: Any) -> Any:
            return nodes[value] if isinstance(value, Node) else self._general(value)

        for call in graph.calls:
            arguments = swapped(call.arguments, object, general)
            if call.op not in _ASSERTIONS or not isinstance(arguments[0], (_Formula, int)):
                nodes[call] = replace(call, arguments=arguments, example=self._general(call.example))
            elif call.op == _ASSERTIONS[0]:  # A range is among the trace's own conditions.
                self._conditions.append(arguments[0])
        self._graph, self._inputs = _with_nodes(graph, nodes), [nodes[each] for each in inputs]
        for node in self._inputs:  # An example may be large, and is never read.
            self._graph.sources[node] = self._graph.sources[node]._replace(tensor=None)
        numbers = [each for node in self._inputs for each in (*node.example.shape, *node.example.strides)]
        self._places = {  # Each symbol's first, among the inputs' sizes and strides.
            each.expression: place
            for place, each in reversed([*enumerate(numbers)])
            if isinstance(each, _Formula) and each.expression.is_Symbol
        }
        for expression in (each.expression for each in self._formulas):
            if not expression.free_symbols <= self._places.keys():
                raise ValueError(f"the size {expression} does not follow from the sizes of the inputs")
            if _depends_on_rounding(expression):
                raise ValueError(f"the size {expression} may be rounded otherwise than in Python")

    def fits(self, tensors: Sequence[Any]) -> bool:
        """Whether the graph is right for these inputs, which have the ranks and types of its own."""
        sizes = self._sizes_for(tensors)
        try:
            return all(map(sizes.of, self._conditions)) and all(
                _is_like(node.example, each, sizes) for node, each in zip(self._inputs, tensors, strict=True)
            )
        except (ArithmeticError, AssertionError, TypeError, ValueError):  # Such as a division by 0.
            return False

    def specialized(self, tensors: Sequence[Any]) -> Graph:
        """A new graph, with no symbol in it."""
        sizes, nodes = self._sizes_for(tensors), dict[Node, Node]()
        mode = self._fake_mode or FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

        def plain(value: Any) -> Any:
            if isinstance(value, _Form):
                return _fake_tensor(value, sizes, mode)
            return nodes[value] if isinstance(value, Node) else sizes.of(value)

        for node in (*self._graph.sources, *self._graph.calls):
            arguments, example = swapped([node.arguments, node.example], object, plain)
            nodes[node] = Node(node.op, node.overload, arguments, example, node.function, node.origin)
        graph = _with_nodes(self._graph, nodes)
        for node, tensor in zip(self._inputs, tensors, strict=True):
            graph.sources[nodes[node]] = self._graph.sources[node]._replace(tensor=tensor)
        return graph

    def _sizes_for(self, tensors: Sequence[Any]) -> _Sizes:
        numbers = [each for tensor in tensors for each in (*tensor.shape, *tensor.stride())]
        return _Sizes({symbol: numbers[place] for symbol, place in self._places.items()})

    def _general(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [*map(self._general, value)]
        if isinstance(value, SYMBOLS):
            return self._formula(value.node.expr, value.node.pytype)
        if not isinstance(value, FakeTensor):
            return value
        if value.layout != torch.strided:
            if any(isinstance(each, torch.SymInt) for each in value.shape):
                raise ValueError("the shape of a sparse tensor cannot vary")
            self._fake_mode = value.fake_mode
            return value
        shape, strides, offset = self._general([value.shape, value.stride(), value.storage_offset()])
        flags = value.requires_grad, value.is_conj(), value.is_neg()
        return _Form((*shape,), (*strides,), offset, value.dtype, value.device, *flags)

    def _formula(self, expression: Any, kind: type) -> _Formula:
        formula = _Formula(expression, kind)
        return self._formulas.setdefault(formula, formula)


def _with_nodes(graph: Graph, nodes: dict[Node, Node]) -> Graph:
    sources = {nodes[node]: source for node, source in graph.sources.items()}
    calls = [nodes[each] for each in graph.calls if each in nodes]
    return Graph(sources, calls, [nodes[each] for each in graph.results])


def _depends_on_rounding(expression: Any) -> bool:
    """Whether it rounds or compares a float that took several steps, which SymPy may have reordered.

    At n = 10, `ceil(n * 0.1 * 3)` is 3 in Python, but SymPy makes it `ceil(0.30000000000000004 * n)`.
    """

    def is_exact(part: Any) -> bool:
        return bool(part.is_integer or not part.args or type(part).__name__ in _ONE_STEP)

    is_a_step = expression.is_Relational or _STEPS.search(type(expression).__name__)
    return any((is_a_step and not is_exact(each)) or _depends_on_rounding(each) for each in expression.args)


def _is_like(form: _Form, tensor: Any, sizes: _Sizes) -> bool:
    strides = zip(tensor.shape, tensor.stride(), map(sizes.of, form.strides), strict=True)
    return (*map(sizes.of, form.shape),) == tensor.shape and all(
        actual == traced for size, actual, traced in strides if size > 1
    )


def _fake_tensor(form: _Form, sizes: _Sizes, mode: Any) -> FakeTensor:
    shape, strides = [*map(sizes.of, form.shape)], [*map(sizes.of, form.strides)]
    tensor = meta_tensor(shape, strides, sizes.of(form.offset), form.dtype)
    if form.is_conj or form.is_neg:
        torch._C._set_conj(tensor, form.is_conj)
        torch._C._set_neg(tensor, form.is_neg)
    return FakeTensor(mode, tensor.requires_grad_(form.requires_grad), form.device)
