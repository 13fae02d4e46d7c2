import numpy as np
import pytest
import torch
from torch.nn import functional

import scheduler
from scheduler.ir import emit, emit_all
from scheduler.ir.op import Tail
from tests.support import networks, product_tails
from tests.support.arrays import epsilon, pick
from tests.support.plans import normal, ops, program_with


def tails(plan):
    return [tuple(filter(None, command.tail)) for command in plan.commands if command.tail]


class Layer:
    """A random product and what follows it, with the channels last in every array."""

    def __init__(self, rng):
        self.rng, self.p, self.inputs = rng, scheduler.Program(), {}
        self.dtype = np.dtype(pick(rng, "float32", "bfloat16", "bfloat16", "float16"))
        self.kind = pick(rng, "matmul", "forward", "data")
        self.channels, self.depth = pick(rng, 3, 16, 24, 64, 64, 72, 136), pick(rng, 8, 24, 64)

    def input(self, *shape, dtype=None, scale=1):
        name, array = f"in{len(self.inputs)}", self.rng.standard_normal(shape) * scale
        self.inputs[name] = array.astype(dtype or self.dtype)
        view, tensor = self.p.input(name, shape, dtype or self.dtype), self.inputs[name].astype(np.float64)
        order = (0, 3, 1, 2) if len(shape) == 4 else range(len(shape))
        return view.transpose(*order), torch.from_numpy(tensor).permute(*order)

    def like(self, view, **options):
        return self.input(*channels_last(view).shape, **options)

    def product(self):
        rng, channels, depth = self.rng, self.channels, self.depth
        if self.kind == "matmul":
            a, b = (
                self.input(*pick(rng, [197], [2, 150], [64]), depth),
                self.input(depth, channels, scale=0.2),
            )
            return a[0] @ b[0], a[1] @ b[1]
        taps, stride, side = pick(rng, 1, 3), pick(rng, 1, 1, 2), pick(rng, 7, 12)
        geometry = {"stride": stride, "padding": taps // 2}
        if self.kind == "forward":
            x, w = self.input(3, side, side, depth), self.input(channels, taps, taps, depth, scale=0.1)
            return self.p.conv2d(x[0], w[0], **geometry), functional.conv2d(x[1], w[1], **geometry)
        shape, small = (3, channels, side, side), -(-side // stride)
        dy, w = self.input(3, small, small, depth), self.input(depth, taps, taps, channels, scale=0.1)
        return (
            self.p.conv2d_backward_data(dy[0], w[0], input_shape=shape, **geometry),
            torch.nn.grad.conv2d_input(shape, w[1], dy[1], **geometry),
        )


def channels_last(view):
    return view.transpose(0, 2, 3, 1) if view.ndim == 4 else view


def test_random_tails(backend):
    taken = []
    for rng in backend.generators(48):
        layer = Layer(rng)
        p, (y, expected) = layer.p, layer.product()
        if addend := pick(rng, None, "residual", "onto"):
            old, values = layer.like(y)
            y, expected = (
                y + (old if addend == "residual" else old * old),
                expected + values ** (1 + (addend == "onto")),
            )
        largest = expected.abs().max().item()
        if activation := pick(rng, "", "relu", "relu", "gelu"):
            z, values = layer.like(y)
            y, values = emit(f"{activation}_backward", y, z), values.requires_grad_()
            (expected,) = torch.autograd.grad(getattr(functional, activation)(values), values, expected)
        p.output("y", channels_last(y))
        axes = (0, 2, 3) if y.ndim == 4 else tuple(range(y.ndim - 1))
        if sums := pick(rng, "moments", "centred", *[""] * bool(activation)):
            results = emit_all("moments", y.astype("float32"), axis=axes)
            if sums == "centred":
                (x, x_values), (mean, mean_values) = layer.like(y), layer.like(results[0], dtype="float32")
                results = emit_all("centred_sums", x.astype("float32"), y.astype("float32"), mean)
            for number, result in enumerate(results):
                p.output(f"sums{number}", result.reshape(-1))

        plan = backend.compile(p)
        taken += tails(plan)
        actual = scheduler.run(plan, layer.inputs)
        stored = torch.from_numpy(np.asarray(actual["y"]).astype(np.float64))
        stored = stored.permute(0, 3, 1, 2) if y.ndim == 4 else stored
        np.testing.assert_allclose(stored, expected, atol=max(3 * epsilon(layer.dtype), 1e-5) * largest)
        if sums:
            terms = (stored, stored * (x_values - mean_values)) if sums == "centred" else ()
            wanted = [each.sum(axes) for each in terms] or (stored.mean(axes), stored.var(axes, correction=0))
            for number, values in enumerate(wanted):
                bound = 1e-6 * terms[number].abs().sum(axes).max() if terms else 1e-5
                np.testing.assert_allclose(actual[f"sums{number}"], values, rtol=1e-5, atol=float(bound))
    assert len(taken) >= backend.share(16)
    assert {part for tail in taken for part in tail} == {"relu", "gelu", "moments", "centred"}


def with_moments(bias, dtype="float32"):
    inputs = {"a": normal(700, 32), "b": normal(32, 64), "bias": bias}
    inputs = {name: array.astype(dtype) for name, array in inputs.items()}
    p, a, b, bias = program_with(**inputs)
    p.output("y", y := p.matmul(a, b, bias=bias))
    for name, result in zip(
        ("mean", "variance"), emit_all("moments", y.astype("float32"), axis=(0,)), strict=True
    ):
        p.output(name, result[0])
    return p, inputs


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e6), ("float16", 3000)])
def test_a_variance_survives_a_large_mean_and_a_nan_keeps_to_its_channel(device, dtype, offset):
    bias = np.full(64, offset, float)
    bias[[3, 40]] = np.nan, np.inf
    p, inputs = with_moments(bias, dtype)
    plan = device.compile(p)
    results = scheduler.run(plan, inputs)
    y = np.asarray(results["y"]).astype(np.float64)
    assert tails(plan) == [("moments",)]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(results["mean"], y.mean(0), rtol=1e-6)
        np.testing.assert_allclose(results["variance"], y.var(0), rtol=1e-4)


def gated(donate=()):
    inputs = {name: normal(64, 64, seed=seed).astype(np.float32) for seed, name in enumerate("abz")}
    return *program_with(donate, **inputs), inputs


def check_against_plain(p, inputs):
    plans = [scheduler.compile(p, optimize=optimize) for optimize in (True, False)]
    ours, plain = (scheduler.run(plan, {name: a.copy() for name, a in inputs.items()}) for plan in plans)
    for name in plain:
        np.testing.assert_allclose(ours[name], plain[name], rtol=1e-4, atol=1e-4)
    return plans[0]


def test_a_product_that_is_needed_as_it_is_keeps_apart():
    p, a, b, z, inputs = gated()
    p.output("y", y := a @ b)
    p.output("gated", p.relu_backward(y, z))
    plan = check_against_plain(p, inputs)
    assert ops(plan) == ["matmul", "relu_backward"]
    assert "is needed as it is" in plan.explain()


def test_the_product_waits_for_an_operand_of_its_tail():
    p, a, b, z, inputs = gated()
    y = a @ b
    p.output("z", z := z @ z)
    p.output("gated", p.relu_backward(y, z))
    assert tails(check_against_plain(p, inputs)) == [("relu",)]


def test_it_does_not_wait_if_its_own_operand_is_overwritten():
    p, a, b, z, inputs = gated(donate="a")
    y = a @ b
    a[...] = np.sort(z)
    p.output("gated", p.relu_backward(y, a))
    p.output("a2", a @ a)
    assert "relu_backward" in ops(check_against_plain(p, inputs))


def test_sums_that_are_not_by_channel_keep_apart():
    p, a, b, _, inputs = gated()
    p.output("variance", emit_all("moments", a @ b, axis=(1,))[1])
    plan = check_against_plain(p, inputs)
    assert ops(plan) == ["matmul", "moments"]
    assert "not one for each channel" in plan.explain()


def test_a_resnet_trains_with_its_tails(device):
    torch.manual_seed(0)
    net = networks.used(networks.classifier(networks.resnet((2, 1), 16)), torch.float32)
    batches = [networks.batch((4, 3, 64, 64), torch.float32)]
    plan = networks.check_training(device, net, batches, tolerance=2e-3)
    assert {("moments",), ("relu", "centred")} <= set(tails(plan))


@pytest.mark.parametrize("filters", [16, 64, 96])
def test_an_unusual_first_pixel_costs_the_variance_few_digits(filters):
    x, w = np.ones((1, 64, 56, 56), np.float32), normal(filters, 64, 1, 1).astype(np.float32)
    x[:, :, 0, 0] = 0
    old = np.zeros((1, filters, 56, 56), np.float32)
    out, (_, variance), _ = product_tails.run("conv2d", (x, w), Tail(sums="moments"), old=old, device="cpu")
    np.testing.assert_allclose(variance, out.astype(np.float64).var((0, 2, 3)), rtol=3e-4)
