"""The ops that are made of others, against PyTorch in float64: results and gradients."""

# ruff: noqa: B023
# Each function is called in the round that makes it.

import numpy as np
import pytest
import torch
from torch.nn import functional

import scheduler
from scheduler.ops import composed
from tests.support.arrays import generators, pick
from tests.support.gradients import check_with_gradients
from tests.support.plans import normal, ops, program_with


def share(device, count):
    return generators(count if device.device == "cpu" else 2)


def random_einsum(rng):
    sizes = {letter: pick(rng, 1, 2, 3, 4) for letter in "abcdE"}
    batch, terms, shapes = pick(rng, (), (), (2,), (3, 2)), [], []
    for _ in range(rng.integers(1, 5)):
        letters = "".join(rng.choice(list(sizes), rng.integers(4)))
        own = tuple(pick(rng, size, size, 1) for size in batch[rng.integers(len(batch) + 1) :])
        cut, shape = rng.integers(len(letters) + 1), [sizes[letter] for letter in letters]
        terms.append(letters[:cut] + "..." * bool(batch) + letters[cut:])
        shapes.append((*shape[:cut], *own, *shape[cut:]))
    used = rng.permutation(sorted(set("".join(terms)) - {"."}))
    output = "".join(used[: rng.integers(len(used) + 1)]) + "..." * bool(batch)
    return ",".join(terms) + pick(rng, "", f"->{output}", f"->{output}"), shapes


def test_einsum(device):
    for rng in share(device, 60):
        subscripts, shapes = random_einsum(rng)
        check_with_gradients(
            lambda *views: composed.einsum(subscripts, *views),
            lambda *tensors: torch.einsum(subscripts, *tensors),
            [rng.standard_normal(shape) for shape in shapes],
            device.device,
        )


def test_einsum_multiplies_by_the_vector_first_and_copies_nothing():
    p, a, b, v = program_with(a=normal(30, 40), b=normal(40, 20), v=normal(20))
    p.output("y", composed.einsum("ij,jk,k", a, b, v))
    assert [(c.op, c.out.size) for c in scheduler.compile(p).commands] == [("matmul", 40), ("matmul", 30)]
    p, q, k = program_with(q=normal(2, 5, 3, 4), k=normal(2, 6, 3, 4))
    p.output("y", composed.einsum("bqhd,bkhd->bhqk", q, k))
    assert ops(scheduler.compile(p)) == ["matmul"]


def test_padding(device):
    modes = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}
    for rng in share(device, 16):
        mode = pick(rng, *modes)
        left, right, top, bottom = map(int, rng.integers(-(mode != "wrap"), 4, 4))
        value = 1.5 * (mode == "constant")
        check_with_gradients(
            lambda x: composed.pad(x, [(0, 0), (top, bottom), (left, right)], mode, value),
            lambda x: functional.pad(x, (left, right, top, bottom), modes[mode], value),
            [normal(2, 4, 5)],
            device.device,
        )


def test_resizing(device):
    names = {"linear": ["linear", "bilinear", "trilinear"], "cubic": [None, "bicubic"]}
    for rng in share(device, 60):
        mode = pick(rng, "nearest", "nearest-exact", "linear", "cubic")
        rank = 2 if mode == "cubic" else rng.integers(1, 4)
        x = rng.standard_normal((1, 2, *rng.integers(2, 8, rank)))
        scales = pick(rng, None, [pick(rng, 0.6, 1.0, 1.7, 2.0, 3.0) for _ in range(rank)])
        sizes = [int(n) for n in (x.shape[2:] * np.array(scales) if scales else rng.integers(1, 12, rank))]
        corners = pick(rng, False, True) if mode in names else None
        name = names[mode][rank - 1] if mode in names else mode
        check_with_gradients(
            lambda x: composed.resize(x, sizes, mode, bool(corners), scales),
            lambda x: functional.interpolate(x, None if scales else sizes, scales, name, corners),
            [x],
            device.device,
        )


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_convolutions_of_volumes(device, name):
    for rng in share(device, 12):
        stride, padding, dilation, taps = (rng.integers(low, 3, 3).tolist() for low in (1, 0, 1, 1))
        groups, taps[0] = pick(rng, 1, 2), pick(rng, 1, 2, 3)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        x, w = normal(pick(rng, 1, 2), 2 * groups, 5, 5, 6), normal(3 * groups, 2, *taps)
        if name == "conv_transpose3d":
            w = normal(2 * groups, 3, *taps)
            options["output_padding"] = rng.integers(np.maximum(stride, dilation)).tolist()
        check_with_gradients(
            lambda *views: getattr(composed, name)(*views, **options),
            lambda *tensors: getattr(functional, name)(*tensors, **options),
            [x, w, normal(3 * groups)][: pick(rng, 2, 3)],
            device.device,
        )


@pytest.mark.parametrize("biases", [0, 2])
@pytest.mark.parametrize(
    ("gates", "ours", "theirs"),
    [
        (1, composed.rnn_cell, torch.rnn_tanh_cell),
        (1, lambda *views: composed.rnn_cell(*views, activation="relu"), torch.rnn_relu_cell),
        (3, composed.gru_cell, torch.gru_cell),
        (
            4,
            lambda x, h, *weights: composed.concatenate(composed.lstm_cell(x, h, h * h, *weights)),
            lambda x, h, *weights: torch.cat(torch.lstm_cell(x, (h, h * h), *weights)),
        ),
    ],
)
def test_recurrent_cells(gates, ours, theirs, biases):
    weights = [normal(gates * 4, 3), normal(gates * 4, 4), *normal(biases, gates * 4)]
    check_with_gradients(ours, theirs, [normal(2, 3), normal(2, 4), *weights])


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (lambda p, x: p.gelu(x), functional.gelu, [(2, 5)]),
        (lambda p, x: p.softmax(x, out=p.buffer(x.shape, x.dtype)), lambda x: x.softmax(-1), [(2, 5)]),
        (lambda p, x: p.layer_norm(x), lambda x: functional.layer_norm(x, [5]), [(2, 5)]),
        (
            lambda p, x, w: p.layer_norm(x, w, w * w, epsilon=0.1, out=p.buffer(x.shape, x.dtype)),
            lambda x, w: functional.layer_norm(x, [5], w, w * w, 0.1),
            [(2, 5), (5,)],
        ),
        (lambda p, x, w: p.rms_norm(x, w), lambda x, w: functional.rms_norm(x, [5], w, 1e-5), [(2, 5), (5,)]),
        (lambda p, x: p.top_k(x, 2)[0], lambda x: x.topk(2)[0], [(2, 5)]),
        (
            lambda p, x: np.take_along_axis(x, p.top_k(x, 2, 0, largest=False)[1], 0),
            lambda x: x.topk(2, 0, False)[0],
            [(4, 5)],
        ),
        (
            lambda p, x, w: p.conv3d(x, w, bias=[1, 2], padding=1),
            lambda x, w: functional.conv3d(x, w, torch.tensor([1, 2]).double(), padding=1),
            [(1, 2, 3, 4, 5), (2, 2, 3, 3, 3)],
        ),
        (
            lambda p, x: p.resize(x, (3, 7), "linear", align_corners=True),
            lambda x: functional.interpolate(x, (3, 7), mode="bilinear", align_corners=True),
            [(1, 2, 4, 5)],
        ),
        (scheduler.Program.rnn_cell, torch.rnn_tanh_cell, [(2, 3), (2, 4), (4, 3), (4, 4)]),
        (scheduler.Program.gru_cell, torch.gru_cell, [(2, 3), (2, 4), (12, 3), (12, 4), (12,), (12,)]),
        (
            lambda p, x, h, *weights: p.lstm_cell(x, h, -h, *weights)[0],
            lambda x, h, *weights: torch.lstm_cell(x, (h, -h), *weights)[0],
            [(2, 3), (2, 4), (16, 3), (16, 4)],
        ),
    ],
)
def test_the_layers_of_a_program(ours, theirs, shapes):
    arrays = [normal(*shape, seed=number) for number, shape in enumerate(shapes)]
    check_with_gradients(lambda *views: ours(views[0].program, *views), theirs, arrays)


def test_a_16_bit_convolution_of_volumes_is_rounded_once_and_takes_its_name():
    inputs = {"x": normal(1, 4, 6, 4, 4).astype("float16"), "w": normal(3, 4, 5, 3, 3).astype("float16")}
    p, x, w = program_with(**inputs)
    p.output("y", p.conv3d(x, w, bias=[1, 2, 3], padding=1, name="volume"))
    plan = scheduler.compile(p)
    expected = functional.conv3d(
        *(torch.tensor(each).double() for each in (*inputs.values(), [1, 2, 3])), padding=1
    )
    np.testing.assert_allclose(scheduler.run(plan, inputs)["y"], expected, rtol=2**-11, atol=1e-4)
    assert {command.name for command in plan.commands if command.op == "conv2d"} == {"volume"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p, x: p.top_k(x, 4), "k is 4, but axis 1 of x has 3"),
        (lambda p, x: p.conv3d(x, x), "five dimensions"),
        (lambda p, x: p.conv3d(x[None, None, None], x.T[None, None, None]), "leaves no result"),
        (lambda p, x: p.resize(x, (1, 2, 3)), "cannot be resized"),
        (lambda p, x: p.resize(x, 2, "bilinear"), "must be one of nearest"),
        (lambda p, x: p.resize(x, 1, out=p.buffer(x.shape, x.dtype)), r"out is \(2, 3\)"),
        (lambda p, x: p.gru_cell(x, x, x, x), r"w_ih is \(2, 3\), but must be \(9, 3\)"),
    ],
)
def test_bad_layers_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build(*program_with(x=normal(2, 3)))
