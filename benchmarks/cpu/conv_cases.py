"""ResNet-50's distinct layers at batch 8, channels-last, against PyTorch in its better layout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import pykernels as pk
from benchmarks.contest import Call, Case
from benchmarks.work import CONVOLUTIONS, Layer, layers, pytorch_convolution

LAYOUTS = {"PyTorch channels-last": torch.channels_last, "PyTorch NCHW": torch.contiguous_format}
FEW_CHANNELS = [
    Layer(28, 192, 48, 1),
    Layer(56, 144, 24, 1),
    Layer(56, 24, 144, 1),
    Layer(56, 32, 32, 5),
    Layer(56, 16, 16, 3),
    Layer(14, 96, 32, 3),
]
ONE_CHANNEL = [
    Layer(128, 1, 32, 3),
    Layer(28, 1, 16, 5),
    Layer(128, 32, 1, 3),
    Layer(128, 16, 1, 1),
    Layer(256, 1, 1, 5),
]


def case(op: str, layer: Layer, batch: int, beta: int, engine: str = "auto") -> Case:
    generator = torch.Generator().manual_seed(0)
    x, w, dy = tensors = [torch.randn(shape, generator=generator) for shape in layer.shapes(batch)]
    first, second, like_result = (tensors[role] for role in CONVOLUTIONS[op])
    geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    totals = []

    def in_layout(tensor: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
        return torch.empty_like(tensor, memory_format=layout).copy_(tensor)

    def peer(layout: torch.memory_format) -> Call:
        image, filter_, gradient, total = (in_layout(tensor, layout) for tensor in (x, w, dy, like_result))
        totals.append(total)
        result = partial(pytorch_convolution, op, layer, image, filter_, gradient)
        return (lambda: total.add_(result())) if beta else result

    totals.append(in_layout(like_result, torch.channels_last))
    arrays: list[np.ndarray] = [in_layout(tensor, torch.channels_last).numpy() for tensor in (first, second)]
    arrays.append(totals[0].numpy())
    kernel = getattr(pk, op)
    return Case(
        f"{layer}, beta {beta}",
        partial(kernel, *arrays, **geometry, beta=beta, engine=engine),
        {name: peer(layout) for name, layout in LAYOUTS.items()},
        work=2 * dy.numel() * w[0].numel(),
        reset=lambda: [total.copy_(like_result) for total in totals],
    )


def case_at_batch_8(op: str, layer: Layer, beta: int, small: bool) -> Case:
    return case(op, layer._replace(side=4), 1, beta) if small else case(op, layer, 8, beta)


def cases(op: str, beta: int, small: bool) -> Iterator[Case]:
    for layer in layers():
        yield case_at_batch_8(op, layer, beta, small)


def few_channel_cases(small: bool) -> Iterator[Case]:
    for layer in FEW_CHANNELS:
        yield case_at_batch_8("conv2d_backward_filter", layer, 0, small)


def one_channel_cases(small: bool) -> Iterator[Case]:
    for op in CONVOLUTIONS:
        for layer in ONE_CHANNEL:
            found = case_at_batch_8(op, layer, 0, small)
            yield replace(found, name=f"{layer}{op.removeprefix('conv2d').replace('_backward_', ', d ')}")


def beta_cases(small: bool) -> Iterator[Case]:
    """The data gradient with beta 1, against our own with beta 0."""
    for layer in (each for each in layers() if each.taps == 3 and each.groups == 1):
        adding = case_at_batch_8("conv2d_backward_data", layer, 1, small)
        zero_out = partial(adding.ours.args[2].fill, 0)
        yield Case(str(layer), adding.ours, {"beta 0": partial(adding.ours, beta=0)}, adding.work, zero_out)
