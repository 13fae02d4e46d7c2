"""Decompositions where PyTorch has none, or where its own gives another gradient or follows a bad index."""

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from pykernels._internal import order_of
from scheduler.frontends.aten.arithmetic import SPLITS_TIES
from scheduler.frontends.aten.call import Missing, decomposition
from scheduler.frontends.memory import is_dense, span_of

_aten = torch.ops.aten


def _spread(indices: Any, axis: int, like: Any) -> Any:
    """A vector of indices along that axis, as `scatter` takes them."""
    shape = [-1 if at == axis % like.ndim else 1 for at in range(like.ndim)]
    return indices.reshape(shape).expand(like.shape)


def _ignoring_nan(extreme: Any, is_first: Any, a: Any, b: Any) -> Any:
    y = extreme(a, b) if SPLITS_TIES else torch.where(is_first(a, b), a, b)
    return torch.where(b.isnan(), a, torch.where(a.isnan(), b, y))


decomposition("fmax")(partial(_ignoring_nan, torch.maximum, torch.ge))
decomposition("fmin")(partial(_ignoring_nan, torch.minimum, torch.le))
decomposition("polar")(lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()))
decomposition("take")(lambda x, indices: _aten.index(x.flatten(), [indices]))
decomposition("index_add")(lambda x, axis, at, y, alpha: x.scatter_add(axis, _spread(at, axis, y), y * alpha))


@decomposition("sinc")
def sinc(x: Any) -> Any:
    """Near 0 it is a series, since the two terms of the quotient's gradient cancel."""
    is_small = (y := math.pi * x).abs() < 0.01
    near, far = y.masked_fill(~is_small, 0).square(), y.masked_fill(is_small, 1)
    return torch.where(is_small, 1 - near / 6 * (1 - near / 20), far.sin() / far)


@decomposition("softshrink")
def softshrink(x: Any, width: float) -> Any:
    """PyTorch's multiplies by a mask, which lets an infinite gradient through as NaN."""
    return torch.where(x.abs() <= width, 0, x - x.detach().sign() * width)


@decomposition("index_reduce")
def index_reduce(x: Any, axis: int, indices: Any, values: Any, how: str, with_x: bool) -> Any:
    return x.scatter_reduce(axis, _spread(indices, axis, values), values, how, include_self=with_x)


@decomposition("index_fill")
def index_fill(x: Any, axis: int, indices: Any, value: Any) -> Any:
    chosen = x.new_zeros(x.shape[axis] if x.ndim else 1, dtype=torch.bool)
    chosen = chosen.index_put([indices.flatten()], chosen.new_ones(()))
    return x.masked_fill(_spread(chosen, axis, x), value)


@decomposition("masked_scatter")
def masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    padded = functional.pad(source.flatten(), (1, 0))  # A mask that needs more than the source is an error.
    return torch.where(mask, padded.index_select(0, mask.flatten().cumsum(0)).view(x.shape), x)


@decomposition("max_unpool2d", "max_unpool3d")
def unpool(x: Any, indices: Any, size: list[int], *ignored: object) -> Any:
    planes = x.new_zeros(*x.shape[: -len(size)], math.prod(size))
    return planes.scatter(-1, indices.flatten(-len(size)), x.flatten(-len(size))).unflatten(-1, size)


@decomposition("max_pool2d_with_indices_backward")
def max_pool_backward(dy: Any, x: Any, *options: Any) -> Any:
    return torch.zeros_like(x).flatten(-2).scatter_add(-1, options[-1].flatten(-2), dy.flatten(-2)).view_as(x)


@decomposition("unfold")
def unfold(x: Any, axis: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x[None][:size]
    axis, places = axis % x.ndim, _places(0, [(x.shape[axis] - size) // step + 1, size], [step, 1], x.device)
    return x[(*[slice(None)] * axis, places)].movedim(axis + 1, -1)


@decomposition("as_strided")
def as_strided(x: Any, shape: list[int], strides: list[int], offset: int | None) -> Any:
    return x.take(_elements_at(x, shape, strides, offset))


@decomposition("as_strided_scatter")
def as_strided_scatter(x: Any, part: Any, shape: list[int], strides: list[int], offset: int | None) -> Any:
    return x.flatten().index_put([_elements_at(x, shape, strides, offset)], part).view(x.shape)


def _elements_at(x: Any, shape: list[int], strides: list[int], offset: int | None) -> Any:
    """For each element of that view of its memory, which of the flattened `x` it is."""
    first = 0 if offset is None else offset - x.storage_offset()
    if math.prod(shape) and (not is_dense(x) or first < 0 or first + span_of(shape, strides) > x.numel()):
        raise ValueError("it uses memory that is not its operand's")
    places = _places(first, shape, strides, x.device)
    if x.is_contiguous():
        return places
    return torch.arange(x.numel(), device=x.device).view(x.shape).permute(order_of(x.stride())).take(places)


def _places(first: int, shape: list[int], strides: list[int], device: Any) -> Any:
    places = torch.full((), first, device=device)
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + torch.arange(size, device=device) * stride
    return places


decomposition("_cdist_forward")(lambda a, b, order, _: _length(a[..., None, :] - b[..., None, :, :], order))


@decomposition("_pdist_forward")
def pair_distances(x: Any, order: float) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return _length(x[first] - x[second], order)


def _length(x: Any, order: float) -> Any:
    """Unlike a norm, a distance gives its whole gradient to each of the largest that tie."""
    length = torch.linalg.vector_norm(x, order if x.numel() else 1, -1)
    largest = (x.abs() * (x.abs() == length[..., None])).sum(-1)
    return length.detach() + (largest - largest.detach()) if order == math.inf else length


@decomposition("cosine_similarity")
def cosine_similarity(a: Any, b: Any, axis: int, epsilon: float) -> Any:
    """PyTorch raises each length to `epsilon` under `no_grad`, so the length keeps its gradient."""

    def unit(x: Any) -> Any:
        length = torch.linalg.vector_norm(x, 2, axis, keepdim=True)
        return x / torch.where(length < epsilon, length - length.detach() + epsilon, length)

    dtype = torch.result_type(a, b)
    # PyTorch normalises each in its own floating type, in which `epsilon` may round to 0.
    a, b = torch.broadcast_tensors(*(x if x.is_floating_point() else x.to(dtype) for x in (a, b)))
    return (unit(a) * unit(b)).sum(axis)


@decomposition("_euclidean_dist")
def euclidean_distances(a: Any, b: Any) -> Any:
    return ((a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * a @ b.mT).relu().sqrt()


@decomposition("binary_cross_entropy")
def binary_cross_entropy(x: Any, target: Any, weight: Any, reduction: int) -> Any:
    """Its gradient is finite at 0 and 1."""
    known = x.detach()
    losses = (target - 1) * (-known).log1p().clamp(-100) - target * known.log().clamp(-100)
    losses = losses + (x - known) * (known - target.detach()) / (known * (1 - known)).clamp(1e-12)
    losses = losses if weight is None else losses * weight
    return (torch.clone, torch.mean, torch.sum)[reduction](losses)


@decomposition("native_layer_norm")
def layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, epsilon: float) -> Any:
    variance, mean = torch.var_mean(x.detach(), [*range(-len(shape), 0)], correction=0, keepdim=True)
    return functional.layer_norm(x, shape, weight, bias, epsilon), mean, (variance + epsilon).rsqrt()


@decomposition("_safe_softmax")
def safe_softmax(x: Any, axis: int, dtype: Any) -> Any:
    is_masked = (x == -math.inf).all(axis, keepdim=True)
    return x.masked_fill(is_masked, 0).softmax(axis, dtype).masked_fill(is_masked, 0)


@decomposition("scaled_dot_product_attention")
def attention(q: Any, k: Any, v: Any, mask: Any, *options: Any) -> Any:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
    keywords = dict(zip(("dropout_p", "is_causal", "scale", "enable_gqa"), options, strict=True))
    return _aten._scaled_dot_product_attention_math(q, k, v, mask, **keywords)[0]


@decomposition("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(table: Any, indices: Any, offsets: Any, *options: Any) -> Any:
    by_frequency, mode, sparse, weights, has_last, padding = options
    rows = functional.embedding(indices, table, scale_grad_by_freq=by_frequency, sparse=sparse)
    rows, count = rows if weights is None else rows * weights[:, None], len(offsets) - has_last
    starts = offsets.new_zeros(len(indices) + 1).index_add(0, offsets, torch.ones_like(offsets))
    bags = (starts.cumsum(0)[:-1] - 1).masked_fill(indices == padding, count)  # The spare bag is dropped.
    y = rows.new_zeros(count + 1, rows.shape[1])
    y = y.index_reduce(0, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return y[:count], *[Missing("it needs a result that only PyTorch's gradient uses")] * 3
