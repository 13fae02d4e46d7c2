"""PyTorch's functions of a sparse tensor, written on its indices and its values."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FUNCTIONS: dict[str, Callable[..., Any]] = {}
CONSTRUCTORS = ("sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor")


class Unsupported(RuntimeError):
    """Its message says what the module does with a sparse tensor that cannot be imported."""


@contextmanager
def untraced() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@dataclass(frozen=True, eq=False)
class Entries:
    """Those at one place add up."""

    indices: tuple[Any, ...]  # A vector for each axis.
    values: Any
    shape: tuple[int, ...]
    layout: Any = torch.sparse_coo
    starts: Any = None  # Of the compressed rows or columns, if they are known.
    # Set where PyTorch would have sorted and merged the entries by these indices. How many that leaves is not
    # known while tracing, so here they stay as they are. Whatever could tell the difference checks that
    # merging would have changed nothing.
    unmerged_by: tuple[Any, ...] = ()
    original: Any = None  # The real tensor, if these are just its entries.
    is_coalesced: bool | None = None  # What PyTorch would answer, if that is known.

    @classmethod
    def of(cls, tensor: Any) -> Entries:
        """They are copies, since the tracer cannot take a view of a sparse tensor."""
        with untraced():
            tensor, shape = tensor.detach(), tuple(tensor.shape)
            if tensor.sparse_dim() != len(shape) or not shape:
                raise Unsupported(f"a sparse tensor of shape {shape} has dense or batch dimensions")
            if tensor.layout == torch.sparse_coo:
                indices = tuple(each.clone() for each in tensor._indices())
                return cls(
                    indices,
                    tensor._values().clone(),
                    shape,
                    original=tensor,
                    is_coalesced=tensor.is_coalesced(),
                )
            by_rows = tensor if tensor.layout == torch.sparse_csr else tensor.t()
            starts, others = by_rows.crow_indices().clone(), by_rows.col_indices().clone()
            found: Entries = _compressed(tensor.layout, starts, others, by_rows.values().clone(), shape)
            return replace(found, original=tensor)

    def with_values(self, values: Any) -> Entries:
        return replace(self, values=values, original=None)

    def as_if_merged(self) -> Entries:
        """For where PyTorch coalesces them."""
        order = self.indices[::-1] if self.layout == torch.sparse_csc else self.indices
        return replace(self, unmerged_by=order, original=None, is_coalesced=True)

    def checked(self, part: Any) -> Any:
        """Some of its indices or values, for the module to read. They must be those that PyTorch has."""
        return torch.ops.pykernels.check_coalesced(part, self.unmerged_by) if self.unmerged_by else part

    def distinct(self) -> Entries:
        """For a function that is not linear in the values."""
        if self.original is not None:
            return _coalesce(self)
        return self.with_values(torch.ops.pykernels.check_distinct(self.values, self.indices)).as_if_merged()


def result_of(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    function = _FUNCTIONS.get(name)
    try:
        inspect.signature(function).bind(*arguments, **keywords)  # type: ignore[arg-type]
    except TypeError:
        result = NotImplemented
    else:
        result = _FUNCTIONS[name](*arguments, **keywords)
    if result is NotImplemented:
        what = "this form of " * bool(function) + name.lstrip("_").removesuffix("__")
        raise Unsupported(
            f"{what} cannot be imported for a sparse tensor; "
            "if the result is fixed, compute it once, outside forward"
        )
    return result


def _function(*names: str) -> Callable[[_Function], _Function]:
    """The parameters have PyTorch's names, since callers may use those."""

    def register(function: _Function) -> _Function:
        _FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _one_sparse(a: Any, b: Any) -> bool:
    return isinstance(a, Entries) != isinstance(b, Entries)


# Making them.


@_function("sparse_coo_tensor")
def _coo(
    indices: Any, values: Any, size: Any = None, *, dtype: Any = None, device: Any = None, **hints: Any
) -> Any:
    if size is None:
        raise Unsupported("sparse_coo_tensor needs its size, which would otherwise depend on the indices")
    values = torch.as_tensor(values, dtype=dtype, device=device)
    indices = torch.as_tensor(indices, dtype=torch.int64, device=values.device)
    if values.dim() != 1 or tuple(indices.shape) != (len(size), values.shape[0]):
        return NotImplemented
    is_coalesced = hints.get("is_coalesced")
    if is_coalesced is None:
        is_coalesced = bool(values.shape[0] < 2)
    return Entries(tuple(indices.unbind()), values, tuple(size), is_coalesced=is_coalesced)


def _compressed(
    layout: Any, starts: Any, others: Any, values: Any, size: Any, dtype: Any = None, device: Any = None
) -> Any:
    values = torch.as_tensor(values, dtype=dtype, device=device)
    starts, others = (torch.as_tensor(each, device=values.device) for each in (starts, others))
    if size is None or len(size) != 2 or values.dim() != 1:
        return NotImplemented
    inner = starts[1:-1].long()
    ended = inner.new_zeros(values.shape[0] + 1).index_add(0, inner, torch.ones_like(inner)).cumsum(0)[:-1]
    indices = (ended, others) if layout == torch.sparse_csr else (others, ended)
    return Entries(indices, values, tuple(size), layout, starts)


@_function("sparse_csr_tensor")
def _csr(crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any) -> Any:
    given = options.get("dtype"), options.get("device")
    return _compressed(torch.sparse_csr, crow_indices, col_indices, values, size, *given)


@_function("sparse_csc_tensor")
def _csc(ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, **options: Any) -> Any:
    given = options.get("dtype"), options.get("device")
    return _compressed(torch.sparse_csc, ccol_indices, row_indices, values, size, *given)


# Products.


@_function("mm", "spmm", "dsmm", "mv", "matmul", "__matmul__")
def _product(a: Any, b: Any) -> Any:
    if not _one_sparse(a, b):
        return NotImplemented
    matrix, x = (a, b) if isinstance(a, Entries) else (b, a)
    if len(matrix.shape) != 2 or x.dim() == 0 or (x.dim() > 2 and matrix is a):
        return NotImplemented
    shapes = tuple(a.shape), tuple(b.shape)
    if shapes[0][-1] != shapes[1][0] or x.dtype != matrix.values.dtype:
        raise Unsupported(
            f"a sparse {matrix.values.dtype} tensor and a {x.dtype} one cannot be multiplied "
            f"as {shapes[0]} and {shapes[1]}"
        )
    if matrix is b:
        return (
            _product(_t(matrix), x.reshape(-1, x.shape[-1]).t()).t().reshape(*x.shape[:-1], matrix.shape[1])
        )
    return torch.ops.pykernels.sparse_product(*matrix.indices, matrix.values, x, matrix.shape[0])


@_function("__rmatmul__")
def _reflected_product(b: Any, a: Any) -> Any:
    return _product(a, b)


@_function("_sparse_mm")
def _reducing_product(sparse: Any, dense: Any, reduce: str = "sum") -> Any:
    total = _product(sparse, dense)
    if reduce == "sum" or total is NotImplemented:
        return total
    if reduce != "mean":
        return NotImplemented
    counts = _to_dense(_sum(sparse.with_values(torch.ones_like(sparse.values)), 1))
    return total / counts.clamp(min=1).unsqueeze(1)


@_function("addmm", "addmv", "_sparse_addmm")
def _added_product(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if isinstance(input, Entries) or (product := _product(mat1, mat2)) is NotImplemented:
        return NotImplemented
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else torch.add(product, input, alpha=beta)


@_function("linear")
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    transposed = _t(weight) if isinstance(weight, Entries) else weight.t()
    return _product(input, transposed) if bias is None else _added_product(bias, input, transposed)


# The same entries.


@_function("t", "T", "mT")
def _t(x: Entries) -> Any:
    flipped = {torch.sparse_csr: torch.sparse_csc, torch.sparse_csc: torch.sparse_csr}.get(x.layout, x.layout)
    if len(x.shape) > 2:
        return NotImplemented
    if len(x.shape) < 2:
        return x
    with untraced():
        original = None if x.original is None else x.original.t()
        is_coalesced = original.is_coalesced() if original is not None and original.is_sparse else None
    if original is None and x.layout == torch.sparse_coo:
        is_coalesced = False
    return replace(
        x,
        indices=x.indices[::-1],
        shape=x.shape[::-1],
        layout=flipped,
        original=original,
        is_coalesced=is_coalesced,
    )


@_function("transpose")
def _transpose(x: Entries, dim0: int, dim1: int) -> Any:
    return x if dim0 % len(x.shape) == dim1 % len(x.shape) else _t(x)


def _on_values(name: str) -> Callable[..., Any]:
    def function(x: Any, *arguments: Any, **keywords: Any) -> Any:
        plain = [each.values if isinstance(each, Entries) else each for each in (x, *arguments)]
        result = getattr(plain[0], name)(*plain[1:], **keywords)
        if not isinstance(x, Entries) or not isinstance(result, torch.Tensor):
            return result
        if result.is_floating_point() or result.dtype == x.values.dtype:
            return x if result is x.values else x.with_values(result)
        distinct = x.distinct()  # Duplicates would be added in another type.
        return distinct.with_values(distinct.values.to(result.dtype))

    return function


_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda")
_FUNCTIONS.update({name: _on_values(name) for name in (*_CASTS, "detach", "clone", "neg", "__neg__")})


@_function("coalesce")
def _coalesce(x: Entries) -> Entries:
    if x.original is None:
        return x.as_if_merged()
    with untraced():
        is_done = x.layout != torch.sparse_coo or x.original.is_coalesced()
        return x if is_done else Entries.of(x.original.coalesce())


def _as_layout(layout: Any) -> Callable[..., Any]:
    def function(x: Entries) -> Entries:
        if x.layout == layout:
            return x
        if x.original is None:
            return replace(x, layout=layout, starts=None, unmerged_by=x.indices, is_coalesced=None)
        with untraced():
            return Entries.of(x.original.to_sparse(layout=layout))

    return function


_FUNCTIONS.update(dict.fromkeys(("to_sparse", "to_sparse_coo"), _as_layout(torch.sparse_coo)))
_FUNCTIONS["to_sparse_csr"] = _as_layout(torch.sparse_csr)


# Their parts.


@_function("values", "_values")
def _values(x: Entries) -> Any:
    return x.checked(x.values)


@_function("indices", "_indices")
def _indices(x: Entries) -> Any:
    return x.checked(torch.stack([each.long() for each in x.indices]))


@_function("crow_indices", "ccol_indices")
def _starts(x: Entries) -> Any:
    return NotImplemented if x.starts is None else x.checked(x.starts)


@_function("col_indices", "row_indices")
def _others(x: Entries) -> Any:
    return x.checked(x.indices[x.layout == torch.sparse_csr])


@_function("_nnz")
def _count(x: Entries) -> Any:
    return NotImplemented if x.unmerged_by else x.values.shape[0]


@_function("is_coalesced")
def _is_coalesced(x: Entries) -> Any:
    return NotImplemented if x.is_coalesced is None or x.layout != torch.sparse_coo else x.is_coalesced


@_function("requires_grad")
def _requires_grad(x: Entries) -> Any:
    return x.values.requires_grad


@_function("to_dense")
def _to_dense(x: Entries, dtype: Any = None, masked_grad: Any = None) -> Any:
    dense = x.values.new_zeros(x.shape).index_put(x.indices, x.values, accumulate=True)
    return dense if dtype is None else NotImplemented


# Arithmetic.


def _at_entries(x: Entries, dense: Any) -> Any:
    """The element of a broadcast operand that each entry meets."""
    if isinstance(dense, Number) or dense.dim() == 0:
        return dense
    shape = (1,) * (len(x.shape) - dense.dim()) + tuple(dense.shape)
    if len(shape) != len(x.shape) or any(
        own not in (1, size) for own, size in zip(shape, x.shape, strict=True)
    ):
        raise Unsupported(
            f"a tensor of shape {tuple(dense.shape)} does not broadcast to a sparse one of {x.shape}"
        )
    return dense.reshape(shape)[
        tuple(0 if own == 1 else each for own, each in zip(shape, x.indices, strict=True))
    ]


@_function("mul", "multiply", "__mul__", "__rmul__")
def _mul(input: Any, other: Any) -> Any:
    if not _one_sparse(input, other):
        return NotImplemented
    x, factor = (input, other) if isinstance(input, Entries) else (other, input)
    product = x.with_values(x.values * _at_entries(x, factor))
    if isinstance(factor, Number):
        return product
    return replace(product.as_if_merged() if factor.ndim else product, is_coalesced=None)


@_function("div", "divide", "true_divide", "__truediv__")
def _div(input: Any, other: Any) -> Any:
    if isinstance(other, Entries) or getattr(other, "ndim", 0) > 0:
        return NotImplemented
    return replace(input.with_values(input.values / other), is_coalesced=input.is_coalesced or None)


@_function("add", "__add__", "__radd__")
def _add(a: Any, b: Any) -> Any:
    if _one_sparse(a, b):
        x, dense = (a, b) if isinstance(a, Entries) else (b, a)
        return dense + _to_dense(x) if isinstance(dense, torch.Tensor) else NotImplemented
    if a.shape != b.shape:
        return NotImplemented
    indices = tuple(
        torch.cat([own.long(), other.long()]) for own, other in zip(a.indices, b.indices, strict=True)
    )
    return Entries(indices, torch.cat([a.values, b.values]), a.shape, a.layout, unmerged_by=indices)


@_function("sub", "__sub__")
def _sub(a: Any, b: Any) -> Any:
    return _add(a, b.with_values(-b.values) if isinstance(b, Entries) else -b)


@_function("sum", "_sparse_sum")
def _sum(input: Entries, dim: Any = None) -> Any:
    axes = range(len(input.shape))
    summed = axes if dim is None else {each % len(axes) for each in ([dim] if isinstance(dim, int) else dim)}
    if not (kept := [axis for axis in axes if axis not in summed]):
        return input.values.sum()
    indices, shape = zip(*((input.indices[axis], input.shape[axis]) for axis in kept), strict=True)
    return Entries(indices, input.values, shape, unmerged_by=indices)


@_function("_sparse_softmax")
def _softmax(input: Entries, dim: int) -> Any:
    """Absent entries take no part."""
    if len(input.shape) != 2:
        return NotImplemented
    x, kept = input.distinct(), 1 - dim % 2
    lines, zeros = x.indices[kept], x.values.new_zeros(x.shape[kept])
    largest = zeros.scatter_reduce(0, lines, x.values.detach(), "amax", include_self=False)
    powers = (x.values - largest[lines]).exp()
    return x.with_values(powers / zeros.index_add(0, lines, powers)[lines])
