"""PyTorch's OpInfo samples, as modules."""

import itertools
import random

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

ENTRIES = {entry.full_name: entry for entry in op_db}
# "ties" has zeros, repeats and the ends of ranges, and "special" has NaN, infinities and large numbers.
_FLOAT32_SUITES = ("float32", "ties", "special", "in_place")
SUITES = (*_FLOAT32_SUITES, "float64", "bfloat16", "int64", "int32", "bool", "complex64")
# At a tie these give a gradient that is valid, but is not PyTorch's. docs/importing.md lists them.
_FREE_AT_TIES = ("topk", "sort", "embedding_bag", "_reduce.amin", "_reduce.amax")
_MOST_ELEMENTS = 100_000
_MOST_DRAWN = 2000


def samples_of(entry, suite, most):
    """At most that many, spread over all that the entry has."""
    dtype = torch.float32 if suite in _FLOAT32_SUITES else getattr(torch, suite)
    supported = entry.supported_dtypes("cpu")
    if suite == "float32" and dtype not in supported:  # Such as the bitwise ops.
        dtype = next((each for each in (torch.int64, torch.complex64) if each in supported), dtype)
    if dtype not in supported or not _belongs(entry, suite):
        return []
    torch.manual_seed(0)
    has_gradient = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    source = entry.reference_inputs_func if suite == "special" else entry.sample_inputs_func
    drawn = source(entry, "cpu", dtype, has_gradient and dtype.is_floating_point and suite != "special")
    drawn = [each for each in itertools.islice(drawn, _MOST_DRAWN) if _size_of(each) <= _MOST_ELEMENTS]
    if suite == "special":  # Most only vary the strides.
        drawn = [each for each in drawn if _is_special(each)]
        for tensors in map(_tensors_of, drawn):  # A gradient at NaN or at an infinity is only a convention.
            for each in tensors if has_gradient and all(each.isfinite().all() for each in tensors) else ():
                each.requires_grad_(each.is_floating_point())
    numbers = sorted(random.Random(0).sample(range(len(drawn)), min(most, len(drawn))))
    return [Sample(entry, number, drawn[number], suite) for number in numbers]


def _belongs(entry, suite):
    if suite in ("ties", "special", "bfloat16") and entry.full_name.endswith(_FREE_AT_TIES):
        return False
    if suite == "special":  # C++ does not define a cast out of range.
        return entry.reference_inputs_func is not None and entry.name not in ("char", "int", "long")
    return suite != "in_place" or entry.inplace_variant is not None


def _tensors_of(sample):
    leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _size_of(sample):
    return sum(each.numel() for each in _tensors_of(sample))


def _is_special(sample):
    """Whether it has a NaN, an infinity, a very large number or a zero."""
    floats = [each for each in _tensors_of(sample) if each.is_floating_point()]
    return not all(((each.abs() < 500) & (each != 0)).all() for each in floats)


class Sample(nn.Module):
    """One call. The tensors that have gradients are parameters, and the others are `inputs`."""

    def __init__(self, entry, number, given, suite):
        super().__init__()
        self.entry, self.number, self.suite, self.summary = entry, number, suite, given.summary()
        leaves, self.layout = pytree.tree_flatten((given.input, given.args, given.kwargs))
        self.fixed = {at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        self.trained, inputs = nn.ParameterDict(), {}
        for at, leaf in enumerate(leaves):
            if at not in self.fixed:
                value = leaf.detach().clone()
                if suite == "ties" and value.is_floating_point() and value.layout == torch.strided:
                    value = value.round().clamp(-3, 3)
                is_trained = leaf.requires_grad and leaf.is_floating_point()
                (self.trained if is_trained else inputs)[str(at)] = value
        self.places, self.inputs = list(inputs), lambda: [each.clone() for each in inputs.values()]

    def forward(self, *inputs):
        tensors = dict(zip(self.places, inputs, strict=True)) | dict(self.trained.items())
        leaves = [self.fixed.get(at, tensors.get(str(at))) for at in range(self.layout.num_leaves)]
        first, rest, keywords = pytree.tree_unflatten(leaves, self.layout)
        if self.suite == "in_place":  # The write must also show in a view that was made before it.
            view = (first := first.clone())[None]
            return [self.entry.inplace_variant(first, *rest, **keywords), view]
        results = pytree.tree_leaves(self.entry(first, *rest, **keywords))
        if self.entry.name in ("topk", "sort", "argsort") and not keywords.get("stable"):
            # The order of equal values is not defined, so it is what the indices pick that is compared.
            axis = keywords.get("dim", (*rest[self.entry.name == "topk" :], -1)[0])
            results[-1] = first.detach().gather(axis, results[-1])
        return [each for each in results if isinstance(each, torch.Tensor)]
