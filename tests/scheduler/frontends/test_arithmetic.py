"""Where imported arithmetic could differ from PyTorch's: tails, promotion, special values and indices."""

from math import inf, nan

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn, tensor
from torch.nn import functional as F

import scheduler
from tests.support.backends import Cpu
from tests.support.networks import Function, check_training

TAILS = tensor([-80, -17, -3, -1e-8, 0, 1e-8, 3, 17, 80])
MASK = tensor([True, False, True])


def run(device, body, *inputs):
    module = body if isinstance(body, nn.Module) else Function(lambda m, *given: body(*given))
    named = {f"x{at}": each for at, each in enumerate(inputs)}
    return tuple(scheduler.run(device.compile(scheduler.from_torch(module, named)), named).values())


def gradient(device, body, x):
    module = Function(lambda m, one: (body(m.x) * one).sum(), x=nn.Parameter(x.clone()))
    optimizer, inputs = torch.optim.SGD(module.parameters(), lr=0, momentum=0.5), {"one": tensor(1.0)}
    plan = device.compile(scheduler.from_torch(module, inputs, optimizer=optimizer))
    scheduler.run(plan, inputs)
    module(inputs["one"]).backward()
    return torch.as_tensor(np.asarray(plan.state["x:momentum_buffer"])), module.x.grad


RESULTS = {
    "tails": (lambda x: (F.softplus(x), F.softplus(x, 0.5, 4), F.elu(x), F.selu(x), F.celu(x, 2)), TAILS),
    "more tails": (lambda x: (F.logsigmoid(x), F.mish(x), F.silu(x), x.softmax(0)[1:]), TAILS),
    "lerp": (lambda a, b: (a.lerp(b, 1), a.lerp(b, b), b.lerp(a, 0)), tensor([1e8]), tensor([1.0])),
    "powers": (lambda x: (x**1.5, x**-2, x**99, x**0, 2**x, x**x), tensor([-inf, -2, 0, 0.5, inf, nan])),
    "a wide 0-d factor": (lambda a, b: (a * b, a / (1 / b)), tensor([0.001, 0]).half(), tensor(65536.0)),
    "large integers": (lambda a: (a == a + 1, a < a + 1, a.argmax(), a % 10), tensor([2**53, 2**53 + 1])),
    "integers": (lambda a: (a.abs(), a.clamp(-1, 2), a.relu(), a**2, a // 2, a / 2), tensor([-3, 0, 5])),
    "numbers that do not fit": (
        lambda a: (a < 1000, a == 257, a + 200, a * 100),
        tensor([1, -7], dtype=torch.int8),
    ),
    "masks": (lambda m: (m * m, m + m, torch.where(m, 1.0, 0.0), m.to(m.device), m.sum()), MASK),
    "0-d": (lambda x, at: (x.flip(0), x.index_select(0, at), x.cumsum(0)), tensor(2.0), tensor([0])),
    "indices that pick nothing": (
        lambda x, at: (x[at], x.index_put((at,), tensor(1.0), True)),
        torch.ones(1, 0),
        tensor([2]),
    ),
    "pools to nothing": (
        lambda x: (F.adaptive_avg_pool2d(x, 0), F.adaptive_max_pool2d(x, (0, 2))),
        torch.ones(1, 2, 4, 4),
    ),
    "a convolution of no channels": (
        lambda x, w: (F.conv2d(x, w),),
        torch.ones(1, 0, 3, 3),
        torch.ones(2, 0, 1, 1),
    ),
    "einsum of two types": (
        lambda a, b: (torch.einsum("ij,ij->j", a, b),),
        tensor([[0.1, 3]]),
        tensor([[0.3, -2]], dtype=torch.float64),
    ),
    "complex powers": (lambda z: (z**2, z**-3, z.abs(), z.conj() * z), tensor([1 + 2j, -3j])),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_has_pytorchs_digits(device, name):
    body, *inputs = RESULTS[name]
    # In float32, older versions of PyTorch lose some tails themselves.
    expected = [y.float() for y in body(TAILS.double())] if inputs[0] is TAILS else body(*inputs)
    torch.testing.assert_close(run(device, body, *inputs), expected, rtol=1e-5, atol=1e-38, equal_nan=True)


GRADIENTS = {
    "log of softplus": (lambda x: F.softplus(x).log(), tensor([-18.0, 18])),
    "a bool as a bound": (lambda x: x.clamp(False, True), tensor([-1, 0.5, 2])),
    "a negative power": (lambda x: x**-2, tensor([1e-10])),
    "unused branches": (lambda x: F.elu(x) + F.celu(x) + F.softplus(x, 2), tensor([0.0, 200, -200])),
    "norms at zero": (lambda x: x.norm() + x.norm(3) + x.norm(0.5) + x.std(), torch.zeros(3)),
    "a saturated probability": (
        lambda x: F.binary_cross_entropy(x, tensor([0.0, 1, 1])),
        tensor([0.0, 1, 0]),
    ),
    "the root of a flat part": (
        lambda x: sum(f(x).abs().sqrt() for f in (F.softshrink, F.hardshrink)),
        tensor([0.25, 2.0]),
    ),
    "a tensor beside its detached self": (lambda x: x.detach().addcdiv(x + 1, x), tensor([0.5, 2])),
    "a length under epsilon": (lambda x: F.cosine_similarity(x, x.new_ones(2), 0, 1.0), tensor([0.5, 0.25])),
    "equal points": (lambda x: torch.cdist(x, x), torch.ones(30, 2)),
    "a row with nothing to attend to": (
        lambda x: F.scaled_dot_product_attention(x, x, x, MASK[:, None] & MASK),
        torch.arange(6.0).reshape(1, 1, 3, 2) / 6,
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_has_pytorchs_digits(device, name):
    torch.testing.assert_close(*gradient(device, *GRADIENTS[name]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("axis", [-3, -2, -1, 0, 1, 2, None])
def test_weight_norm_along_any_axis(device, axis):
    torch.manual_seed(0)
    layer, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 3, 3), dim=axis), torch.randn(2, 3, 5)
    layer.parametrizations.weight.original1.data += torch.rand(3, 3, 3)
    torch.testing.assert_close(run(device, layer, x), (layer(x),))


def test_cosine_similarity_normalises_each_operand_in_its_own_type(device):
    """The default epsilon is 0 in float16, so a row of zeros gives NaN."""

    def similarity(x):
        return F.cosine_similarity(x, (x - 0.5).half(), 1)

    x = tensor([[0.5, 0.5], [2.5, 0.5]])
    torch.testing.assert_close(run(device, similarity, x), (similarity(x),), equal_nan=True)


def test_logits_that_are_wider_than_their_targets_keep_their_digits(device):
    def losses(x):
        return F.binary_cross_entropy_with_logits(x, torch.full((2,), 0.5), reduction="none")

    ours, _ = gradient(device, losses, x := tensor([1e-6, 0.1]).double())
    torch.testing.assert_close(ours, x.sigmoid() - 0.5, rtol=1e-9, atol=0)


def test_a_step_on_the_log_of_softplus_far_in_its_tail(device):
    module = Function(lambda m, x: F.softplus(m.w).log() * x, w=nn.Parameter(tensor(-18.0)))
    plan = check_training(
        device, module, [{"x": tensor(1.0)}], lambda m: torch.optim.SGD(m.parameters(), 1), 1e-6
    )
    assert np.asarray(plan.state["w"]) == pytest.approx(-19)


def test_an_empty_batch_leaves_running_statistics_alone(device):
    module = Function(lambda m, x: m.norm(x).sum(), norm=nn.BatchNorm1d(3))
    check_training(device, module, [{"x": torch.ones(0, 3)}])


def test_a_parameter_decays_if_its_gradient_is_zero_but_not_if_it_has_none(device):
    def loss(m, x):
        m.frozen.requires_grad_(False)
        return (x * m.used + m.rounded.round() + m.powered**0 + (m.compared > 0) + m.frozen).sum() + m.cut[
            :0
        ].sum()

    names = ("used", "rounded", "powered", "cut", "compared", "frozen")
    module = Function(loss, **{name: nn.Parameter(torch.ones(2).double()) for name in names})
    plan = check_training(
        device,
        module,
        [{"x": torch.ones(2).double()}],
        lambda m: torch.optim.SGD(m.parameters(), 0.1, weight_decay=0.5),
    )
    assert set(plan.state) == {"lr", *names[:4]}


def test_a_window_far_larger_than_the_image_takes_no_memory(device):
    layer, x = nn.AvgPool2d(1280, ceil_mode=True), torch.randn(1, 1280, 7, 7)
    program = scheduler.from_torch(layer, {"x": x})
    assert max(view.nbytes for each in program._editor.commands for view in each.views) <= x.nbytes
    torch.testing.assert_close(run(device, layer, x), (layer(x),))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_random_number_is_never_one(device, dtype):
    (numbers,) = run(device, torch.rand_like, torch.ones(100_000, dtype=dtype))
    assert 0 <= numbers.min() < numbers.max() < 1
    assert numbers.double().mean() == pytest.approx(0.5, abs=0.01)


def test_dropouts_scale_is_exact_in_float64(device):
    assert set(run(device, nn.Dropout(0.1), torch.ones(200).double())[0].tolist()) == {0, 1 / 0.9}


def test_random_numbers_have_their_distributions(device):
    def draws(x):
        normal = (torch.randn(len(x)), torch.randn_like(x), (torch.normal(x, 2) - x) / 2, x.clone().normal_())
        return (
            *normal,
            x.clone().uniform_(2, 4),
            x.clone().exponential_(2),
            x.bernoulli(),
            torch.randperm(len(x)),
        )

    torch.manual_seed(0)
    *normal, uniform, exponential, bernoulli, order = run(device, draws, torch.full((20_000,), 0.25))
    assert min(scipy.stats.kstest(each, "norm").pvalue for each in normal) > 1e-3
    assert scipy.stats.kstest(uniform, "uniform", (2, 2)).pvalue > 1e-3
    assert scipy.stats.kstest(exponential, "expon", (0, 0.5)).pvalue > 1e-3
    assert bernoulli.mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(order.sort()[0], torch.arange(20_000))
    assert abs(np.corrcoef(order, range(20_000))[0, 1]) < 0.03


ROWS = torch.ones(3, 2)
INDEXED = {
    "index": (lambda at: ROWS[at], -4),
    "index on two axes": (lambda at: ROWS.T[at * 0, at], -4),
    "index_put": (lambda at: ROWS.index_put((at,), tensor(2.0)), -4),
    "index_fill": (lambda at: ROWS.index_fill(0, at, 2), -4),
    "take": (lambda at: ROWS[:, 0].take(at), -4),
    "index_select": (lambda at: ROWS.index_select(0, at), -1),
    "index_add": (lambda at: ROWS.index_add(0, at, ROWS[:2]), -1),
    "index_copy": (lambda at: ROWS.index_copy(0, at, ROWS[:2]), -1),
    "gather": (lambda at: ROWS.gather(0, at[None]), -1),
    "scatter": (lambda at: ROWS.scatter(0, at[None], 2), -1),
    "one_hot": (lambda at: F.one_hot(at, 3), -1),
    "embedding_bag": (lambda at: F.embedding_bag(at[None], ROWS), -1),
    "max_unpool": (lambda at: F.max_unpool1d(ROWS[:2, :1], at[:, None], 3), -1),
    "multi_margin_loss": (lambda at: F.multi_margin_loss(ROWS.T, at), -1),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_is_an_error(name):
    body, too_low = INDEXED[name]
    inside = tensor([too_low + 1, 2])
    plan = scheduler.compile(scheduler.from_torch(Function(lambda m, at: body(at)), {"at": inside}))
    torch.testing.assert_close(scheduler.run(plan, {"at": inside})["output"], body(inside))
    for index in (too_low, 3):
        with pytest.raises(ValueError, match=f"{index} .*outside"):
            scheduler.run(plan, {"at": tensor([index, 0])})


def test_a_tied_parameter_is_trained_through_its_second_name():
    module = Function(lambda m, x: m.second(x).sum(), first=nn.Linear(2, 2), second=nn.Linear(2, 2)).double()
    module.second.weight = module.first.weight
    plan = check_training(Cpu(), module, [{"x": torch.ones(2).double()}])
    assert set(plan.state) == {"lr", "first.weight", "second.bias"}
