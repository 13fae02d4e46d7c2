"""3x3 layers of stride 1 with `engine="winograd"`, against PyTorch's direct kernels in its better layout."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import pykernels as pk
from benchmarks.contest import OURS
from benchmarks.cpu import conv_cases
from benchmarks.cpu.gates import Bar, Gate
from benchmarks.work import CONVOLUTIONS, Layer, layers, pytorch_convolution

DIRECT = "our direct kernel"
NAMES = dict(zip(CONVOLUTIONS, ("conv2d", "data gradient", "filter gradient"), strict=True))
TARGET = Bar(1.7, 1.0)
RESNET = [(each, 8) for each in layers() if (each.taps, each.stride, each.groups) == (3, 1, 1)]
# Layers of other networks, with their batches: VGG, a U-Net, DenseNet, RegNet, and a ResNet for 32x32 images.
OTHERS = [
    (Layer(112, 64, 128, 3), 1),
    (Layer(14, 512, 512, 3), 1),
    (Layer(100, 32, 32, 3), 2),
    (Layer(35, 192, 96, 3), 2),
    (Layer(28, 128, 32, 3), 8),
    (Layer(14, 336, 336, 3, groups=6), 8),
    (Layer(4, 256, 256, 3), 32),
]


@pytest.mark.parametrize("op", CONVOLUTIONS)
def test_winograd(hold, measure, report, small, op):
    gate = Gate(f"3x3 {NAMES[op]} with fast_math", TARGET)

    def cases():
        for layer, batch in [(Layer(12, 48, 48, 3), 1)] if small else RESNET + OTHERS:
            case = conv_cases.case(op, layer, batch, 0, "winograd")
            peers = case.peers | {DIRECT: partial(case.ours, engine="native")}
            yield replace(case, name=f"{layer}, batch {batch}", peers=peers)

    def ratios():
        outcomes = measure(gate.title, cases(), "fma")
        theirs = {each.name: min(each.seconds[name] for name in conv_cases.LAYOUTS) for each in outcomes}
        without = {each.name: theirs[each.name] / each.seconds[DIRECT] for each in outcomes}
        report.extend([Gate(f"{op} without it", Bar(1.0)).summary(without)] if without else [])
        return {each.name: theirs[each.name] / each.seconds[OURS] for each in outcomes}

    hold(gate, ratios, is_charted=True)


@pytest.mark.parametrize("op", CONVOLUTIONS)
def test_its_error(report, small, op):
    """The root mean square of the error against float64, over that of the result."""
    errors = {"native": [], "winograd": []}
    for layer, batch in [(Layer(12, 48, 48, 3), 1)] if small else RESNET[:4]:
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randn(shape, generator=generator) for shape in layer.shapes(batch)]
        exact = pytorch_convolution(op, layer, *(each.double() for each in tensors)).numpy()
        arrays = [tensors[role].clone(memory_format=torch.channels_last).numpy() for role in CONVOLUTIONS[op]]
        for engine, found in errors.items():
            result = getattr(pk, op)(*arrays, padding=1, engine=engine)
            found.append(np.linalg.norm(result - exact) / np.linalg.norm(exact))
    if not small:
        ranges = (f"{engine} {min(found):.1e} to {max(found):.1e}" for engine, found in errors.items())
        report.append(f"{op}'s relative error: {', '.join(ranges)}")
    assert max(errors["winograd"]) < 3e-6
