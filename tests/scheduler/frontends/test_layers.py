"""Each op that can be imported, against PyTorch in float64: its result, and its gradients through a step."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import scheduler
from scheduler.frontends.aten import DECOMPOSITIONS, RULES
from tests.support.networks import Function, check_training, used

IMAGES, FRAMES, ROWS = (2, 4, 7, 6), (2, 4, 9), (3, 4)
LABELS = torch.tensor([2, -100, 0])
WEIGHTS = torch.tensor([0.5, 2, 1, 3], dtype=torch.float64)


def in_a_view(x):
    y = x * 2
    part = y[:, 1:3]
    part.mul_(part.sigmoid())
    y[0] = 3
    y[1, :2] += x[2, 2:]
    y.narrow(1, 2, 2).sub_(x[:, :2])
    return y + part.sum()


def under_a_view(x):
    y = x * 2
    before, copied = y.t(), y.clone()
    y.relu_()
    copied.zero_()
    return before.t() * x + copied


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(1, keepdim=True).add_(1)
    return x / scale + x.detach() * x


def with_strides_changed(x):
    y = x[:, :3] * 2
    first = y[0]
    return y.t_().unsqueeze_(0) * first


def returned_as_it_is(x):
    with torch.no_grad():
        y = F.dropout(F.dropout(x.to(x.dtype), training=False), 0.0)
    with torch.autocast("cpu", enabled=False):
        return y * x


def with_nan(x):
    return torch.where(MASK, x.detach().relu() / x.detach().relu(), x.relu())


# Each is a list of layers, and the shape that they all take.
CASES = {
    "activations": (
        [nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.5, 1), nn.Hardsigmoid(), nn.Hardswish(), nn.SiLU(), nn.Tanh()],
        ROWS,
    ),
    "more activations": (
        [
            nn.Sigmoid(),
            nn.GELU(),
            nn.GELU("tanh"),
            nn.LeakyReLU(0.2),
            nn.ELU(0.7),
            nn.PReLU(4),
            nn.PReLU(),
            F.relu6,
        ],
        FRAMES,
    ),
    "arithmetic": (
        [
            lambda x: torch.add(x, x[0], alpha=2) - torch.sub(x, 3, alpha=2) * (1 - x) / (x.square() + 1),
            lambda x: (-x).exp() + (x**2 + 1).log() + (x**4 + 1).sqrt() + (x * x + 1).rsqrt() + x**3,
            lambda x: x.sin() * (2 * x).cos(),
            lambda x: 2 / (x.abs() + 1) + (x.abs() + 1) ** -0.5 + x * LABELS[:, None],
            lambda x: x.clamp(-1, 1) + x.clamp(min=0) + x.clamp_max(0.5) + x.relu().clamp_min(0),
            lambda x: torch.where(MASK, x, 2 * x) + x.masked_fill(MASK, 2) + torch.where(MASK, x, 1),
        ],
        ROWS,
    ),
    "writes in place": ([in_a_view, under_a_view, without_gradient, lambda x: x.mul_(2).add_(1)], ROWS),
    "views of the same tensor": ([with_strides_changed, returned_as_it_is], ROWS),
    "comparisons": (
        [
            lambda x: (
                x * (x > 0)
                + x * (x.relu() >= 0)
                + x * (x.relu() <= x[0].relu())
                + x * (x < 1) * (x.relu() != 0)
            ),
            lambda x: x.masked_fill(
                ~(torch.arange(4) < CLASSES[:, None]) & (x > -1) | (CLASSES == 1)[:, None], 0
            ),
            lambda x: x * (with_nan(x) >= 0) + 2 * x * (with_nan(x) != 1) + with_nan(x).argmax(1, True),
            lambda x: (
                x.relu().maximum(x[0].relu()) + torch.min(x, x.flip(0)) + x.amin(0) + x.min() + x.argmin()
            ),
            lambda x: sum(x.relu().max(1)) + sum(x.min(-1, True)) * x.relu().min(0)[0][:3],
        ],
        ROWS,
    ),
    "other layers": (
        [
            *(nn.Softplus(2, 3), nn.Mish(), nn.GLU(1), nn.Upsample(scale_factor=(2, 3))),
            nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 2)),
            lambda x: x.relu() ** 1.5 + torch.addcmul(x, x, x[0], value=2) + x.lerp(x[1], 0.3),
            lambda x: x.movedim(1, -1).index_select(-2, CLASSES) * F.one_hot(x[0, :, :3, 0].argmax(0), 4),
            lambda x: sum(torch.std_mean(x, 2)) + sum(torch.var_mean(x, 2, keepdim=True))[:, :, 0],
        ],
        IMAGES,
    ),
    "views": (
        [
            lambda x: (
                x.permute(2, 0, 1).reshape(9, -1).t().contiguous().view(2, 4, 9).mT.unsqueeze(1).squeeze(1)
            ),
            lambda x: x[:, ::2, -4:].transpose(0, -1).flatten(1).unflatten(0, (2, 2)),
            lambda x: x.narrow(2, -5, 3).flip(0, 2).select(1, -1).T,
            lambda x: x[:, :1].expand(3, -1, 4, -1) * x + x[0, 0].repeat(2, 4, 1) + x[:1].expand_as(x),
            lambda x: torch.cat([*x.chunk(2, -1)[::-1], *x.split([2, 7], 2), x.split(4, 2)[2]], -1),
            lambda x: torch.stack(x.unbind(1)[1:], -1).to(x).type_as(x),
            lambda x: (
                x + torch.ones_like(x) + x.new_zeros(9) + torch.full((9,), 2.5) + torch.arange(1, 19, 2)
            ),
        ],
        FRAMES,
    ),
    "padding": (
        [
            nn.ZeroPad2d((1, 0, 2, -1)),
            nn.ConstantPad2d(1, 0.5),
            nn.ReflectionPad2d((2, 1, 0, 3)),
            nn.ReplicationPad2d((2, 0, 1, 1)),
            nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
        ],
        IMAGES,
    ),
    "products": (
        [
            nn.Linear(4, 5),
            nn.Linear(4, 2, bias=False),
            lambda x: torch.addmm(x[:, 0], x, x.t(), beta=2, alpha=3) + x.mm(x.t()) + x @ x[0],
            lambda x: torch.bmm(x[None], x.t()[None]),
        ],
        ROWS,
    ),
    "convolutions": (
        [
            nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2),
            nn.Conv2d(4, 3, (2, 4), padding="same"),
            nn.Conv2d(4, 3, 3, padding="valid"),
            nn.Sequential(Function(lambda m, x: x[0]), nn.Conv2d(4, 3, 3)),
            nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        ],
        IMAGES,
    ),
    "convolutions of frames": (
        [
            nn.Conv1d(4, 6, 3, 2, 2, 2, 2),
            nn.Conv1d(4, 3, 2, padding="same", dilation=3),
            nn.ConvTranspose1d(4, 2, 3, 2),
        ],
        FRAMES,
    ),
    "norms": (
        [
            nn.BatchNorm2d(4, momentum=0.3),
            nn.BatchNorm2d(4).eval(),
            nn.BatchNorm2d(4, affine=False, track_running_stats=False),
            nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
            nn.GroupNorm(2, 4),
            nn.LayerNorm((7, 6)),
            lambda x: F.normalize(x, dim=1),
        ],
        IMAGES,
    ),
    "pools": (
        [
            nn.MaxPool2d(3, 2, 1),
            nn.MaxPool2d((2, 3), dilation=(2, 1), ceil_mode=True),
            nn.AvgPool2d(2),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.AvgPool2d(2, 3, ceil_mode=True, divisor_override=3),
            *map(nn.AdaptiveAvgPool2d, (1, (7, 3), (3, 4), (9, None))),
            nn.AdaptiveMaxPool2d((1, 2)),
        ],
        IMAGES,
    ),
    "pools of frames": (
        [nn.MaxPool1d(2), nn.AvgPool1d(4, 2, 1, True), nn.AdaptiveAvgPool1d(2), nn.AdaptiveMaxPool1d(3)],
        FRAMES,
    ),
    "statistics": (
        [
            lambda x: x.sum((0, -1)) + x.sum() + x.mean() + x.mean(0, keepdim=True)[..., 0] + x.max(),
            lambda x: x.var(2) + x.std(-1, unbiased=False) + x.var(2, correction=2) + x.var(False) + x.std(),
            lambda x: (x * 0).std(1, keepdim=True) + x.softmax(1) + x.log_softmax(0),
        ],
        FRAMES,
    ),
    "class losses": (
        [
            lambda x: F.cross_entropy(x, LABELS),
            lambda x: F.cross_entropy(x, LABELS, WEIGHTS, label_smoothing=0.2),
            lambda x: F.cross_entropy(x, CLASSES, ignore_index=2, reduction="none", label_smoothing=0.1),
            lambda x: F.cross_entropy(x, x.flip(0).softmax(1), WEIGHTS, label_smoothing=0.1),
            lambda x: F.nll_loss(x, LABELS, reduction="sum"),
            lambda x: F.cross_entropy(x.t()[None], LABELS[None]),
            lambda x: F.cross_entropy(x[0], LABELS[0]),
        ],
        ROWS,
    ),
    "other losses": (
        [
            lambda x: F.mse_loss(x, x.flip(0)) + F.l1_loss(x, x.flip(1), reduction="sum"),
            lambda x: F.binary_cross_entropy_with_logits(
                30 * x, x.flip(0).sigmoid(), WEIGHTS, pos_weight=WEIGHTS
            ),
            lambda x: F.embedding(CLASSES, x, padding_idx=1) + F.embedding(CLASSES, x),
            nn.Sequential(nn.Dropout(), nn.Dropout1d()).eval(),
        ],
        ROWS,
    ),
}
MASK, CLASSES = torch.tensor([True, False, False, True]), torch.tensor([2, 1, 0])


def all_at_once(m, x):
    return [layer(x * m.scale + m.shift) for layer in m.layers]


def weighted_total(m, x):
    return sum((y * torch.arange(y.numel()).reshape(y.shape) / y.numel()).tanh().sum() for y in m.all(x))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(device, name):
    torch.manual_seed(0)
    given, shape = CASES[name]
    layers = [each if isinstance(each, nn.Module) else Function(lambda m, x, f=each: f(x)) for each in given]
    parameters = {"scale": nn.Parameter(2 * torch.randn(shape)), "shift": nn.Parameter(torch.randn(shape))}
    module = used(Function(all_at_once, layers=nn.ModuleList(layers), **parameters))
    x = torch.randn(shape, dtype=torch.float64)
    results = scheduler.run(device.compile(scheduler.from_torch(module, {"x": x})), {"x": x.numpy()})
    for number, (actual, expected) in enumerate(zip(results.values(), module(x), strict=True)):
        np.testing.assert_allclose(
            actual, expected.detach().numpy(), 1e-10, 1e-10, err_msg=number, strict=True
        )
    check_training(device, Function(weighted_total, all=module), [{"x": x}], tolerance=1e-7)


def test_each_rule_is_for_an_op_that_pytorch_has():
    for name in {*RULES, *DECOMPOSITIONS} - {"getitem", "after", "swish"}:
        library, op, *overload = name.split(".")
        ops = torch.ops.pykernels if library == "pykernels" else torch.ops.aten
        forms = [getattr(ops, op), getattr(ops, f"{op}_", None)]
        assert {*overload} <= {each for form in forms if form for each in form.overloads()}


def imported(device, layer, x, seed=0, **options):
    torch.manual_seed(seed)
    return device.compile(scheduler.from_torch(layer, {"x": x}), **options)


def test_dropout_is_fresh_on_each_run_and_repeats_with_the_seed(device):
    x = {"x": np.ones((20, 8, 5, 25), np.float32)}
    twice = Function(
        lambda m, x: (F.dropout(x, 0.25), F.dropout(x, 0.25), F.dropout2d(x, 0.5), F.dropout(x, 1))
    )
    plan = imported(device, twice, x["x"])
    (first, beside, planes, none), (second, *_) = (scheduler.run(plan, x).values() for _ in range(2))
    assert set(np.unique(first)) == {0, np.float32(4 / 3)}
    assert first.mean() == pytest.approx(1, abs=0.02)
    for other in (beside, second):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.03
    assert (planes == planes[:, :, :1, :1]).all()
    assert planes.mean() == pytest.approx(1, abs=0.3)
    assert not none.any()
    assert np.array_equal(scheduler.run(imported(device, twice, x["x"]), x)["output"], first)
    assert not np.array_equal(scheduler.run(imported(device, twice, x["x"], seed=1), x)["output"], first)


def test_a_gradient_goes_through_the_mask_that_was_drawn(device):
    def dropped(m, x):
        y = F.dropout(x * m.w, 0.5) * x.new_empty(50, 1).bernoulli_(0.8)
        return y.sum(), y

    module, x = Function(dropped, w=nn.Parameter(torch.ones(50, 40))), np.ones((50, 40), np.float32)
    p = scheduler.from_torch(module, {"x": x}, optimizer=torch.optim.SGD(module.parameters(), lr=1))
    plan = device.compile(p)
    y = scheduler.run(plan, {"x": x})["output.1"]
    scheduler.to_torch(plan, module)
    assert (y > 0).mean() == pytest.approx(0.4, abs=0.1)
    np.testing.assert_array_equal(module.w.detach(), 1 - y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_sixteen_bit_module(dtype):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Hardswish(), nn.MaxPool2d(2), nn.Softmax(1)
    )
    x = torch.randn(IMAGES).to(dtype)
    actual = scheduler.run(scheduler.compile(scheduler.from_torch(module.to(dtype), {"x": x})), {"x": x})[
        "output"
    ]
    assert actual.dtype == dtype
    torch.testing.assert_close(
        actual.double(), module.double()(x.double()), rtol=0, atol=2 * torch.finfo(dtype).eps
    )


def masks(m, a, b):
    mask = a > 0
    mask &= b.isfinite()
    mask |= a.isnan()
    return (
        mask,
        mask ^ b.isinf(),
        mask.any(),
        mask.all(0),
        torch.greater(a, b),
        a.not_equal(b),
        a <= b[0],
        a < 1e6,
    )


def extremes(m, a, b):
    return a.min(), a.max(), a.argmin(), a.argmax(), *a.min(0), a.minimum(b), a.maximum(b), a == b, a >= b[-1]


@pytest.mark.parametrize(
    "types",
    [
        *(("int32", "int32"), ("int64", "int32"), ("int8", "int8"), ("int32", "float32")),
        *(("float16", "bfloat16"), ("bfloat16", "float16"), ("float32", "float64"), ("float16", "float32")),
    ],
    ids="-".join,
)
def test_comparisons_of_any_types_are_exactly_pytorchs(types):
    def extreme_values(dtype):
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        values = (
            [0.1, 1.001, 1, limits.max, limits.min]
            if dtype.is_floating_point
            else [3, 1, 1, limits.max, limits.min]
        )
        return torch.tensor(values, dtype=dtype)

    a, b = (extreme_values(getattr(torch, name)) for name in types)
    for body, inputs in (
        (masks, {"a": a, "b": b}),
        (extremes, {"a": a, "b": b.flip(0)}),
        (extremes, {"a": a, "b": b}),
    ):
        found = scheduler.run(scheduler.compile(scheduler.from_torch(Function(body), inputs)), inputs)
        torch.testing.assert_close(tuple(found.values()), body(None, *inputs.values()), rtol=0, atol=0)
