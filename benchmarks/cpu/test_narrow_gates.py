"""Channels-first pooling, and a network of narrow layers, in which the time is not all multiplying."""

import tempfile

import torch
from torch import nn
from torch.nn import functional

import scheduler
from benchmarks.contest import Case, ratios_of
from benchmarks.cpu import models, runtimes
from benchmarks.cpu.gates import Bar, Gate

POOLING = Gate("channels-first max pooling", Bar(1.0, 1.0), Bar(1.3, 0.9))
U_NET = Gate("small U-Net", Bar(1.0, 1.0), Bar(1.05, 0.95))


class UNet(nn.Module):
    def __init__(self, channels, width):
        super().__init__()

        def block(ins, outs):
            return nn.Sequential(
                nn.Conv2d(ins, outs, 3, padding=1), nn.ReLU(), nn.Conv2d(outs, outs, 3, padding=1), nn.ReLU()
            )

        self.down = nn.ModuleList([block(channels, width), block(width, 2 * width)])
        self.bottom = block(2 * width, 4 * width)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in (2 * width, width))
        self.up = nn.ModuleList(block(2 * each, each) for each in (2 * width, width))
        self.last = nn.Conv2d(width, 1, 1)

    def forward(self, input):
        x, skips = input, []
        for block in self.down:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], 1))
        return self.last(x)


def case(name, module, shape, small):
    """Exporting takes seconds, so a small case has only PyTorch to agree with."""
    inputs = {"input": torch.randn((1, shape[1], 8, 8) if small else shape)}
    module.eval().requires_grad_(False)
    peers = {"PyTorch": lambda: module(inputs["input"])}
    if not small:
        with tempfile.TemporaryDirectory() as folder:
            path = runtimes.exported(module, inputs, f"{folder}/net.onnx")
            peers["ONNX Runtime"] = runtimes.onnx_runtime(path, inputs)
    ours = models.runner(scheduler.from_torch(module, inputs), inputs)
    return Case(f"{name} of {'x'.join(map(str, shape))}", ours, peers, inputs["input"].nbytes)


def test_pooling(hold, measure, small):
    pools = {"2x2": nn.MaxPool2d(2), "3x3 stride 2": nn.MaxPool2d(3, 2, 1), "3x3": nn.MaxPool2d(3, 1, 1)}
    shapes = [(1, 3, 512, 512), (1, 16, 128, 128), (8, 64, 56, 56)]
    cases = (case(*pool, shape, small) for pool in pools.items() for shape in shapes[: 1 if small else None])
    hold(POOLING, lambda: ratios_of(measure(POOLING.title, cases, "copy")))


def test_u_net(hold, measure, small):
    torch.manual_seed(0)
    sizes = [(16, (1, 1, 128, 128)), (8, (1, 3, 256, 256)), (16, (4, 3, 96, 96))][: 1 if small else None]
    cases = (case(f"width {width}", UNet(shape[1], width), shape, small) for width, shape in sizes)
    hold(U_NET, lambda: ratios_of(measure(U_NET.title, cases, "copy")))
