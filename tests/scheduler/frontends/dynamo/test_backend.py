"""How it is found, its options, what it leaves to PyTorch, weights that change, and shapes that vary."""

import copy
import gc
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import scheduler
from scheduler.frontends.dynamo import parts
from scheduler.frontends.optimizers import refusals_of
from scheduler.plan import executor_of
from tests.support.arrays import SCALE
from tests.support.compiled import compiled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_it_is_found_by_entry_point_and_in_a_checkout():
    entry = '[project.entry-points.torch_dynamo_backends]\npykernels = "scheduler.frontends.dynamo:backend"'
    assert entry in (Path(scheduler.__file__).parents[1] / "pyproject.toml").read_text()
    code = "import sys, scheduler; assert 'torch' not in sys.modules"
    if SCALE > 1:  # Dynamo takes seconds to import.
        code += "; import torch; assert 'pykernels' in torch.compiler.list_backends()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"frozen": True}}, "no option 'frozen'; it has 'strict', 'freeze', 'fast_math'"),
        ({"options": {"strict": "no"}}, "must be True or False"),
        ({"mode": "max-autotune"}, "pykernels has no modes"),
    ],
)
def test_bad_options(given, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="pykernels", **given)(torch.ones(1))


def test_the_plans_can_be_looked_at(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU()), torch.ones(2, 3)
    fast = compiled(model, fast_math=True)
    with scheduler.record_plans() as plans:
        fast(x).sum().backward()
    fast(x)
    forward, backward = plans
    assert "0.weight.T, 0.bias, activation='relu'" in forward.explain()
    assert {each.phase for each in backward.commands} >= {"backward"}
    backward.report(tmp_path / "report.html")
    assert "0.weight.grad" in (tmp_path / "report.html").read_text()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, dy):
        return -dy


LACKING = {
    "aten.linalg_qr": lambda x: torch.linalg.qr(x)[1],
    "a custom autograd.Function": lambda x: Reversed.apply(x),
    "nonzero": lambda x: x / (1 + x.gt(0).nonzero().sum()),
    "aten.cummax": lambda x: x.cummax(0).values,
}


@pytest.mark.parametrize("name", LACKING)
def test_an_op_that_we_lack(name):
    def function(x):
        y = LACKING[name](x.tanh())
        with torch.no_grad():
            shift = y.mean()
        return LACKING[name](y + shift).sin()

    fast = compiled(function, strict=False, fullgraph=True)
    with (
        warnings.catch_warnings(record=True) as caught,
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
    ):
        warnings.simplefilter("always", RuntimeWarning)
        for size in (3, 3, 4):
            x = torch.randn(size, size, requires_grad=True)
            with scheduler.record_plans() as plans:
                ours, theirs = fast(x), function(x)
            assert_close(
                *((y, torch.autograd.grad(y.sum(), x)) for y in (ours, theirs)), rtol=1e-4, atol=1e-4
            )
            assert len(plans) >= 3
        (message,) = (str(each.message) for each in caught if each.category is RuntimeWarning)
        assert f"cannot run {name}" in message
        with pytest.raises(ValueError, match=rf"(?s)strict.*{name}.*test_backend.py:\d+"):
            compiled(function, fullgraph=True)(x)


def test_a_failure_that_no_op_explains_is_reported(monkeypatch):
    def capture(steps, *others, real=parts.capture):
        if len(steps) > 1:
            raise TypeError("a fault")
        return real(steps, *others)

    monkeypatch.setattr(parts, "capture", capture)
    with pytest.warns(RuntimeWarning, match="several plans.*a fault") as caught:
        assert_close(compiled(lambda x: x.sin().cos().exp())(x := torch.ones(2)), x.sin().cos().exp())
    assert sum(each.category is RuntimeWarning for each in caught) == 1


def test_a_literal_tensor_does_not_split_the_graph():
    def function(x):
        return x.exp() + torch.tensor([1.0, 2.0]) * x.new_tensor(3), torch.tensor(5)

    with scheduler.record_plans() as plans:
        assert_close(compiled(function)(torch.ones(2)), function(torch.ones(2)))
    assert len(plans) == 1


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(ValueError, match=r"test_backend\.py"):
        compiled(lambda table, at: table[at] + 1)(torch.ones(3, 2), torch.tensor([3]))


def network():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3)).eval()
    model[1].running_mean.normal_()
    return model


def take_a_step(model):
    with torch.enable_grad():
        model(torch.ones(1, 2, 4, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


CHANGES = (
    lambda m: m.load_state_dict(network().state_dict()),
    lambda m: m.load_state_dict(network().state_dict(), assign=True),
    take_a_step,
    lambda m: setattr(m[0].weight, "data", m[0].weight.data + 1),
    lambda m: m[3].weight.data[1, 2].add_(1),
    lambda m: m[1].running_var.numpy().__imul__(2),
    lambda m: m.to(memory_format=torch.channels_last),
)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_change_of_weights_is_followed(freeze):
    model, other, x = network(), network(), torch.randn(2, 2, 4, 4)
    fast, fast_other = compiled(model, freeze=freeze), compiled(other, freeze=freeze)
    with scheduler.record_plans() as plans:
        for each, eager in [(fast, model), (fast_other, other)] * 2:
            assert_close(each(x), eager(x))
        assert plans[:2] == plans[2:]
        for change in CHANGES:
            change(model)
            assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert all(("is folded into" in plan.explain()) == freeze for plan in plans)
    assert freeze or len(set(plans)) == 2


@torch.no_grad()
def test_large_frozen_weights_are_watched_and_a_counter_is_thawed():
    model, x = nn.Linear(300, 300), torch.randn(2, 300)
    fast = compiled(model, freeze=True)
    for change in (lambda w: None, lambda w: w.data.mul_(2), lambda w: w[100, 100].add_(1)):
        change(model.weight)
        assert_close([fast(x), fast(x)], [model(x)] * 2, rtol=1e-4, atol=1e-4)
    with scheduler.record_plans() as plans:
        for _ in range(5):
            model.bias += 1
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert len(set(plans)) == 2


@torch.no_grad()
def test_freezing_follows_a_fused_optimizer_and_inference_tensors():
    table, ids = nn.Embedding(5000, 8), torch.tensor([101])
    fast, optimizer = (
        compiled(lambda table: table(ids) + 1, freeze=True),
        torch.optim.SGD(table.parameters(), fused=True),
    )
    fast(table)
    table.weight.grad = torch.zeros(5000, 8).index_fill(0, ids, 1000)
    optimizer.step()
    assert_close(fast(table), table(ids) + 1)
    assert not [*refusals_of(optimizer)]
    with torch.inference_mode():
        table = nn.Embedding(5000, 8)
        fast(table)
        table.weight[101] = 0
        assert fast(table).tolist() == [[1] * 8]


@torch.no_grad()
def test_weights_at_odd_addresses_are_frozen_too():
    """A mapped file leaves them so."""
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    file = bytearray(b"??" + layer.weight.numpy().tobytes())
    layer.weight.data = torch.frombuffer(file, dtype=torch.float32, offset=2).view(4, 4)
    fast = compiled(layer, freeze=True)
    with scheduler.record_plans() as plans:
        assert_close(fast(x), layer(x))
    assert sum(each.role == "input" for each in plans[0].buffers) == 1
    file[-1] ^= 0x80  # The last weight's sign.
    assert_close(fast(x), layer(x))


@torch.no_grad()
def test_layers_of_one_class_each_keep_their_frozen_plans(monkeypatch):
    monkeypatch.setattr(parts, "MOST_PLANS", 2)
    layers, x = [nn.Linear(4, 4) for _ in range(3)], torch.randn(2, 4)
    fast = compiled(lambda layer: layer(x), freeze=True)
    for _ in range(2):
        with scheduler.record_plans() as plans:
            for layer in layers * 2:
                assert_close(fast(layer), layer(x))
        assert plans[:3] == plans[3:]
        assert len(set(plans)) == 3
        for layer in layers:
            layer.reset_parameters()


def test_freezing_does_not_stop_training():
    model, x = network(), torch.randn(2, 2, 4, 4)
    twin = copy.deepcopy(model)
    for each in (compiled(model, freeze=True), twin):
        each(x).sum().backward()
    assert_close(*([each.grad for each in m.parameters()] for m in (model, twin)))


@torch.no_grad()
def test_shapes_share_one_graph_and_one_arena_in_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(parts, "MOST_PLANS", 3)
    layer = nn.Linear(4, 4)

    def function(x):
        y = layer(layer(x).relu()).reshape(len(x) * 2, 2)
        torch._dynamo.graph_break()
        return layer(layer(y.repeat(1, 2)).tanh())[: len(x) - 1] / len(x)

    fast = compiled(function, dynamic=True)
    fast(torch.ones(9, 4))
    with scheduler.record_plans() as plans, torch.compiler.set_stance("fail_on_recompile"):
        for rows in (5, 6, 7, 5, 8, 5, 6):
            assert_close(fast(x := torch.randn(rows, 4)), function(x))
    firsts = plans[::2]
    assert [firsts.index(each) for each in firsts] == [0, 1, 2, 0, 4, 0, 6]
    assert len({id(executor_of(each)._arena) for each in plans}) == 1
    dropped = weakref.ref(firsts[2])
    del plans, firsts
    gc.collect()
    assert dropped() is None


def test_a_float_that_varies_needs_no_more_plans():
    fast, x = compiled(lambda x, share: x * (1 - share) + share), torch.randn(3)
    with scheduler.record_plans() as plans:
        for share in (0.1, 0.2, 0.3, 0.4, 0.5):
            assert_close(fast(x, share), x * (1 - share) + share)
    assert len(set(plans[2:])) == 1
