"""Whole models and optimizers, against PyTorch's own steps."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import scheduler
from tests.support.backends import Cpu
from tests.support.networks import (
    NETWORKS,
    Function,
    as_numpy,
    assert_same_state,
    batch,
    check_training,
    classifier,
    plain_sgd,
    step,
    used,
)


def model_and_batches(name, count=3, dtype=torch.float64):
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    return used(classifier(make()), dtype), [batch(shape, dtype) for _ in range(count)]


def training_program(model, inputs, **options):
    return scheduler.from_torch(model, inputs, optimizer=plain_sgd(model), **options)


@pytest.mark.parametrize("name", NETWORKS)
def test_training_and_then_evaluation(device, name):
    model, batches = model_and_batches(name, dtype=torch.float32)
    plan = check_training(device, model, batches, tolerance=1e-4)
    assert set(plan.state) == {*model.state_dict(), "lr"}
    x = batches[0]["x"]
    inference = device.compile(scheduler.from_torch(model.net.eval(), {"x": x}))
    assert not inference.state
    actual = scheduler.run(inference, {"x": x.numpy()})["output"]
    np.testing.assert_allclose(actual, model.net(x).detach(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_budget_changes_no_bit(name):
    model, batches = model_and_batches(name, 2)
    model.net.insert(1, nn.Dropout(0.1))
    p = training_program(model, batches[0])
    plain = scheduler.compile(p)
    with pytest.raises(ValueError, match="is known to work") as refusal:
        scheduler.compile(p, memory_budget=0)
    lean = scheduler.compile(p, memory_budget=refusal.value.enough)
    assert lean.memory.total < plain.memory.total or name == "mlp"
    for inputs in batches:
        assert scheduler.run(lean, inputs) == scheduler.run(plain, inputs)
    assert all(np.array_equal(lean.state[key], plain.state[key]) for key in plain.state)


def test_a_budget_is_met_if_a_roomier_one_gave_a_plan_within_it():
    """The passes after the search save far more on one of this network's schedules than on the others."""
    model = classifier(
        nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4))
    )
    p = scheduler.from_torch(model, batch((1024, 8), torch.float32), optimizer=AdamW(model.parameters()))
    found = scheduler.compile(p, memory_budget=scheduler.compile(p).memory.total * 9 // 10).memory.total
    assert scheduler.compile(p, memory_budget=found).memory.total <= found


@pytest.mark.parametrize("narrowing", ["bfloat16", "float16", "saved"])
def test_sixteen_bits_train_nearly_as_float32_does(device, narrowing):
    model, (inputs,) = model_and_batches("resnet", 1, torch.float32)
    p, twin, before = training_program(model, inputs), copy.deepcopy(model), copy.deepcopy(model)
    plan = (
        device.compile(p, saved_dtype="bfloat16")
        if narrowing == "saved"
        else device.compile(scheduler.convert(p, narrowing))
    )
    loss = scheduler.run(plan, as_numpy(inputs))["output"]
    assert loss == pytest.approx(step(twin, plain_sgd(twin), inputs), rel=0.01)
    scheduler.to_torch(plan, model)
    start, *ends = (nn.utils.parameters_to_vector(each.parameters()) for each in (before, model, twin))
    assert (
        0
        < (ends[0] - ends[1]).norm()
        < {"bfloat16": 0.4, "float16": 0.2, "saved": 0.1}[narrowing] * (ends[1] - start).norm()
    )


def in_two_groups(kind, module, **options):
    first, *rest = module.parameters()
    return kind([{"params": rest}, {"params": [first], "lr": 0.2, "weight_decay": 0.3}], **options)


OPTIMIZERS = {
    "momentum": lambda m: SGD(m.parameters(), 0.1, momentum=0.9, weight_decay=0.01),
    "nesterov": lambda m: SGD(m.parameters(), 0.1, momentum=0.9, nesterov=True, maximize=True),
    "dampening": partial(in_two_groups, SGD, lr=0.1, momentum=0.8, dampening=0.3),
    "adamw": partial(in_two_groups, AdamW, lr=0.01, betas=(0.8, 0.9), eps=1e-3),
    "adam": lambda m: Adam(m.parameters(), 0.01, betas=(0.0, 0.99), eps=1e-3, weight_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_passes_from_pytorch_to_a_plan_and_back(device, name):
    model, batches = model_and_batches("mlp", 5)
    twin = copy.deepcopy(model)
    ours, theirs = (OPTIMIZERS[name](each) for each in (model, twin))
    for module, optimizer in ((model, ours), (twin, theirs)):
        module.net[4].requires_grad_(False)  # Its count of steps then lags.
        step(module, optimizer, batches[0])
        module.net[4].requires_grad_(True)
    plan = device.compile(scheduler.from_torch(model, batches[0], optimizer=ours))
    for inputs in batches[1:4]:
        scheduler.run(plan, as_numpy(inputs))
        step(twin, theirs, inputs)
        for group in theirs.param_groups:
            group["lr"] *= 0.5
        plan.state["lr"] = [group["lr"] for group in theirs.param_groups]
    scheduler.to_torch(plan, model, ours)
    step(model, ours, batches[4])
    step(twin, theirs, batches[4])
    assert_same_state(model, twin)


def test_only_what_pytorch_would_change_is_state():
    def loss(m, x):
        m.calls += 1
        m.total = m.total + x.sum()
        return m.tied(m.own(m.frozen(x)).tanh()).sum() + m.detached(x).detach().sum()

    torch.manual_seed(0)
    model = Function(
        loss, **{name: nn.Linear(3, 3) for name in ("own", "tied", "frozen", "detached", "unused")}
    )
    model.tied.weight = model.own.weight
    model.frozen.requires_grad_(False)
    model.register_buffer("calls", torch.tensor(0), persistent=False)
    model.register_buffer("total", torch.tensor(0.0))
    batches = [{"x": torch.randn(2, 3, dtype=torch.float64)}] * 2
    plan = check_training(Cpu(), model.double(), batches, OPTIMIZERS["momentum"])
    trained = {"own.weight", "own.bias", "tied.bias"}
    assert set(plan.state) == {
        "lr",
        "calls",
        "total",
        *trained,
        *(f"{name}:momentum_buffer" for name in trained),
    }
    assert model.calls == 2


def test_a_bad_label_changes_no_state(device):
    model, (inputs,) = model_and_batches("mlp", 1)
    plan, twin = device.compile(training_program(model, inputs)), copy.deepcopy(model)
    inputs["labels"][3] = 5
    with pytest.raises(ValueError, match=r"5 .*outside"):
        [scheduler.run(plan, as_numpy(inputs)), plan.synchronize()]
    scheduler.to_torch(plan, model)
    assert_same_state(model, twin, 0)


def test_an_evaluation_plan_follows_the_plan_whose_state_it_shares(device, tmp_path):
    model, batches = model_and_batches("resnet", 1)
    training = device.compile(training_program(model, batches[0]))
    p = scheduler.from_torch(model.eval(), batches[0])
    evaluation = device.compile(p, share_state=training)
    scheduler.run(training, inputs := as_numpy(batches[0]))
    scheduler.to_torch(training, model)
    evaluation.save(tmp_path / "plan")
    for plan in (evaluation, scheduler.load(tmp_path / "plan")):
        assert scheduler.run(plan, inputs)["output"] == pytest.approx(
            model(*batches[0].values()).item(), 1e-10
        )
    with pytest.raises(ValueError, match="converting made constants of"):
        device.compile(scheduler.convert(p, "bfloat16"), share_state=training)
    with pytest.raises(ValueError, match="nothing would be shared"):
        device.compile(scheduler.from_torch(model.net, {"x": batches[0]["x"]}), share_state=training)


def test_keep_takes_a_layer_with_all_that_is_in_it():
    model, (inputs,) = model_and_batches("resnet", 1, torch.float32)
    converted = scheduler.convert(scheduler.from_torch(model, inputs), "bfloat16", keep=["net.2"])
    products = [command for command in converted._editor.commands if command.op == "conv2d"]
    assert {(each.name.startswith("net.2."), each.inputs[0].dtype.name) for each in products} == {
        (True, "float32"),
        (False, "bfloat16"),
    }


def test_saving_in_sixteen_bits_never_costs_memory_or_moves_a_maximum():
    torch.manual_seed(0)
    inputs, layer = {"x": torch.randn(8, 8, 200)}, nn.Conv1d(8, 32, 3)
    p = training_program(Function(lambda m, x: m.layer(x).std(2).sum(), layer=layer), inputs)
    total = scheduler.compile(p).memory.total
    for budget in (None, total):
        assert scheduler.compile(p, memory_budget=budget, saved_dtype="bfloat16").memory.total <= total
    deep = nn.Sequential(layer, nn.MaxPool1d(2), *[nn.Tanh()] * 9)
    p = training_program(Function(lambda m, x: m.net(x).sum(), net=deep), inputs)
    plans = [scheduler.compile(p, saved_dtype=dtype) for dtype in (None, "bfloat16")]
    assert [scheduler.run(plan, inputs) for plan in plans]
    exact, narrow = (plan.state["net.0.weight"] - layer.weight.detach().numpy() for plan in plans)
    assert 0 < np.linalg.norm(narrow - exact) < 0.01 * np.linalg.norm(exact)


def test_the_two_parts_of_a_step_make_the_whole(device):
    model, batches = model_and_batches("resnet", 2)
    twin, make = copy.deepcopy(model), OPTIMIZERS["momentum"]
    first, second = (
        scheduler.from_torch(model, batches[0], optimizer=make(model), part=part)
        for part in ("gradients", "update")
    )
    gradients = device.compile(first)
    update, theirs = device.compile(second, share_state=gradients), make(twin)
    for inputs in batches:
        scheduler.run(gradients, as_numpy(inputs))
        scheduler.run(update)
        step(twin, theirs, inputs)
    scheduler.to_torch(update, model, make(model))
    assert_same_state(model, twin)
    evaluation = device.compile(scheduler.from_torch(model.eval(), batches[0]), share_state=update)
    assert set(evaluation.state) >= {name for name in model.state_dict() if "running" in name}
    with pytest.raises(ValueError, match="use bfloat16"):
        scheduler.convert(first, "float16")


def test_a_saved_training_plan_goes_on_where_it_stopped(tmp_path):
    model, batches = model_and_batches("mobilenet", 2)
    model.net.insert(1, nn.Sequential(nn.Dropout(), nn.MaxPool2d(2), nn.GELU()))
    plan = scheduler.compile(scheduler.from_torch(model, batches[0], optimizer=OPTIMIZERS["adamw"](model)))
    scheduler.run(plan, batches[0])
    plan.save(tmp_path / "plan")
    loaded = scheduler.load(tmp_path / "plan")
    assert scheduler.run(loaded, batches[1]) == scheduler.run(plan, batches[1])
    assert all(np.array_equal(loaded.state[name], plan.state[name]) for name in plan.state)
