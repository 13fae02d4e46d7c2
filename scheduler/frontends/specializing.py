"""Gives a graph whose sizes are symbols the sizes of actual operands, with no new trace."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from scheduler.frontends.graph import SYMBOLS, Graph, Node, swapped

_ASSERTIONS = ("aten._assert_scalar", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size")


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
    """The value of each formula, for some operands."""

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
    """It keeps formulas, and so none of the trace's tensors or tables.

    The sizes of `operands`, which are tensors or numbers, give the symbols their values. `conditions` are
    SymPy's, and say for which values the graph is right. It raises `ValueError` if the operands do not
    settle some size.
    """

    def __init__(self, graph: Graph, operands: Sequence[Node], conditions: Iterable[Any] = ()) -> None:
        self._formulas: dict[_Formula, _Formula] = {}
        self._fake_mode: Any = None  # The trace's, only if some example has to be kept as it is.
        self._operands = [self._general(each.example) for each in operands]
        self._conditions = [self._formula(each, bool) for each in conditions]
        nodes = {node: Node(node.op, example=self._general(node.example)) for node in graph.sources}
        self._places = {nodes[each]: place for place, each in enumerate(operands) if each in nodes}

        def general(value: Any) -> Any:
            return nodes[value] if isinstance(value, Node) else self._general(value)

        for call in graph.calls:
            arguments = swapped(call.arguments, object, general)
            if call.op not in _ASSERTIONS or not isinstance(arguments[0], (_Formula, int)):
                nodes[call] = replace(call, arguments=arguments, example=self._general(call.example))
            elif call.op == _ASSERTIONS[0]:  # A range is among the trace's own conditions.
                self._conditions.append(arguments[0])
        self._graph = _with_nodes(graph, nodes, swapped(graph.results, object, general))
        for node in self._places:  # An example may be large, and is never read.
            if self._graph.sources[node].kind == "input":
                self._graph.sources[node] = self._graph.sources[node]._replace(tensor=None)
        self._givers = _givers([each for operand in self._operands for each in _numbers_of(operand)])
        for expression in (each.expression for each in self._formulas):
            if _is_open(expression, self._givers):
                raise ValueError(f"the size {expression} does not follow from the sizes of the inputs")

    def fits(self, values: Sequence[Any]) -> bool:
        """Whether the graph is right for these operands, which have the ranks and types of its own."""
        sizes = self._sizes_for(values)
        try:
            return all(map(sizes.of, self._conditions)) and all(
                _is_like(form, value, sizes) for form, value in zip(self._operands, values, strict=True)
            )
        except (ArithmeticError, AssertionError, TypeError, ValueError):  # Such as a division by 0.
            return False

    def specialized(self, values: Sequence[Any]) -> Graph:
        """A new graph, with no symbol in it. `values` has a tensor or a number for each operand."""
        sizes, nodes = self._sizes_for(values), dict[Node, Node]()
        mode = self._fake_mode or FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

        def plain(value: Any) -> Any:
            if isinstance(value, _Form):
                return _fake_tensor(value, sizes, mode)
            return nodes[value] if isinstance(value, Node) else sizes.of(value)

        for node in (*self._graph.sources, *self._graph.calls):
            arguments, example = swapped([node.arguments, node.example], object, plain)
            nodes[node] = Node(node.op, node.overload, arguments, example, node.function, node.origin)
        graph = _with_nodes(self._graph, nodes, swapped(self._graph.results, object, plain))
        for node, place in self._places.items():
            if (source := self._graph.sources[node]).kind == "input":
                graph.sources[nodes[node]] = source._replace(tensor=values[place])
        return graph

    def _sizes_for(self, values: Sequence[Any]) -> _Sizes:
        numbers = [
            each
            for form, value in zip(self._operands, values, strict=True)
            for each in (_numbers_in(value) if isinstance(form, _Form) else [value])
        ]
        return _Sizes({expression: numbers[place] for expression, place in self._givers.items()})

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


def _with_nodes(graph: Graph, nodes: dict[Node, Node], results: list[Any]) -> Graph:
    """A copy that shares no list with it."""
    lists = {name: [*each] for name, each in vars(graph).items() if isinstance(each, list)}
    lists |= {"calls": [nodes[each] for each in graph.calls if each in nodes], "results": results}
    copy = replace(graph, **lists)  # type: ignore[arg-type]
    copy.sources = {nodes[node]: source for node, source in graph.sources.items()}
    copy.written = {nodes[node]: nodes[last] for node, last in graph.written.items()}
    return copy


def _numbers_of(operand: Any) -> Iterator[tuple[Any, bool]]:
    """In the order of `_numbers_in`. Each comes with whether it only says where the elements lie."""
    if not isinstance(operand, _Form):
        yield operand, False
        return
    yield from ((each, False) for each in operand.shape)
    yield from ((each, True) for each in (*operand.strides, operand.offset))


def _numbers_in(tensor: Any) -> tuple[int, ...]:
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset())


def _givers(numbers: Sequence[tuple[Any, bool]]) -> dict[Any, int]:
    """For each symbol, the place of the operands' number that gives its value.

    An expression such as `2 * s` counts as a symbol if no operand has `s` alone.
    """
    formulas = [
        (is_layout, not each.expression.is_Symbol, place, each.expression)
        for place, (each, is_layout) in enumerate(numbers)
        if isinstance(each, _Formula)
    ]
    givers: dict[Any, int] = {}
    for *_, place, expression in sorted(formulas):
        if _is_open(expression, givers):
            givers[expression] = place
    return givers


def _is_open(expression: Any, givers: dict[Any, int]) -> bool:
    """Whether it has a symbol that those leave with no value."""
    if expression in givers:
        return False
    return bool(expression.is_Symbol) or any(_is_open(each, givers) for each in expression.args)


def _is_like(form: Any, value: Any, sizes: _Sizes) -> bool:
    if not isinstance(form, _Form):
        return not isinstance(form, (_Formula, int, float)) or bool(sizes.of(form) == value)
    strides = zip(value.shape, value.stride(), map(sizes.of, form.strides), strict=True)
    return (*map(sizes.of, form.shape),) == value.shape and all(
        actual == traced for size, actual, traced in strides if size > 1
    )


def _fake_tensor(form: _Form, sizes: _Sizes, mode: Any) -> FakeTensor:
    shape, strides = [*map(sizes.of, form.shape)], [*map(sizes.of, form.strides)]
    tensor = torch.empty_strided(shape, strides, dtype=form.dtype, device="meta")
    if offset := sizes.of(form.offset):
        count = offset + tensor.untyped_storage().nbytes() // tensor.element_size()
        tensor = tensor.new_empty(count).as_strided(shape, strides, offset).detach()
    if form.is_conj or form.is_neg:
        torch._C._set_conj(tensor, form.is_conj)
        torch._C._set_neg(tensor, form.is_neg)
    return FakeTensor(mode, tensor.requires_grad_(form.requires_grad), form.device)
