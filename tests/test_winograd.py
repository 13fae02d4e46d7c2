"""Winograd's algorithm: `engine="winograd"`, and `fast_math`."""

import pickle

import numpy as np
import pytest

import pykernels as pk
import scheduler
from pykernels import _native
from tests.support import backends, convolutions, product_tails
from tests.support.arrays import assert_close, generators, pick, random_values
from tests.support.layers import CHANNELS_LAST, check_layer, random_layer
from tests.support.plans import program_with

SAME = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
SLACK = 12  # The transforms' rounding, in those of the direct kernel's tolerance.


@pytest.fixture(autouse=True)
def two_threads(restore_machine):
    """The cost model's choice depends on how many there are."""
    pk.set_num_threads(2)


@pytest.fixture(params=[2, 4])
def tile(request, monkeypatch):
    """Takes that tile wherever the algorithm applies, even if it does not pay."""
    conv = _native.conv
    monkeypatch.setattr(_native, "conv", lambda *given: conv(*given).with_winograd_tile(request.param))
    return request.param


def layer_of_3x3(rng, channels, filters, groups, batch, side):
    padding = pick(rng, (1, 1), (1, 1), (0, 0), tuple(rng.integers(0, 6, 2)))
    dilation = pick(rng, (1, 1), (1, 1), tuple(rng.integers(1, 5, 2)))
    image = [max(1, 2 * (dilation[i] - padding[i]) + 1) + int(rng.integers(side)) for i in (0, 1)]
    geometry = SAME | {"padding": padding, "dilation": dilation, "groups": groups}
    return (batch, channels * groups, *image), (filters * groups, channels, 3, 3), geometry


def image(rng, *shape):
    return random_values(rng, np.take(shape, CHANNELS_LAST), "float32").transpose(0, 3, 1, 2)


def uses_of_winograd(plan):
    return plan.explain().count("winograd F(")


def test_random_small_layers(cpu, tile):
    for rng in cpu.generators(40):
        channels, filters = (pick(rng, 0, 1, 8, 16, 64, *rng.integers(1, 70, 8)) for _ in range(2))
        layer = layer_of_3x3(rng, channels, filters, pick(rng, 1, 1, 2, 3), pick(rng, 0, *[1, 2] * 5), 11)
        dtype = pick(rng, "float32", "float32", "float32", "float16", "bfloat16")
        check_layer(cpu, rng, *layer, dtype, SLACK, engine="winograd")


def test_random_layers_of_many_blocks(cpu, tile):
    for rng in cpu.generators(4):
        channels, filters, side = pick(rng, (300, 150, 8), (140, 290, 8), (33, 20, 60), (80, 72, 30))
        layer = layer_of_3x3(rng, channels, filters, pick(rng, 1, 1, 2), 2, side)
        check_layer(cpu, rng, *layer, "float32", SLACK, engine="winograd")


def test_other_layers_and_types_take_the_direct_kernel(tile):
    cpu = backends.Cpu()
    for rng in cpu.generators(15):
        check_layer(cpu, rng, *random_layer(rng, 9, 17, 2, 2, 8), "float32", SLACK, engine="winograd")
        check_layer(cpu, rng, *layer_of_3x3(rng, 9, 17, 2, 2, 8), "float64", engine="winograd")
    x, w = (rng.integers(-128, 128, shape, np.int8) for shape in [(2, 32, 9, 9), (32, 32, 3, 3)])
    assert (pk.conv2d(x, w, padding=1, engine="winograd") == convolutions.forward(x, w, **SAME)).all()


@pytest.mark.parametrize("tail", [("", "moments"), ("relu", "centred"), ("gelu", "")])
def test_tails(tile, tail):
    for rng in backends.Cpu().generators(4):
        layer = layer_of_3x3(rng, pick(rng, 20, 72), pick(rng, 20, 136), pick(rng, 1, 2), 2, 24)
        options = {"device": "cpu", "engine": "winograd", "slack": SLACK, "residual": pick(rng, 0, 1)}
        options |= {"is_backward": bool(tail[0]), "has_bias": not tail[0] and pick(rng, False, True)}
        # The CPU rounds a 16-bit result before it multiplies it by the slope, which is exact only for a ReLU.
        dtype = pick(rng, "float32", "float32" if tail[0] == "gelu" else "bfloat16")
        plan = product_tails.check_convolution(rng, dtype, *layer, tail, **options)
        assert uses_of_winograd(plan) == 1


def test_a_nan_spreads_no_further_than_its_tiles(tile):
    rng = np.random.default_rng(0)
    x, w = image(rng, 2, 8, 16, 16), image(rng, 8, 8, 3, 3)
    x[0, 0, 5, 5] = np.nan
    spoiled = np.isnan(pk.conv2d(x, w, padding=1, engine="winograd"))
    assert spoiled[0, :, 4:7, 4:7].all()
    spoiled[0, :, 4:8, 4:8] = False
    assert not spoiled.any()


def test_out_may_be_the_image(tile):
    rng = np.random.default_rng(0)
    x, w = image(rng, 2, 20, 9, 9), image(rng, 20, 20, 3, 3)
    expected = x + convolutions.forward(x, w, **SAME)
    assert_close(pk.conv2d(x, w, x, beta=1, padding=1, engine="winograd"), expected, SLACK * 180)


def test_it_is_chosen_where_it_pays_and_rounds_little_more(cpu):
    rng = np.random.default_rng(0)
    x, w, dy = image(rng, 2, 64, 16, 16), image(rng, 64, 64, 3, 3), image(rng, 2, 64, 16, 16)
    for name, a, b, like in (
        ("forward", x, w, dy),
        ("backward_data", dy, w, x),
        ("backward_filter", dy, x, w),
    ):
        exact = getattr(convolutions, name)(a, b, *[like.shape][: name != "forward"], **SAME)
        kernel = getattr(pk, "conv2d" if name == "forward" else f"conv2d_{name}")
        fast, again, direct = (
            kernel(a, b, np.empty_like(like), padding=1, engine=each)
            for each in ("winograd", "winograd", "auto")
        )
        assert (fast == again).all()
        assert (fast != direct).any()
        assert np.linalg.norm(fast - exact) < 2e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize(("channels", "filters", "groups"), [(3, 8, 1), (1, 64, 1), (1, 1, 64)])
def test_it_is_declined_where_it_would_be_slower(channels, filters, groups):
    rng = np.random.default_rng(0)
    x, w = image(rng, 2, channels * groups, 32, 32), image(rng, filters * groups, channels, 3, 3)
    assert (pk.conv2d(x, w, groups=groups, engine="winograd") == pk.conv2d(x, w, groups=groups)).all()


def test_it_is_declined_where_turning_large_planes_would_cost_more():
    p = scheduler.Program()
    x, w = p.input("x", (1, 32, 512, 512), "float32"), p.input("w", (32, 32, 3, 3), "float32")
    p.output("y", p.conv2d(x, w, padding=1, engine="winograd"))
    assert uses_of_winograd(scheduler.compile(p, disable="layout")) == 0


def test_constant_filters_with_a_residual_are_packed_and_saved_exactly(cpu, tile, tmp_path):
    for rng in cpu.generators(3):
        channels, groups, side = pick(rng, (24, 1, 30), (40, 2, 12), (200, 1, 6))
        width = channels * groups
        x, bias = image(rng, 2, width, side, side), random_values(rng, (width,), "float32")
        w = random_values(rng, (width, channels, 3, 3), "float32")
        p, view = program_with(x=x)
        y = p.conv2d(view, p.constant(w), bias=p.constant(bias), padding=1, groups=groups)
        p.output("y", p.relu(y + view))
        plan = scheduler.compile(p, fast_math=True)
        assert uses_of_winograd(plan) == 1
        assert "is packed" in plan.explain()
        found = scheduler.run(plan, {"x": x})["y"]
        exact = convolutions.forward(x, w, **SAME | {"groups": groups}) + bias[:, None, None] + x
        assert_close(found, np.maximum(exact, 0), SLACK * 9 * channels)

        plan.save(tmp_path / "fast.plan")
        assert w.tobytes() in (tmp_path / "fast.plan").read_bytes()
        assert (scheduler.run(scheduler.load(tmp_path / "fast.plan"), {"x": x})["y"] == found).all()


def two_layers(rng, engines=("auto", "auto")):
    """A program that gives a loss and its gradients, and its inputs."""
    given = {
        "x": image(rng, 2, 64, 16, 16),
        "v": image(rng, 64, 64, 3, 3) / 24,
        "w": image(rng, 64, 64, 3, 3) / 24,
    }
    given = {name: np.ascontiguousarray(array) for name, array in given.items()}
    p, x, v, w = program_with(**given)
    hidden = np.tanh(p.conv2d(x, v, padding=1, engine=engines[0]))
    loss = np.square(p.conv2d(hidden, w, padding=1, engine=engines[1]) + hidden).mean()
    for name, gradient in zip(("dv", "dw"), p.gradients(loss, [v, w]), strict=True):
        p.output(name, gradient)
    return p, given


def assert_same_gradients(plan, other, given):
    found, wanted = scheduler.run(plan, given), scheduler.run(other, given)
    for name in wanted:
        assert np.linalg.norm(found[name] - wanted[name]) < 1e-5 * np.linalg.norm(wanted[name])


@pytest.mark.parametrize(
    ("engines", "fast_math", "uses"),
    [
        (("auto", "auto"), False, 0),
        (("auto", "auto"), True, 5),
        (("auto", "native"), True, 2),
        (("auto", "winograd"), False, 3),
    ],
)
def test_it_is_used_only_where_it_is_allowed(engines, fast_math, uses):
    p, given = two_layers(np.random.default_rng(0), engines)
    plan = scheduler.compile(p, fast_math=fast_math)
    assert uses_of_winograd(plan) == uses_of_winograd(pickle.loads(pickle.dumps(plan))) == uses
    assert ("may use Winograd's algorithm" in plan.explain()) == fast_math
    assert_same_gradients(plan, scheduler.compile(two_layers(np.random.default_rng(0))[0]), given)


def test_a_budget_that_fast_math_cannot_meet_is_met_without_it():
    p, _ = two_layers(np.random.default_rng(0))
    direct, fast = (scheduler.compile(p, fast_math=each).memory.total for each in (False, True))
    assert uses_of_winograd(scheduler.compile(p, fast_math=True, memory_budget=fast)) == 5
    tight = scheduler.compile(p, fast_math=True, memory_budget=direct)
    assert (uses_of_winograd(tight), tight.memory.total) == (0, direct)


def test_bad_options_are_named():
    with pytest.raises(TypeError, match="fast_math is 'no', but must be True or False"):
        scheduler.compile(two_layers(np.random.default_rng(0))[0], fast_math="no")
    with pytest.raises(ValueError, match=r"engine is 'fft', but must be .* or 'winograd'"):
        pk.conv2d(np.ones((1, 1, 3, 3)), np.ones((1, 1, 3, 3)), engine="fft")


def test_pytorchs_front_ends_take_fast_math():
    torch = pytest.importorskip("torch")
    from tests.support import networks

    for rng in generators(1):
        x = torch.from_numpy(image(rng, 2, 64, 16, 16))
        model = networks.Function(lambda m, x: m.conv(x).square().mean(), conv=torch.nn.Conv2d(64, 64, 3))
        loss = model(x)
        wanted = model.conv.weight.detach() - torch.autograd.grad(loss, model.conv.weight)[0]
        with scheduler.record_plans() as plans, torch.no_grad():
            found = torch.compile(model, backend="pykernels", options={"fast_math": True})(x)
        assert sum(map(uses_of_winograd, plans)) == 1
        torch.testing.assert_close(found, loss)
        step = scheduler.TrainStep(model, torch.optim.SGD(model.parameters(), 1), fast_math=True)
        step(x)
        assert uses_of_winograd(step.plan) == 2
        torch.testing.assert_close(model.conv.weight.detach(), wanted)


@pytest.mark.gpu
def test_a_gpu_refuses_the_engine_and_ignores_fast_math(tmp_path):
    refusal = "engine is 'winograd', which only the CPU has"
    x = np.ones((1, 1, 3, 3), np.float32)
    with pytest.raises(ValueError, match=refusal):
        backends.Gpu().conv2d(x, x, engine="winograd")

    def program(engine):
        p, view = program_with(x=x)
        p.output("y", p.conv2d(view, view, engine=engine))
        return p

    with pytest.raises(ValueError, match=refusal):
        scheduler.compile(program("winograd"), "cuda")
    scheduler.compile(program("winograd")).save(tmp_path / "cpu.plan")
    loaded = scheduler.load(tmp_path / "cpu.plan", "cuda")
    assert "by Winograd's algorithm" in loaded.explain()
    for plan in (loaded, scheduler.compile(program("auto"), "cuda", fast_math=True)):
        assert scheduler.run(plan, {"x": x})["y"].item() == 9
