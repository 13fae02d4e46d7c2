"""Stock models under "strict". Dynamo is slow, so most of them run only with PYKERNELS_TEST_SCALE."""

import pytest
import torch

import scheduler
from scheduler.planner import cutting
from tests.support.arrays import SCALE
from tests.support.compiled import check_model, compiled
from tests.support.stock_models import PLAIN, STOCK, without_dropout

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SHAPES = [(3, 7), (2, 9), (4, 6)] if SCALE > 1 else [(3, 7)]


@pytest.fixture(autouse=True)
def _many_pieces(monkeypatch):
    monkeypatch.setattr(cutting, "LEAST_PIECE_BYTES", 2000)


@pytest.mark.parametrize("name", STOCK if SCALE > 1 else ["Whisper's encoder"])
@torch.no_grad()
def test_inference(name):
    model = STOCK[name].build()
    batches = [STOCK[name].inputs(model.config, *shape) for shape in SHAPES]
    check_model(STOCK[name].inferring(model), *batches, freeze=True)


@pytest.mark.parametrize("name", STOCK if SCALE > 1 else ["SmolLM2"])
def test_training(name):
    stock = STOCK[name]
    model = without_dropout(stock.build()).train()
    check_model(model, *(stock.labelled(model.config, stock.inputs(model.config, *each)) for each in SHAPES))


@pytest.mark.parametrize("name", PLAIN if SCALE > 1 else ["LSTM"])
@torch._dynamo.config.patch(allow_rnn=True)
def test_pytorchs_own_layers(name):
    model, inputs = PLAIN[name]()
    batches = [inputs(*shape) for shape in SHAPES]
    with torch.no_grad():
        check_model(model.eval(), *batches)
    check_model(without_dropout(model).train(), *(x | {"labels": model(**x).argmin(1)} for x in batches))


@pytest.mark.parametrize("cache", ["static", "dynamic"] if SCALE > 1 else ["static"])
@pytest.mark.parametrize("name", ["GPT-2", "SmolLM2", "T5"] if SCALE > 1 else ["GPT-2"])
def test_generate(name, cache):
    model, prompt = STOCK[name].build(), torch.randint(3, 50, (1, 4))
    with torch.no_grad():  # Or a tied model would only repeat its last token.
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    model.forward = compiled(model.forward)
    with scheduler.record_plans() as plans:
        assert model.generate(prompt, cache_implementation=cache, **options).tolist() == expected.tolist()
    assert len(plans) >= 8
    assert cache == "dynamic" or plans[-1] in plans[:-1]
