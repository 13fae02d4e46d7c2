"""Fine-tunes a pretrained text classifier from Hugging Face, in a memory budget.

    python examples/fine_tune.py --budget 1200MiB
    python examples/fine_tune.py --data reviews.csv

It saves a checkpoint after each epoch, and goes on from that if it is run again. A CSV file needs the columns
"text" and "label". Without one it learns which part of SciPy a function is from, by its summary.
"""

import argparse
import csv
import importlib
import inspect
import math
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

import scheduler

BATCH, ACCUMULATE, MAX_GRAD_NORM, MAX_TOKENS = 8, 2, 1.0, 128
Example = tuple[str, str]  # A text and its label.


class Training(NamedTuple):
    model: Any
    tokenizer: Any
    optimizer: torch.optim.Optimizer
    schedule: Any


def scipy_summaries() -> list[Example]:
    return [
        (summary.partition("\n\n")[0], part)
        for part in ("linalg", "ndimage", "signal", "stats")
        for _, function in inspect.getmembers(importlib.import_module(f"scipy.{part}"), inspect.isfunction)
        if (summary := inspect.getdoc(function))
    ]


def read_examples(path: Path) -> list[Example]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if len(rows) < 10 or any(row.get("text") is None or not row.get("label") for row in rows):
        raise SystemExit(f'{path} needs ten rows or more, each with the columns "text" and "label"')
    return [(row["text"], row["label"]) for row in rows]


def prepare(name: str, examples: Sequence[Example], epochs: int, rate: float, device: str) -> Training:
    torch.manual_seed(0)
    labels = dict(enumerate(sorted({label for _, label in examples})))
    model = AutoModelForSequenceClassification.from_pretrained(
        name,
        id2label=labels,
        label2id={label: n for n, label in labels.items()},
        ignore_mismatched_sizes=True,
    )
    optimizer = torch.optim.AdamW(model.to(device).parameters(), rate)
    updates = epochs * math.ceil(len(examples) / (BATCH * ACCUMULATE))
    schedule = get_linear_schedule_with_warmup(optimizer, updates // 10, updates)
    return Training(model, AutoTokenizer.from_pretrained(name), optimizer, schedule)


def batches(training: Training, examples: Sequence[Example]) -> Iterator[Any]:
    """Each shape gets a plan, so lengths are rounded up."""
    for start in range(0, len(examples), BATCH):
        texts, labels = zip(*examples[start : start + BATCH], strict=True)
        batch = training.tokenizer(
            list(texts),
            padding=True,
            pad_to_multiple_of=16,
            truncation=True,
            max_length=MAX_TOKENS,
            return_tensors="pt",
        )
        batch["labels"] = torch.tensor([training.model.config.label2id[label] for label in labels])
        yield batch.to(training.model.device)


def train(
    training: Training,
    step: Callable[..., torch.Tensor],
    examples: Sequence[Example],
    epochs: int,
    checkpoint: Path,
) -> list[float]:
    """Returns the losses of the batches that it ran."""
    parts = {"model": training.model, "optimizer": training.optimizer, "schedule": training.schedule}
    saved = torch.load(checkpoint) if checkpoint.exists() else {}
    for name in parts.keys() & saved.keys():
        parts[name].load_state_dict(saved.pop(name))
    losses = []
    for epoch in range(saved.get("epochs", 0), epochs):
        shuffled = random.Random(epoch).sample(examples, len(examples))
        # An epoch ends on an update, since a checkpoint has no gradients.
        while math.ceil(len(shuffled) / BATCH) % ACCUMULATE:
            shuffled += shuffled[:BATCH]
        training.model.train()
        progress = tqdm([*batches(training, shuffled)], f"epoch {epoch + 1}")
        for number, batch in enumerate(progress, 1):
            losses.append(step(**batch).item())
            if number % ACCUMULATE == 0:
                training.schedule.step()
            progress.set_postfix(loss=f"{losses[-1]:.3f}")
        partial = checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()} | {"epochs": epoch + 1}, partial)
        partial.replace(checkpoint)
    return losses


def accuracy(training: Training, examples: Sequence[Example]) -> float:
    """The step has trained the model itself, so PyTorch can evaluate it."""
    model = training.model.eval()
    with torch.no_grad():
        right = [model(**batch).logits.argmax(1) == batch["labels"] for batch in batches(training, examples)]
    return float(torch.cat(right).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased", help="a name on the hub, or a folder"
    )
    parser.add_argument("--data", type=Path, help='a CSV file with the columns "text" and "label"')
    parser.add_argument(
        "--output", type=Path, default=Path("build/fine_tuned"), help="for the model and checkpoint"
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rate", type=float, default=5e-5)
    parser.add_argument("--budget", help="such as 1200MiB")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    examples = read_examples(options.data) if options.data else scipy_summaries()
    random.Random(0).shuffle(examples)
    held_out, rest = examples[: len(examples) // 10], examples[len(examples) // 10 :]
    training = prepare(options.model, examples, options.epochs, options.rate, options.device)
    step = scheduler.TrainStep(
        training.model,
        training.optimizer,
        max_grad_norm=MAX_GRAD_NORM,
        accumulate=ACCUMULATE,
        memory_budget=options.budget,
    )
    options.output.mkdir(parents=True, exist_ok=True)
    train(training, step, rest, options.epochs, options.output / "checkpoint.pt")
    training.model.save_pretrained(options.output)
    training.tokenizer.save_pretrained(options.output)
    print(f"The model is in {options.output}.")
    print(f"It is right on {accuracy(training, held_out):.0%} of {len(held_out)} held-out texts.")


if __name__ == "__main__":
    main()
