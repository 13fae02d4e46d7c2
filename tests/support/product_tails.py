"""A product with a tail that is put on by hand, so that no pass decides, checked against float64 NumPy."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

import pykernels as pk
import scheduler
from scheduler.ir.op import Tail
from tests.support import convolutions
from tests.support.arrays import assert_close, by_contract, random_values, wide

CHANNELS_LAST = (0, 2, 3, 1)


def gelu_slope(z):
    return ndtr(z) + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.numpy()


def add_tail(p, tail, inputs, channels, residual_factor=0):
    """To the last command. It gives the sums."""
    sums = [p.buffer(channels, "float32") for _ in range(2 * bool(tail.sums))]
    product = p._editor.commands[-1]
    p._editor.commands[-1] = replace(
        product,
        inputs=(*product.inputs, *inputs),
        other_outs=tuple(sums),
        tail=tail,
        residual_factor=residual_factor,
    )
    return sums


def run(
    op,
    operands,
    tail,
    *,
    old,
    z=None,
    x=None,
    mean=None,
    bias=None,
    residual=0,
    order=None,
    device="cuda",
    **options,
):
    """It gives out, the sums and the plan. With a `residual` factor, `old` is the residual."""
    p, given = scheduler.Program(), {}

    def view_of(array, order=None):
        order = order or (CHANNELS_LAST if array.ndim == 4 else tuple(range(array.ndim)))
        stored = np.ascontiguousarray(array.transpose(order))
        given[name := str(len(given))] = stored if device == "cpu" else pk.to_device(stored)
        return p.input(name, stored.shape, stored.dtype).transpose(tuple(np.argsort(order)))

    order = order or (CHANNELS_LAST if old.ndim == 4 else tuple(range(old.ndim)))
    stored = p.state("out", (np.full_like(old, np.nan) if residual else old).transpose(order).copy())
    later = [view_of(each, order) for each in [z][: bool(tail.gradient_of)]]
    later += [view_of(x, order), view_of(mean)] if tail.sums == "centred" else []
    later += [view_of(old, order)] if residual else []
    options |= {} if bias is None else {"bias": view_of(bias)}
    getattr(p, op)(*map(view_of, operands), stored.transpose(tuple(np.argsort(order))), **options)
    for number, view in enumerate(add_tail(p, tail, later, old.shape[-1 if op == "matmul" else 1], residual)):
        p.output(str(number), view)
    plan = scheduler.compile(p, device, optimize=False, disable="layout")
    sums = [on_host(each) for each in scheduler.run(plan, given).values()]
    return on_host(plan.state["out"]).transpose(np.argsort(order)), sums, plan


def check_sums(sums, out, axis, x=None, mean=None):
    """They are of out as it is stored."""
    out = np.moveaxis(wide(out), axis, -1).reshape(-1, out.shape[axis])
    if x is None:
        np.testing.assert_allclose(sums[0], out.mean(0), rtol=2e-7, atol=1e-6 * out.std(0).max())
        np.testing.assert_allclose(sums[1], out.var(0), rtol=2e-5)
        return
    for actual, terms in zip(
        sums, (out, out * (np.moveaxis(wide(x), axis, -1).reshape(out.shape) - mean)), strict=True
    ):
        np.testing.assert_allclose(actual, terms.sum(0), rtol=0, atol=1e-6 * np.abs(terms).sum(0).max())


def check(rng, op, operands, product, terms, tail, *, has_bias=False, order=None, slack=1, **options):
    """`options` are those of `run`. It gives the plan."""
    dtype, axis = operands[0].dtype, -1 if op == "matmul" else 1
    old, z, x = (random_values(rng, product.shape, dtype) for _ in range(3))
    z[rng.random(z.shape) < 0.1] = 0
    mean, bias = (random_values(rng, product.shape[axis], each) for each in ("float32", dtype))
    beta = options.get("beta") or options.get("residual", 0)
    expected = by_contract(
        product,
        old,
        options.get("alpha", 1),
        beta,
        wide(bias).reshape(-1, *[1] * (2 * (axis == 1))) if has_bias else 0,
        options.get("activation"),
    )
    expected *= {"": 1, "relu": z > 0, "gelu": gelu_slope(wide(z))}[tail.gradient_of]
    arrays = {"old": old if beta else np.full_like(old, np.nan), "z": z, "x": x, "mean": mean}
    out, sums, plan = run(
        op, operands, tail, bias=bias if has_bias else None, order=order, **arrays, **options
    )
    assert_close(out, expected, slack * (terms + 32))
    if tail.sums:
        check_sums(sums, out, axis, x if tail.sums == "centred" else None, mean)
    return plan


def check_matmul(rng, dtype, shape, tail, **options):
    *batch, m, k, n = shape
    a, b = random_values(rng, (*batch, m, k), dtype), random_values(rng, (*batch, k, n), dtype)
    return check(rng, "matmul", (a, b), wide(a) @ wide(b), k, Tail(*tail), **options)


def check_convolution(rng, dtype, x_shape, w_shape, geometry, tail, *, is_backward, **options):
    x, w = random_values(rng, x_shape, dtype), random_values(rng, w_shape, dtype)
    y, terms = convolutions.forward(x, w, **geometry), w.size // min(w_shape[:2])
    if not is_backward:
        return check(rng, "conv2d", (x, w), y, terms, Tail(*tail), **geometry, **options)
    dy = random_values(rng, y.shape, dtype)
    dx = convolutions.backward_data(dy, w, x_shape, **geometry)
    return check(rng, "conv2d_backward_data", (dy, w), dx, terms, Tail(*tail), **geometry, **options)
