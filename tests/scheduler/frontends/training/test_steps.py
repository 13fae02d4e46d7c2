"""`TrainStep` against PyTorch's own loop."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

import scheduler
from scheduler.plan import executor_of
from tests.support.networks import NETWORKS, Function, assert_same_state, classifier, used
from tests.support.stock_models import STOCK, assert_near, without_dropout
from tests.support.train_steps import EagerStep, Pair

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:Detected call of")


def small(*middle, dtype=torch.float64):
    return used(classifier(nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 5))), dtype)


def rows(count=4, place="cpu", dtype=torch.float64):
    return torch.randn(count, 6, dtype=dtype).to(place), torch.randint(5, (count,)).to(place)


def in_groups(kind, model, **options):
    first, *rest = model.parameters()
    return kind([{"params": rest}, {"params": [first], "lr": 0.02, "weight_decay": 0.3}], 0.05, **options)


OPTIMIZERS = {
    "sgd": partial(in_groups, SGD),
    "damped": partial(in_groups, SGD, momentum=0.8, dampening=0.3, maximize=True),
    "nesterov": partial(in_groups, SGD, momentum=0.8, nesterov=True),
    "adam": partial(in_groups, Adam, betas=(0.0, 0.9), eps=1e-3),
    "adamw": partial(in_groups, AdamW, fused=True),
    "amsgrad": partial(in_groups, AdamW, amsgrad=True),
    "rmsprop": partial(in_groups, RMSprop),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.usefixtures("plain_traces")
def test_optimizers(name):
    pair = Pair(small(), OPTIMIZERS[name], max_grad_norm=0.7)
    for _ in range(3):
        pair(*rows())


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_schedule_clipping_and_a_short_last_batch(place, accumulate):
    """The schedule also cycles Adam's first beta, and no step of it is compiled again."""
    pair = Pair(
        small(nn.BatchNorm1d(8)).to(place),
        partial(in_groups, AdamW, eps=1e-4),
        max_grad_norm=0.7,
        accumulate=accumulate,
    )
    schedules, plans = [lr_scheduler.OneCycleLR(each, 0.1, 10) for each in pair.optimizers], set()
    for call, count in enumerate([8, 8, 3] * 3, 1):
        pair(*rows(count, place))
        plans.add(pair.step.plan)
        for schedule in schedules if call % accumulate == 0 else ():
            schedule.step()
    assert len(plans) == 2
    assert len({id(executor_of(plan)._arena) for plan in plans}) == 1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.usefixtures("plain_traces")
def test_convolutions_train_where_they_lie(place, layout):
    make, shape = NETWORKS["resnet"]
    model = used(classifier(make((1,)))).to(place, memory_format=layout)
    before = [(each.data_ptr(), each.stride()) for each in model.parameters()]
    pair = Pair(model, lambda it: SGD(it.parameters(), 0.01, 0.9))
    for _ in range(3):
        pair(torch.randn(shape, dtype=torch.float64).to(place), torch.randint(5, shape[:1]).to(place))
    assert [(each.data_ptr(), each.stride()) for each in model.parameters()] == before


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, (ins, outs) = base, base.weight.shape
        self.down, self.up = nn.Parameter(torch.randn(ins, 2)), nn.Parameter(torch.zeros(2, outs))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


@pytest.mark.parametrize("kind", ["tied", "lora"])
def test_a_stock_model(place, kind, tmp_path):
    pytest.importorskip("transformers")
    stock = STOCK["GPT-2"]
    model = without_dropout(stock.build()).train()
    if kind == "lora":
        attention = model.requires_grad_(False).transformer.h[0].attn
        attention.c_attn = LowRank(attention.c_attn)
    pair = Pair(model.to(place), lambda it: AdamW(it.parameters(), 0.01, eps=1e-3), 1e-4, max_grad_norm=1)
    calls = []
    for size, length in (2, 8), (3, 5), (2, 8):
        inputs = stock.labelled(model.config, stock.inputs(model.config, size, length))
        pair(**{name: each.to(place) for name, each in inputs.items()})
        calls.append(pair.step.plan)
    assert calls[0] is calls[2]
    if kind == "tied":
        model.save_pretrained(tmp_path)
        assert_same_state(type(model).from_pretrained(tmp_path).to(place), pair.models[1], 1e-4)


@pytest.mark.parametrize(("accumulate", "dtype"), [(1, None), (2, torch.float16)])
def test_a_resumed_run_repeats_the_uninterrupted_one(place, accumulate, dtype):
    def start():
        model = small(nn.Dropout(0.5), dtype=torch.float32).to(place)
        optimizer = AdamW(model.parameters(), 0.05)
        parts = model, optimizer, lr_scheduler.LinearLR(optimizer, 0.1)
        return parts, scheduler.TrainStep(model, optimizer, accumulate=accumulate, dtype=dtype)

    def train(parts, step, batches):
        losses = []
        for call, batch in enumerate(batches, 1):
            losses.append(step(*batch).item())
            if call % accumulate == 0:
                parts[2].step()
        return losses

    batches, file = [rows(count, place, torch.float32) for count in (16, 16, 16, 16, 9, 16)], io.BytesIO()
    first, second = start(), start()
    train(*first, batches[:2])
    torch.save([each.state_dict() for each in first[0]], file)
    generator = torch.get_rng_state()
    expected = train(*first, batches[2:])
    assert torch.equal(generator, torch.get_rng_state())  # Or a new shape would change how data is shuffled.
    for parts, step in second, first:  # In a new step, and back in time in the old one.
        for part, saved in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
            part.load_state_dict(saved)
        assert train(parts, step, batches[2:]) == expected
    assert_same_state(first[0][0], second[0][0], 0)


@pytest.mark.usefixtures("plain_traces")
def test_dropout_draws_anew_at_each_step_and_follows_the_seed():
    model, batch = small(nn.Dropout(0.5)), rows(32)

    def losses(seed):
        torch.manual_seed(seed)
        step = scheduler.TrainStep(model, SGD(model.parameters(), 0))
        return [step(*batch).item() for _ in range(3)]

    assert losses(1) == losses(1)
    assert len({*losses(1), *losses(2)}) == 6


def test_pytorch_and_the_step_can_take_turns():
    pair = Pair(small(), OPTIMIZERS["adam"])
    own_eager = EagerStep(pair.models[0], pair.optimizers[0])
    for _ in range(2):
        own_eager(*(batch := rows()))
        pair.eager(*batch)
        pair(*rows())


def test_autograd_notices_a_weight_that_a_step_has_changed():
    model, batch = small(), rows()
    loss = model(*batch)
    scheduler.TrainStep(model, SGD(model.parameters(), 0.1))(*batch)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16"])
@pytest.mark.usefixtures("plain_traces")
def test_mixed_precision_moves_the_weights_nearly_as_float32_does(place, dtype, accumulate):
    model = small(dtype=torch.float32).to(place)
    start = nn.utils.parameters_to_vector(model.parameters())
    pair = Pair(model, OPTIMIZERS["nesterov"], 0.02, dtype=dtype, accumulate=accumulate, max_grad_norm=0.5)
    for _ in range(4):
        pair(*rows(8, place, torch.float32))
    ours, theirs = (nn.utils.parameters_to_vector(each.parameters()) - start for each in pair.models)
    assert_near(ours, theirs, 0.03)
    assert str(dtype).removeprefix("torch.") in pair.step.plan.explain()


@pytest.mark.usefixtures("plain_traces")
def test_autocast_gives_the_type():
    model = small(dtype=torch.float32)
    step = scheduler.TrainStep(model, SGD(model.parameters(), 0.1))
    for is_on in True, False:
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            step(*rows(dtype=torch.float32))
        assert ("bfloat16" in step.plan.explain()) == is_on


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.usefixtures("plain_traces")
def test_float16_skips_an_update_that_overflows(place, accumulate):
    model = Function(lambda m, x, weight: m.layer(x).sum() * weight, layer=nn.Linear(6, 3)).to(place)
    optimizer, twin = AdamW(model.parameters()), copy.deepcopy(model)
    step = scheduler.TrainStep(model, optimizer, dtype=torch.float16, accumulate=accumulate)
    x = rows(4, place, torch.float32)[0]
    for weight in [1e4, 1.0][:accumulate]:
        step(x, torch.tensor(weight).to(place))
    assert_same_state(model, twin, 0)
    assert not optimizer.state
    eager = EagerStep(twin, AdamW(twin.parameters()))
    for _ in range(accumulate):
        step(x, torch.tensor(1.0).to(place))
    eager(x, 1)
    assert_same_state(model, twin, 1e-5)


def test_a_model_in_bfloat16_keeps_its_type():
    pair = Pair(small(dtype=torch.bfloat16), OPTIMIZERS["nesterov"], 0.04, max_grad_norm=0.5)
    for _ in range(2):
        pair(*rows(dtype=torch.bfloat16))


def test_arguments_may_be_nested_fixed_or_numpy():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(6, 5).double())
            self.register_buffer("step", torch.zeros(()))

        def forward(self, batch, scale=1, weight=None, loss=functional.cross_entropy):
            self.step += 1
            x, labels = batch["pair"]
            return {"loss": loss(x @ self.weight * scale, labels, weight=weight), "scale": scale}

    pair, weight = Pair(Model(), lambda it: Adam(it.parameters())), torch.rand(5).double()
    pair({"pair": rows()})
    pair({"pair": rows()}, 2.5, weight=weight)
    pair(batch={"pair": rows()}, loss=functional.nll_loss)
    x, labels = rows(8)
    pair({"pair": (x[::2], labels[::2])})
    ours = pair.step({"pair": (x.numpy()[::-2], labels[:4].numpy())})
    pair.assert_close(ours, pair.eager({"pair": (x.flip(0)[::2], labels[:4])}))


@pytest.mark.usefixtures("plain_traces")
def test_parameters_that_only_some_batches_reach():
    heads = nn.ModuleList(nn.Linear(6, 5) for _ in range(3))
    model = Function(
        lambda m, x, labels, head: functional.cross_entropy(m.heads[head](x), labels), heads=heads
    )
    for accumulate in 1, 2:
        pair = Pair(
            copy.deepcopy(model).double(), lambda it: AdamW(it.parameters(), 0.1), accumulate=accumulate
        )
        for head in 0, 0, 0, 1, 1, 1:
            pair(*rows(), head)


@pytest.mark.usefixtures("plain_traces")
def test_tensors_that_a_plan_cannot_work_in(place):
    """A weight with gaps, one that is misaligned, an expanded buffer, and an input that is a weight."""
    wide, flat = torch.randn(6, 10).double().to(place), torch.randn(6).double().to(place)
    model = Function(lambda m, x: (x @ m.gaps + m.shifted + m.same).square().mean())
    model.gaps, model.shifted = nn.Parameter(wide[:, ::2]), nn.Parameter(flat[1:])
    model.register_buffer("same", torch.ones(1).double().to(place).expand(5))
    others, pair = wide[:, 1::2].clone(), Pair(model, lambda it: AdamW(it.parameters(), 0.1))
    for _ in range(2):
        pair(rows(4, place)[0])
    assert torch.equal(wide[:, 1::2], others)
    pair = Pair(
        Function(lambda m, x: m.layer(m.layer(x)).sum(), layer=nn.Linear(4, 4)).double().to(place),
        OPTIMIZERS["sgd"],
    )
    pair.step(pair.models[0].layer.weight.detach())
    pair.eager(pair.models[1].layer.weight.detach().clone())
    pair.assert_alike()


@pytest.mark.usefixtures("plain_traces")
def test_weights_at_odd_addresses_are_moved_once():
    model = small()
    weight = model.net[0].weight
    file = bytearray(b"?" + weight.detach().numpy().tobytes())
    weight.data = torch.frombuffer(file, dtype=weight.dtype, offset=1).view(weight.shape)
    pair = Pair(model, OPTIMIZERS["sgd"])
    pair(*rows())
    assert np.shares_memory(pair.step.plan.state["net.0.weight"], weight.detach().numpy())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_budget_holds_for_all_shapes_together(accumulate):
    model = used(classifier(nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(12)))))
    plain = scheduler.TrainStep(twin := copy.deepcopy(model), AdamW(twin.parameters()), accumulate=accumulate)
    plain(*rows(512))
    budget, plans = int(0.8 * plain.plan.memory.total), []
    pair = Pair(model, lambda it: AdamW(it.parameters()), accumulate=accumulate, memory_budget=budget)
    for count in 512, 100:
        pair(*rows(count))
        plans.append(pair.step.plan)
    state = sum(3 * each.nbytes for each in model.parameters())
    assert state + executor_of(plans[1])._arena.nbytes <= max(each.memory.total for each in plans) <= budget
