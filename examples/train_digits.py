"""Trains a small residual network on scikit-learn's 8x8 digits, with one `run(plan)` a step."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import pykernels as pk
import scheduler
from scheduler import Program, View

BATCH, CHANNELS, BLOCKS, CLASSES = 64, 32, 2, 10
LEARNING_RATE, MOMENTUM = 0.05, 0.9

Weights = dict[str, NDArray[np.float32]]


def initial_weights(rng: np.random.Generator) -> Weights:
    shapes: dict[str, tuple[int, ...]] = {"stem": (CHANNELS, 1, 3, 3)}
    for block in range(BLOCKS):
        shapes[f"block{block}.first"] = shapes[f"block{block}.second"] = (CHANNELS, CHANNELS, 3, 3)
    shapes |= {"shrink": (CHANNELS, CHANNELS, 3, 3), "classify": (CLASSES, CHANNELS * 4 * 4)}
    weights = {}
    for name, shape in shapes.items():
        gain = 0.1 if name.endswith("second") else 1  # Each block starts close to the identity.
        weights[name] = rng.normal(0, gain * math.sqrt(2 / math.prod(shape[1:])), shape).astype(np.float32)
        weights[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    return weights


def network(p: Program, images: View, w: dict[str, View]) -> View:
    def conv(x: View, name: str, **options: Any) -> View:
        return p.conv2d(x, w[name], bias=w[f"{name}.bias"], padding=1, name=name, **options)

    x = conv(images, "stem", activation="relu")
    for block in range(BLOCKS):
        x = p.relu(x + conv(conv(x, f"block{block}.first", activation="relu"), f"block{block}.second"))
    x = conv(x, "shrink", stride=2, activation="relu")
    features = x.transpose(0, 2, 3, 1).reshape(len(images), -1)
    return p.matmul(features, w["classify"].T, bias=w["classify.bias"])


def training_program(weights: Weights, batch: int = BATCH) -> Program:
    p = Program()
    w = {name: p.state(name, array) for name, array in weights.items()}
    logits = network(p, p.input("images", (batch, 1, 8, 8), "float32"), w)
    loss = p.cross_entropy(logits, p.input("labels", (batch,), "int64"))
    p.output("loss", loss)
    rate = p.input("rate", (), "float32")
    for name, gradient in zip(w, p.gradients(loss, list(w.values())), strict=True):
        velocity = p.state(f"{name}.velocity", np.zeros_like(weights[name]))
        p.add(gradient, velocity, alpha=MOMENTUM, out=velocity)
        w[name] -= rate * velocity
    return p


def evaluation_program(weights: Weights, count: int) -> Program:
    p = Program()
    w = {name: p.state(name, array) for name, array in weights.items()}
    p.output("logits", network(p, p.input("images", (count, 1, 8, 8), "float32"), w))
    return p


def load_data() -> list[NDArray[Any]]:
    """Training images, held-out images, and the labels of each."""
    pixels, digits = load_digits(return_X_y=True)
    images = (pixels / 8 - 0.6).astype(np.float32).reshape(-1, 1, 8, 8)
    return list(
        train_test_split(images, digits.astype(np.int64), test_size=0.25, stratify=digits, random_state=0)
    )


def train(
    plan: scheduler.Plan, images: NDArray[Any], labels: NDArray[Any], epochs: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Returns the last step's inputs."""
    usable = len(images) // BATCH * BATCH
    batches = np.concatenate([rng.permutation(len(images))[:usable] for _ in range(epochs)])
    steps = batches.reshape(-1, BATCH)
    # With disable=None the bar is drawn only on a terminal.
    with tqdm(steps, desc=f"training on {plan.device}", unit="step", disable=None) as progress:
        for step, chosen in enumerate(progress):
            done = step / len(steps)
            rate = LEARNING_RATE * min(10 * done, 1 - done)  # A short warm-up, then a linear decay.
            inputs = {"images": images[chosen], "labels": labels[chosen], "rate": rate}
            loss = scheduler.run(plan, inputs)["loss"]
            progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return inputs


def milliseconds(step: Callable[[], object]) -> float:
    """The median of a few calls."""
    times = []
    for _ in range(15):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training set")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights and the batches")
    parser.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    parser.add_argument("--explain", action="store_true", help="also print the training plan")
    options = parser.parse_args()
    if options.epochs < 1 or options.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")

    device = options.device or ("cuda" if "cuda:0" in pk.devices() else "cpu")
    rng = np.random.default_rng(options.seed)
    images, test_images, labels, test_labels = load_data()
    weights = initial_weights(rng)
    program = training_program(weights)
    try:
        training = scheduler.compile(program, device)
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))
    evaluation = scheduler.compile(
        evaluation_program(weights, len(test_images)), device, share_state=training
    )
    if options.explain:
        print(training.explain())

    inputs = train(training, images, labels, options.epochs, rng)
    right = scheduler.run(evaluation, {"images": test_images})["logits"].argmax(axis=1) == test_labels
    print(f"held-out accuracy: {right.mean():.2%} ({right.sum()} of {len(right)}), on {training.device}\n")
    plain = scheduler.compile(program, device, optimize=False)
    print(f"{'':16}{'time a step':>12}{'commands':>10}{'working memory':>16}")
    for title, plan, nbytes, meaning in (
        ("without passes", plain, plain.memory.lower_bound, "the peak of the live values"),
        ("with passes", training, training.memory.arena, "the plan's arena"),
    ):
        each = milliseconds(partial(scheduler.run, plan, inputs | {"rate": 0}))
        print(f"{title:16}{each:9.2f} ms{len(plan.commands):10}{nbytes / 1024:12,.0f} KiB  {meaning}")


if __name__ == "__main__":
    main()
