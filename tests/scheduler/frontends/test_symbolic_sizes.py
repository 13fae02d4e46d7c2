"""One trace serves inputs of many shapes, and never one for which it is wrong."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import scheduler
from scheduler.frontends.steps import forward_pass, training_step
from scheduler.frontends.tracing import Arguments, Tracer, capture, tracer
from tests.support.arrays import SCALE
from tests.support.stock_models import STOCK


@pytest.fixture
def traces(monkeypatch):
    """Has an entry for each trace, which says whether it was symbolic."""
    made, export = [], torch.export.export

    def counting(*arguments, **keywords):
        made.append(keywords["dynamic_shapes"] is not None)
        return export(*arguments, **keywords)

    monkeypatch.setattr(torch.export, "export", counting)
    return made


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.plain = function, torch.randn(8)
        self.register_buffer("table", torch.randn(8))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def arguments_for(*inputs):
    return Arguments({f"x{number}": each for number, each in enumerate(inputs)}, None, None)


def result_of(graph, inputs):
    plan = scheduler.compile(forward_pass(graph).p, optimize=False)
    return scheduler.run(plan, {name: each.numpy() for name, each in inputs.items()})["output"]


def check(each, module, *inputs):
    arguments = arguments_for(*inputs)
    graph = each.graph_for(arguments)
    ours, theirs = result_of(graph, arguments.examples), module(*(x.clone() for x in inputs))
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    return graph


def written_through_a_view(m, x):
    y = x * 2
    y[:, 1:].reshape(-1).add_(1)  # That is a view only if the rows join up.
    y[-1, : x.shape[1] // 2] = 0
    return y


# Each with the shapes that it meets, and the most traces that those may take.
CASES = {
    "sizes as numbers": (
        lambda m, x: x / x.shape[0] + x.shape[1] ** -0.5 * x.numel() + torch.arange(x.shape[1]),
        [(3, 3), (2, 5), (7, 4)],
        1,
    ),
    "a size in a tensor": (lambda m, x: x * torch.tensor(x.shape[1]), [(3, 4), (2, 5)], 2),
    "a size in math": (lambda m, x: x / math.log(x.shape[1]), [(3, 4), (2, 4), (2, 5)], 2),
    "a branch": (lambda m, x: x + 1 if x.shape[1] > 4 else x * 3, [(2, 3), (2, 5), (3, 4), (4, 9)], 2),
    "a branch on equal sizes": (
        lambda m, x: x.T if x.shape[0] == x.shape[1] else -x,
        [(3, 3), (3, 4), (5, 5)],
        2,
    ),
    "a branch on a remainder": (lambda m, x: x[:, ::2] if x.shape[1] % 2 else x, [(2, 4), (2, 5), (2, 7)], 2),
    "a branch on a type": (lambda m, x: x * (2 if isinstance(x.shape[0], int) else 3), [(2, 3), (4, 5)], 1),
    "a size as text": (lambda m, x: x * len(f"{x.shape[0]:b} {x.shape[1]}"), [(3, 4), (4, 4), (4, 10)], 3),
    "halves": (lambda m, x: x[: math.ceil(x.shape[0] / 2)] * (1 / x.shape[0]), [(7,), (10,), (9,)], 1),
    "len": (lambda m, x: x / len(x), [(3, 4), (3, 6), (5, 4)], 2),
    "a loop": (lambda m, x: sum(x[:, i] * i for i in range(x.shape[1])), [(2, 2), (3, 2), (2, 3)], 2),
    "a clamped slice": (lambda m, x: x[:, :4] + x[:, -4:], [(2, 3), (2, 6), (2, 4), (2, 2), (3, 9)], 4),
    "a short table": (
        lambda m, x: x.sum(1, True) + m.table[: x.shape[1]],
        [(2, 5), (2, 8), (2, 11), (2, 3)],
        2,
    ),
    "a plain table": (lambda m, x: x.sum(1, True) + m.plain[: x.shape[1]], [(2, 5), (2, 11), (2, 3)], 3),
    "pieces": (lambda m, x: x.split(3, 1)[-1] + 1, [(2, 5), (2, 6), (2, 7), (2, 4)], 4),
    "ones and zeros": (lambda m, x: x.squeeze() * 2, [(1, 4), (3, 4), (1, 5), (3, 1), (0, 4), (2, 2)], 4),
    "a size that falls to 1": (lambda m, x: x[:, 1:].squeeze() * 2, [(3, 5), (3, 2), (3, 3)], 2),
    "writes": (written_through_a_view, [(3, 6), (4, 9), (3, 2), (1, 6)], 3),
}


@pytest.mark.parametrize("name", CASES)
def test_each_shape_gives_eagers_result(name, traces):
    function, shapes, most = CASES[name]
    each = Tracer(module := Function(function), None)
    for shape in shapes:
        check(each, module, torch.randn(shape))
    assert all(traces)
    assert len(traces) <= most


def test_inputs_whose_sizes_were_equal_may_differ(traces):
    each = Tracer(module := Function(lambda m, x, y: torch.cat([x, y]) + y[0]), None)
    for rows, others in (3, 3), (2, 5):
        check(each, module, torch.randn(rows, 3), torch.randn(others, 3))
    assert traces == [True]
    with pytest.raises(ValueError, match="could not trace"):
        each.graph_for(arguments_for(torch.randn(2, 3), torch.randn(2, 4)))


def test_other_strides_take_another_trace():
    each = Tracer(module := Function(lambda m, x: (y := x + 1).contiguous().mul_(2) + y), None)
    check(each, module, torch.randn(3, 4))
    check(each, module, torch.randn(5, 3).T)


def test_a_shape_that_the_module_rejects_is_an_error_and_does_no_harm(traces):
    def checked(m, x):
        torch._check(x.shape[0] < 6)
        return x + m.table[: x.shape[1]]

    each = Tracer(module := Function(checked), None)
    check(each, module, torch.randn(2, 4))
    for shape in (2, 9), (7, 4):
        with pytest.raises(ValueError, match="could not trace"):
            each.graph_for(arguments_for(torch.randn(shape)))
    traces.clear()
    check(each, module, torch.randn(5, 8))
    assert not traces


def looked_up(n):
    try:
        return {3: 2.0, 10: 5.0}[n]
    except TypeError:
        return 1


@pytest.mark.parametrize(
    "factor",
    [looked_up, lambda n: 1 + (type(n) is int), lambda n: math.ceil(n * 0.1 * 3), lambda n: n // 0.1],
)
def test_a_module_that_cannot_take_symbols_is_tried_with_them_once(factor, traces):
    methods = dict(vars(torch.SymInt))
    each = Tracer(module := Function(lambda m, x: x * factor(x.shape[0])), None)
    for rows in 3, 10:
        check(each, module, torch.randn(rows, 2))
    assert traces == [True, False, False]
    assert vars(torch.SymInt) == methods


@pytest.mark.parametrize("rows", [(3, 8), (8, 3)])
@pytest.mark.parametrize("base", [lambda n: n / 4, lambda n: 2.0])
def test_an_attribute_that_an_earlier_size_would_have_set_is_a_warning(base, rows):
    def stretching(m, x):
        if x.shape[0] > m.longest:
            m.longest, m.base = 100, base(x.shape[0])
        return x * m.base

    module = Function(stretching)
    module.longest, module.base = 4, 1.0
    each = Tracer(module, None)
    first, second = (each.graph_for(arguments_for(torch.randn(n))).warnings for n in rows)
    assert not first
    assert "keeps in 'longest', 'base' depends on its inputs' sizes" in second[0]


def test_a_size_that_is_kept_for_the_next_call_is_a_warning_as_in_a_plain_trace():
    def remembering(m, x):
        earlier, m.rows = m.rows, x.shape[0]
        return x / earlier

    module = Function(remembering)
    module.rows = 3
    each = Tracer(module, None)
    check(each, module, torch.randn(3, 2))
    arguments = arguments_for(torch.randn(4, 2))
    ours, theirs = each.graph_for(arguments), capture(module, arguments, None)
    assert "computes something else on its second call" in ours.warnings[0] == theirs.warnings[0]


def test_a_table_that_is_made_on_demand_needs_one_trace(traces):
    def caching(m, x):
        if m.made is None or m.made.shape[0] < x.shape[1]:
            m.made = torch.arange(x.shape[1]).sin()
        return x + m.made[: x.shape[1]]

    module = Function(caching)
    each = Tracer(module, None)
    for length in 4, 4, 7, 3:
        module.made = None
        assert len(check(each, module, torch.randn(2, length)).warnings) == (length != 4)
    assert traces == [True]


@pytest.mark.parametrize("later", [2, 3])
def test_a_flag_that_the_first_call_sets_needs_one_trace_for_later_shapes(later, traces):
    def warming(m, x):
        factor, m.is_warm = later if m.is_warm else 2, True
        return x[:, :-1] * factor * torch.tensor(x.shape[0])

    module = Function(warming)
    each = Tracer(module, None)
    for shape in (2, 4), (3, 6):
        module.is_warm = False
        traces.clear()
        assert bool(check(each, module, torch.randn(shape)).warnings) == (later != 2)
    assert not traces


def test_traces_are_bounded_and_keep_no_tensor_of_the_trace(monkeypatch, traces):
    monkeypatch.setattr(tracer, "_MOST_TRACES", 2)
    monkeypatch.setattr(tracer, "_MOST_UNUSED", 3)
    seen, trace = [], tracer.trace

    def noting(*arguments, **keywords):
        traced = trace(*arguments, **keywords)
        seen.append(weakref.ref(traced.calls[0]))
        return traced

    monkeypatch.setattr(tracer, "trace", noting)
    each = Tracer(module := Function(lambda m, x: x / len(x)), None)
    for rows in 2, 3, 4, 5, 4, 2:
        check(each, module, torch.randn(rows))
    assert traces == [True, True, True, False, True]
    gc.collect()
    assert not any(node() for node in seen)


@pytest.mark.parametrize("name", STOCK if SCALE > 1 else ["DistilBERT"])
def test_a_stock_models_step_is_the_one_that_a_plain_trace_gives(name, traces):
    pytest.importorskip("transformers")
    stock = STOCK[name]
    model = stock.build().train()
    optimizer, names = torch.optim.AdamW(model.parameters()), dict(model.named_parameters()).keys()
    each = Tracer(model, names)
    for batch, length in (4, 4), (3, 7):
        inputs = stock.labelled(model.config, stock.inputs(model.config, batch, length))
        graph = each.graph_for(arguments := Arguments(inputs, inputs, None))
    assert traces == [True]
    ours, theirs = (
        scheduler.compile(training_step(it, optimizer, "step"))
        for it in (graph, capture(model, arguments, names))
    )
    assert [it.op for it in ours.commands] == [it.op for it in theirs.commands]
    assert ours.memory == theirs.memory
    for plan in (ours, theirs) if "random_key" in ours.state else ():
        plan.state["random_key"][...] = 1
    given = {name: it.numpy() for name, it in inputs.items()}
    for _ in range(2):
        assert scheduler.run(ours, given)["output"] == scheduler.run(theirs, given)["output"]


def test_a_size_that_depends_on_values_is_refused_as_in_a_plain_trace():
    graph = Tracer(Function(lambda m, x: x[x > 0].sum()), None).graph_for(arguments_for(torch.randn(5)))
    with pytest.raises(ValueError, match="depends on a tensor's values"):
        forward_pass(graph)
