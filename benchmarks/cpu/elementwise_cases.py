"""Work that memory bounds, against PyTorch. A case's work is the bytes that it must read and write."""

import numpy as np
import torch
from torch.nn import functional

import scheduler
from benchmarks.contest import Case

# Rows and their length. The first fits the second-level cache, and the second the third-level one.
IN_CACHE, OUT_OF_CACHE = [(64, 768), (1024, 768)], [(32768, 1024)]
ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype)


def of_one_array(name, shape, ours, theirs, dtype=np.float32):
    """`theirs` takes an `out`, which it ignores where PyTorch has none."""
    x, p = normal(shape, dtype), scheduler.Program()
    p.output("y", ours(p, p.input("x", shape, dtype)))
    plan, inputs, outputs = scheduler.compile(p), {"x": x}, {"y": np.empty_like(x)}
    tensor, out = torch.from_numpy(x), torch.from_numpy(np.empty_like(x))
    return Case(
        f"{name} {shape}",
        lambda: scheduler.run(plan, inputs, outputs=outputs)["y"],
        {"PyTorch": lambda: theirs(tensor, out)},
        2 * x.nbytes,
        tolerance=1e-5,
    )


def gelu(shape):
    return of_one_array("GELU", shape, lambda p, x: p.gelu(x), lambda x, y: torch.ops.aten.gelu.out(x, out=y))


def softmax(shape):
    return of_one_array("softmax", shape, lambda p, x: p.softmax(x), lambda x, y: torch.softmax(x, -1, out=y))


def layer_norm(shape):
    weight, bias = normal((2, shape[-1]))
    tensors = torch.from_numpy(weight), torch.from_numpy(bias)
    return of_one_array(
        "layer norm",
        shape,
        lambda p, x: p.layer_norm(x, weight, bias),
        lambda x, y: functional.layer_norm(x, shape[-1:], *tensors),
    )


def adamw(shape):
    """The importer's update, against PyTorch's fused one."""
    layer, gradient = torch.nn.Linear(shape[1], shape[0], bias=False), normal(shape)
    start, optimizer = (
        layer.weight.detach().clone(),
        torch.optim.AdamW(layer.parameters(), fused=True, **ADAMW),
    )
    loss = torch.nn.Sequential(layer)
    loss.forward = lambda x: layer(x).sum()
    plan = scheduler.compile(scheduler.from_torch(loss, {"x": start[0]}, optimizer=optimizer, part="update"))
    plan.state["gradients"][: gradient.size], layer.weight.grad = gradient.ravel(), torch.from_numpy(gradient)

    def ours():
        scheduler.run(plan)
        return plan.state["0.weight"]

    def theirs():
        optimizer.step()
        return layer.weight.detach()

    return Case(f"AdamW {shape}", ours, {"PyTorch": theirs}, 7 * gradient.nbytes, tolerance=1e-5)


CASES = (gelu, softmax, layer_norm, adamw)


def other_chains(shape):
    softplus, silu = torch.ops.aten.softplus.out, torch.ops.aten.silu.out
    yield of_one_array("softplus", shape, lambda p, x: np.logaddexp(x, 0), lambda x, y: softplus(x, out=y))
    yield of_one_array("SiLU", shape, lambda p, x: x * p.sigmoid(x), lambda x, y: silu(x, out=y))
    for dtype in (np.float32, np.float64):
        for name in ("exp", "sin", "tanh"):
            yield of_one_array(
                f"{name}, {dtype.__name__}",
                shape,
                lambda p, x, name=name: getattr(np, name)(x),
                lambda x, y, name=name: getattr(torch, name)(x, out=y),
                dtype,
            )
        yield of_one_array(
            f"Gaussian window, {dtype.__name__}",
            shape,
            lambda p, x: np.where(abs(x) < 2, np.exp(-0.5 * x**2), 0),
            lambda x, y: torch.where(abs(x) < 2, torch.exp(-0.5 * x**2), 0),
            dtype,
        )
