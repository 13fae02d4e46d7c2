"""einsum, as a sequence of products of two operands."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple, TypeAlias

from pykernels._internal import kind_of
from scheduler.ir import View, emit
from scheduler.ops.checks import shared_dtype
from scheduler.ops.composed.shapes import diagonal

Labels: TypeAlias = Sequence[Hashable]  # One for each axis.


class _Term(NamedTuple):
    view: View
    labels: Labels

    def arranged(self, labels: Labels) -> View:
        """With its axes in that order, and one of size 1 for each label that it lacks."""
        view = self.view.transpose([self.labels.index(label) for label in labels if label in self.labels])
        return view[tuple(slice(None) if label in self.labels else None for label in labels)]

    def summed_to(self, kept: Labels) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        view = self.view.program.sum(self.view, axes) if axes else self.view
        return _Term(view, [label for label in self.labels if label in kept])


def einsum(subscripts: str, *operands: View) -> View:
    """As NumPy's, and so a view of a single operand if nothing is summed."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(operands):
        raise ValueError(
            f"einsum: {subscripts!r} is for {len(terms)} operands, but there are {len(operands)}"
        )
    inputs = [_labels(term, view.ndim) for term, view in zip(terms, operands, strict=True)]
    for term, labels, view in zip(terms, inputs, operands, strict=True):
        if len(labels) != view.ndim:
            raise ValueError(f"einsum: {view} is {view.shape}, but its subscripts are {term!r}")
    counts = Counter(label for labels in inputs for label in labels)
    unnamed = sum(isinstance(label, int) for label in counts)
    if not arrow:
        wanted = "..." + "".join(
            sorted(each for each in counts if isinstance(each, str) and counts[each] == 1)
        )
    output = _labels(wanted, len(wanted.replace("...", "")) + unnamed)
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ValueError(f"einsum: the result's subscripts {wanted!r} must differ, and each be an operand's")
    return contract(operands, inputs, output)


def _labels(term: str, rank: int) -> Labels:
    """The axes of an ellipsis are numbered from its end, since that is how they broadcast."""
    before, dots, after = term.partition("...")
    if not all(letter.isascii() and letter.isalpha() for letter in before + after):
        raise ValueError(f"einsum: the subscripts {term!r} must be letters, with at most one '...'")
    return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]


def contract(operands: Sequence[View], inputs: Sequence[Labels], output: Labels) -> View:
    """Sums the operands' product over the labels that `output` lacks. An axis of size 1 broadcasts."""
    shared_dtype("einsum", operands, "bqifc")
    sizes: dict[Hashable, int] = {}
    for view, labels in zip(operands, inputs, strict=True):
        own = dict(zip(labels, view.shape, strict=True))
        for label, size in zip(labels, view.shape, strict=True):
            if size != own[label] or (size != 1 and sizes.get(label, 1) not in (1, size)):
                shapes = " and ".join(f"{each} is {each.shape}" for each in operands)
                raise ValueError(f"einsum: {shapes}, whose sizes along {label!r} do not match")
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    terms = [_distinct(view, list(labels)) for view, labels in zip(operands, inputs, strict=True)]

    def needed_without(*places: int) -> Labels:
        return [*output, *(each for at, term in enumerate(terms) if at not in places for each in term.labels)]

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        """Outer products come last. The least arithmetic goes first, and then the smallest result."""
        first, second = (set(terms[at].labels) for at in pair)
        both, kept = first | second, (first | second).intersection(needed_without(*pair))
        return (
            first.isdisjoint(second),
            prod(sizes[each] for each in both),
            prod(sizes[each] for each in kept),
        )

    terms = [term.summed_to(needed_without(at)) for at, term in enumerate(terms)]
    while terms[1:]:
        pair = min(combinations(range(len(terms)), 2), key=cost)
        product = _product(terms[pair[0]], terms[pair[1]], needed_without(*pair), sizes)
        terms = [*(term for at, term in enumerate(terms) if at not in pair), product]
    result = terms[0].arranged(output)
    is_a_sum = len(sizes) > len(output)  # Of one element, if nothing has been computed.
    return result.program.copy(result) if is_a_sum and result.buffer is operands[0].buffer else result


def _distinct(view: View, labels: list[Hashable]) -> _Term:
    """Without repeated labels, or axes of one element."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            view = diagonal(view, 0, first, second)
            labels = [*(each for axis, each in enumerate(labels) if axis not in (first, second)), label]
    kept = [axis for axis, size in enumerate(view.shape) if size != 1]
    return _Term(view.reshape([view.shape[axis] for axis in kept]), [labels[axis] for axis in kept])


def _product(a: _Term, b: _Term, needed: Labels, sizes: Mapping[Hashable, int]) -> _Term:
    """Axes that are joined keep their operand's order, so that it is seldom copied."""
    rows, columns = ([each for each in x.labels if each not in y.labels] for x, y in ((a, b), (b, a)))
    if rows and columns and needed.index(columns[0]) < needed.index(rows[0]):
        a, b, rows, columns = b, a, columns, rows
    larger = a if a.view.size >= b.view.size else b
    shared = [label for label in larger.labels if label not in (*rows, *columns)]
    batch, inner = (
        [each for each in shared if each in needed],
        [each for each in shared if each not in needed],
    )
    kept, kind = [*batch, *rows, *columns], kind_of(a.view.dtype)
    if kind == "f" and len(inner) == 1 and not kept:
        return _Term(a.view.program.dot(a.view, b.view), [])
    if not inner:
        kept.sort(key=needed.index)
    is_many_dots = batch and not rows and not columns and a.view.dtype.itemsize > 2
    if not inner or is_many_dots or not (kind == "f" or (kind == "c" and rows and columns)):
        labels = [*kept, *inner]
        return _Term(emit("mul", a.arranged(labels), b.arranged(labels)), labels).summed_to(kept)

    def matrices(term: _Term, *groups: Labels) -> View:
        view = term.arranged([*batch, *groups[0], *groups[1]])
        return view.reshape(*view.shape[: len(batch)], *(prod(sizes[each] for each in g) for g in groups))

    product = _matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(product.reshape([sizes[label] for label in kept]), kept)


def _matmul(a: View, b: View) -> View:
    """Complex matrices take four real products, which need far less memory than mul and sum."""
    if a.dtype.kind != "c":
        return a @ b
    (a_real, a_imag), (b_real, b_imag) = ((emit("real", each), emit("imag", each)) for each in (a, b))
    return emit("complex", a_real @ b_real - a_imag @ b_imag, a_real @ b_imag + a_imag @ b_real)
