"""A change between two calls of a `TrainStep` is followed or refused, and a failure changes nothing."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, AdamW

import scheduler
from scheduler.devices import Cpu, Gpu
from tests.support.networks import Function, assert_same_state, classifier, used
from tests.support.train_steps import Pair

pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning"), pytest.mark.usefixtures("plain_traces")]
SETTINGS = {"shift": 0.0}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.net = nn.Sequential(
            nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.LeakyReLU(), nn.Linear(8, 5)
        )
        self.extra, self.smoothing, self.temperature = nn.Parameter(torch.randn(5)), 0.0, torch.ones(())
        self.register_buffer("classes", torch.ones(5))

    def forward(self, x, labels):
        logits = self.net(self.frozen(x) + SETTINGS["shift"]) * (self.temperature * 2) + self.extra
        return functional.cross_entropy(logits, labels, self.classes, label_smoothing=self.smoothing)


def rows(count=8, place="cpu"):
    return torch.randn(count, 6).double().to(place), torch.randint(5, (count,)).to(place)


def optimizer_for(model):
    return AdamW([*model.net.parameters(), *model.frozen.parameters()], 0.02)


def optimizer_for_all(model):
    return AdamW(model.parameters(), 0.02)


def pair_for(place="cpu", **options):
    return Pair(used(Model()).to(place), optimizer_for, **options)


def halved(state):
    return {name: each / 2 if each.is_floating_point() else each for name, each in state.items()}


def reloaded(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(saved | {"state": {at: halved(each) for at, each in saved["state"].items()}})


IN_PLACE = {
    "load_state_dict": lambda m, o: m.load_state_dict(halved(m.state_dict())),
    "the optimizer's load_state_dict": reloaded,
    "a cleared optimizer": lambda m, o: o.state.clear(),
    "a frozen weight's data": lambda m, o: m.frozen.weight.data.mul_(2),
    "new data": lambda m, o: setattr(m.net[0].weight, "data", m.net[0].weight.data * 2),
    "shared memory": lambda m, o: m.share_memory(),
    "a buffer's values": lambda m, o: m.classes[:2].fill_(3),
    "the groups' numbers": lambda m, o: o.param_groups[0].update(
        lr=0.1, eps=0.1, betas=(0.5, 0.6), weight_decay=2
    ),
    "an evaluation": lambda m, o: (m.eval()(*rows(place=m.extra.device)), m.train()),
    "an equal number": lambda m, o: setattr(m, "smoothing", float("0")),
}
COMPILED_AGAIN = {
    "eval": lambda m, o: m.eval(),
    "one layer's mode": lambda m, o: m.net[1].eval(),
    "freezing": lambda m, o: m.net[0].requires_grad_(False),
    "thawing": lambda m, o: m.frozen.requires_grad_(True),
    "a new group": lambda m, o: o.add_param_group({"params": [m.extra], "lr": 0.3}),
    "no decay": lambda m, o: o.param_groups[0].update(weight_decay=0),
    "a step hook": lambda m, o: o.register_step_post_hook(lambda *_: m.net[0].weight.data.mul_(0.5)),
    "a new layer": lambda m, o: m.net.__setitem__(2, nn.Tanh()),
    "a layer's option": lambda m, o: setattr(m.net[2], "negative_slope", 0.4),
    "an attribute": lambda m, o: setattr(m, "smoothing", 0.2),
    "a plain tensor": lambda m, o: m.temperature.data.fill_(0.3),
    "a global": lambda m, o: SETTINGS.update(shift=1.0),
    "a new buffer": lambda m, o: setattr(m, "classes", m.classes + torch.arange(5)),
    "a forward hook": lambda m, o: m.net[0].register_forward_hook(lambda _, x, y: y.tanh()),
    "transposed data": lambda m, o: setattr(m.frozen.weight, "data", m.frozen.weight.data.T),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_new_values_need_no_new_plan(place, name):
    pair = pair_for(place)
    for _ in range(2):  # On a GPU the second run makes a graph.
        pair(*rows(8, place))
    plan = pair.step.plan
    pair.change(IN_PLACE[name])
    pair(*rows(8, place))
    assert pair.step.plan is plan


@pytest.mark.parametrize("name", COMPILED_AGAIN)
def test_other_changes_are_followed(name, monkeypatch):
    monkeypatch.setitem(SETTINGS, "shift", 0.0)
    pair = pair_for()
    pair(*rows())
    pair.models[1].zero_grad()
    pair.change(COMPILED_AGAIN[name])
    pair(*rows())
    plan = pair.step.plan
    pair(*rows())
    assert pair.step.plan is plan


def test_a_global_matters_only_if_the_model_reads_it(monkeypatch):
    def by_module(_, x):
        return x * sys.modules[__name__].smoothing

    plain, reading = Model(), Model()
    reading.net.append(Function(by_module))
    for model, plans in ((plain, 1), (reading, 2)):
        pair, seen = Pair(used(model), optimizer_for), []
        for value in 1.0, 2.0:  # `forward` also has `self.smoothing`.
            monkeypatch.setitem(globals(), "smoothing", value)
            pair(*rows())
            seen.append(pair.step.plan)
        assert len(set(seen)) == plans


def test_a_new_type_is_followed():
    pair = Pair(classifier(nn.Linear(6, 5)), lambda it: SGD(it.parameters(), 0.1), 1e-6, accumulate=2)
    for dtype in torch.float32, torch.float64:
        pair.change(lambda m, o, dtype=dtype: m.to(dtype))
        for x, labels in rows(), rows():
            pair(x.to(dtype), labels)


def test_a_replaced_parameter_is_used_and_warned_of():
    pair = pair_for()
    pair(*rows())
    pair.change(lambda m, o: setattr(m.net[0], "weight", nn.Parameter(m.net[0].weight.detach() + 1)))
    with pytest.warns(RuntimeWarning, match="'net.0.weight' was replaced"):
        pair(*rows())


def test_a_hook_on_a_gradient_is_refused_while_it_is_there():
    pair = pair_for()
    pair(*rows())
    with (
        pair.models[0].net[0].weight.register_hook(lambda g: 2 * g),
        pytest.raises(ValueError, match=r"^TrainStep: .*\n.*hook"),
    ):
        pair.step(*rows())
    pair(*rows())


def test_the_trained_parameters_may_change_only_between_updates():
    pair = pair_for(accumulate=2)
    pair(*rows())
    pair.models[0].frozen.requires_grad_(True)
    with pytest.raises(RuntimeError, match="1 of 2 batches are waiting"):
        pair.step(*rows())
    pair.models[0].frozen.requires_grad_(False)
    pair.change(COMPILED_AGAIN["eval"])
    pair(*rows())
    pair.change(COMPILED_AGAIN["thawing"])
    pair(*rows())
    pair(*rows())


def test_a_value_that_always_changes_is_named():
    model = Function(
        lambda m, x, scale: m.layer(x).sum() * scale * m.other, layer=nn.Linear(6, 1).double(), other=1
    )
    step, x = scheduler.TrainStep(model, SGD(model.parameters(), 0.1)), rows()[0]
    with pytest.warns(RuntimeWarning, match=r"'args\[1\]' keeps changing"):
        [step(x, scale) for scale in range(4)]
    step(x, 3)
    with pytest.warns(RuntimeWarning, match="'other' keeps changing"):
        [(setattr(model, "other", other), step(x, 3)) for other in range(2, 5)]


def test_a_gradient_from_elsewhere_is_not_ignored_in_silence():
    pair = pair_for()
    pair.models[0].net[0].weight.sum().backward()
    with pytest.warns(RuntimeWarning, match="'net.0.weight' had a .grad"):
        pair(*rows())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_label_changes_nothing(place, accumulate):
    pair = pair_for(place, accumulate=accumulate)
    for _ in range(4):
        x, labels = rows(8, place)
        with pytest.raises(ValueError, match=r"^TrainStep: .* 5"):
            pair.step(x, labels.index_fill(0, labels[:1], 5))
        pair.assert_alike()
        pair(x, labels)


def test_a_lack_of_memory_changes_nothing(place, monkeypatch):
    def refuse(self, nbytes, stream):
        raise MemoryError

    pair = pair_for(place, memory_budget="100kB")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"^TrainStep: no plan was found"):
            pair.step(*rows(10_000, place))
        with monkeypatch.context() as patch:
            for kind in Cpu, Gpu:
                patch.setattr(kind, "allocate", refuse)
            with pytest.raises(MemoryError):
                pair.step(*rows(64, place))
        pair.assert_alike()
        pair(*rows(8, place))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"accumulate": 0}, ValueError, "accumulate is 0"),
        ({"accumulate": 1.5}, TypeError, "accumulate"),
        ({"max_grad_norm": 0}, ValueError, "for no clipping, give None"),
        ({"max_grad_norm": "1"}, TypeError, "max_grad_norm is '1'"),
        ({"dtype": torch.int8}, TypeError, "dtype"),
        ({"process_group": "gloo"}, TypeError, "group.WORLD"),
        ({"budget": 1}, TypeError, "no option 'budget'"),
        ({"memory_budget": "lots"}, ValueError, "TrainStep: memory_budget is 'lots'"),
        pytest.param({"device": "cuda"}, TypeError, "move them with model.to", marks=pytest.mark.gpu),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text):
        pair_for(**options)


def test_bad_calls():
    model = used(Model())
    step, twin, (x, labels) = scheduler.TrainStep(model, optimizer_for(model)), copy.deepcopy(model), rows()
    with pytest.raises(TypeError, match="the argument labels is a range"):
        step(x, range(8))
    with pytest.raises(ValueError, match="the argument x requires grad"):
        step(x.clone().requires_grad_(), labels)
    with pytest.raises(ValueError, match=r"^TrainStep: .*missing 1 required"):
        step(x)
    with torch.no_grad(), pytest.raises(RuntimeError, match="to evaluate, call the model"):
        step(x, labels)
    with pytest.raises(ValueError, match="must return the loss first"):
        scheduler.TrainStep(model.net, optimizer_for(model))(x)
    with pytest.raises(ValueError, match="call the model once first"):
        scheduler.TrainStep(nn.LazyLinear(3), optimizer_for(model))
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copy.deepcopy(step)
    assert step.plan is None
    assert_same_state(model, twin, 0)


def test_what_a_function_among_the_arguments_reads_is_watched():
    weights = [1.0]
    pair = Pair(
        Function(lambda m, x, loss: loss(m.layer(x)), layer=nn.Linear(6, 2)).double(), optimizer_for_all
    )

    def loss(y):
        return y.square().mean() * weights[0]

    for weights[0] in 1.0, 1.0, 3.0:
        pair(rows()[0], loss)


def test_a_teacher_outside_the_model_is_followed_through_data():
    teacher = nn.Linear(6, 20).double().requires_grad_(False)
    model = Function(lambda m, x: (m.layer(x) - teacher(x)).square().mean(), layer=nn.Linear(6, 20))
    pair = Pair(model.double(), optimizer_for_all)
    for _ in range(2):
        pair(rows()[0])
        teacher.weight.data.mul_(0.5)


def test_an_attribute_that_is_a_view_of_a_weight_is_no_change():
    model, plans = classifier(nn.Linear(6, 5)).double(), set()
    model.alias = model.net.weight.data
    step = scheduler.TrainStep(model, optimizer_for_all(model))
    for _ in range(2):
        step(*rows())
        plans.add(step.plan)
    assert len(plans) == 1


def test_keywords_keep_their_order():
    class Joining(nn.Linear):
        def forward(self, **parts):
            return super().forward(torch.cat([*parts.values()], 1)).square().mean()

    pair = Pair(Joining(12, 2).double(), optimizer_for_all)
    pair(b=rows()[0], a=rows()[0])
    pair(a=rows()[0], b=rows()[0])


def test_pytorch_can_use_or_drop_the_gradients_that_wait():
    pair = pair_for(accumulate=2)
    for ending in lambda m, o: o.zero_grad(), lambda m, o: (o.step(), o.zero_grad()):
        pair(*rows())
        pair.change(ending)
        pair.eager.calls = 0
        pair(*rows())
        pair.change(lambda m, o: m.net[0].zero_grad())
        pair(*rows())
    with pytest.warns(RuntimeWarning, match="the step never updates"):
        [(pair.optimizers[0].zero_grad(), pair.step(*rows())) for _ in range(4)]


def test_the_budget_that_a_refusal_names_keeps_every_plan():
    options = {"accumulate": 2, "max_grad_norm": 1}
    with pytest.raises(ValueError, match="is known to work") as refusal:
        pair_for(memory_budget=0, **options)(*rows())
    pair, plans = pair_for(memory_budget=refusal.value.enough, **options), set()
    for count in 8, 7, 8, 7:
        pair(*rows(count))
        plans.add(pair.step.plan)
    assert len(plans) == 2
