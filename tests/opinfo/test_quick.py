"""A few samples of an entry for each kind of rule. `make test-opinfo` runs all the entries."""

import pytest

from scheduler.frontends.aten import RULES
from tests.opinfo.checking import AGREES, CRASHED, REFUSED, SHAPE_ONLY, WRONG, check
from tests.opinfo.samples import ENTRIES

QUICK = {
    "float32": """
        addmv as_strided cdist cumprod diag_embed diagonal_scatter einsum index_add index_fill
        linalg.vector_norm linspace logsumexp masked_scatter native_batch_norm native_layer_norm resize_ roll
        scatter_reduce.mean topk unfold nn.functional.adaptive_max_pool2d nn.functional.avg_pool3d
        nn.functional.bilinear nn.functional.conv_transpose2d nn.functional.embedding_bag
        nn.functional.interpolate.bicubic nn.functional.max_pool3d nn.functional.max_unpool2d
        nn.functional.rms_norm
    """,
    "ties": "clamp fmax sinc xlogy div.trunc_rounding nn.functional.multi_margin_loss",
    "int64": "div.floor_rounding clamp __getitem__ bitwise_left_shift",
    "bool": "add any scatter_add",
    "bfloat16": "lerp var_mean",
}


def kinds_of(name, suite="float32"):
    verdicts = check(ENTRIES[name], suite, 3)
    return {each.kind for each in verdicts}, [each.detail for each in verdicts]


@pytest.mark.parametrize(
    ("suite", "name"), [(suite, name) for suite in QUICK for name in QUICK[suite].split()]
)
def test_results_and_gradients_are_pytorchs(suite, name):
    kinds, details = kinds_of(name, suite)
    assert kinds == {AGREES}, details


def test_random_and_refused_entries_are_counted_apart():
    assert kinds_of("randn_like")[0] == {SHAPE_ONLY}
    assert kinds_of("linalg.inv")[0] == {REFUSED}


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda c, x: c.emit("sin", x) * 1.001, WRONG),
        (lambda c, x: c.detached(c.emit("sin", x)), WRONG),
        (lambda c, x: x.missing, CRASHED),
    ],
    ids=["result", "gradient", "crash"],
)
def test_a_planted_fault_is_found(monkeypatch, fault, kind):
    monkeypatch.setitem(RULES, "aten.sin", fault)
    assert kinds_of("sin")[0] == {kind}
