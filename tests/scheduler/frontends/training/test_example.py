"""The fine-tuning example, on a tiny model, against the same loop with PyTorch's step."""

import pytest
import torch

import scheduler
from tests.support.stock_models import STOCK
from tests.support.train_steps import EagerStep

transformers = pytest.importorskip("transformers")
fine_tune = pytest.importorskip("examples.fine_tune")

WORDS = ["good", "fine", "bad", "poor", "a", "film"]
EXAMPLES = [(f"a {WORDS[n % 4]} film " * (1 + 5 * (n == 7)), "yes" if n % 4 < 2 else "no") for n in range(27)]
OPTIONS = {"max_grad_norm": fine_tune.MAX_GRAD_NORM, "accumulate": fine_tune.ACCUMULATE}


@pytest.fixture
def folder(tmp_path):
    config = transformers.DistilBertConfig(
        **STOCK["DistilBERT"].tiny, dropout=0, attention_dropout=0, seq_classif_dropout=0
    )
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.DistilBertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)}).save_pretrained(
        tmp_path
    )
    return tmp_path


@pytest.mark.usefixtures("plain_traces")
def test_its_losses_are_pytorchs_across_a_resume(folder, place):
    def losses(kind, epochs):
        training = fine_tune.prepare(folder, EXAMPLES, 6, 0.01, place)
        step = kind(training.model, training.optimizer, **OPTIONS)
        return fine_tune.train(training, step, EXAMPLES, epochs, folder / f"{kind.__name__}.pt")

    ours, expected = losses(scheduler.TrainStep, 1) + losses(scheduler.TrainStep, 2), losses(EagerStep, 2)
    assert len(ours) == 8
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=0)


def test_it_reads_a_file_from_a_spreadsheet(tmp_path):
    path = tmp_path / "data.csv"
    path.write_bytes(("label,text\r\n" + 'yes,"café, ""good""\nfilm"\r\n' * 10 + "\r\n").encode("utf-8-sig"))
    assert fine_tune.read_examples(path) == [('café, "good"\nfilm', "yes")] * 10
    path.write_text("review,stars\n" + "good,5\n" * 10)
    with pytest.raises(SystemExit, match='columns "text" and "label"'):
        fine_tune.read_examples(path)
