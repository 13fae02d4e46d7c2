"""Trains the digits network in float32, bfloat16 and float16, and then runs the float32 one in int8."""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np

import scheduler
from examples import train_digits as digits


class Outcome(NamedTuple):
    accuracy: float
    arena: int
    milliseconds: float


def outcomes(device: str, seed: int) -> dict[str, Outcome]:
    images, test_images, labels, test_labels = digits.load_data()
    held_out, found = {"images": test_images}, {}

    def accuracy(plan: scheduler.Plan) -> float:
        return float(np.mean(scheduler.run(plan, held_out)["logits"].argmax(axis=1) == test_labels))

    for dtype in ("float16", "bfloat16", "float32"):
        rng = np.random.default_rng(seed)
        weights = digits.initial_weights(rng)
        programs = [digits.training_program(weights), digits.evaluation_program(weights, len(test_images))]
        if dtype != "float32":
            programs = [scheduler.convert(program, dtype) for program in programs]
        training = scheduler.compile(programs[0], device)
        inputs = digits.train(training, images, labels, 20, rng)
        right = accuracy(scheduler.compile(programs[1], device, share_state=training))
        step = digits.milliseconds(partial(scheduler.run, training, inputs | {"rate": 0}))
        found[f"{dtype} training"] = Outcome(right, training.memory.arena, step)

    trained = {name: np.array(training.state[name]) for name in weights}
    inference = digits.evaluation_program(trained, len(test_images))
    in_int8 = scheduler.convert(inference, "int8", calibration=[{"images": images[: len(test_images)]}])
    for dtype, program in (("float32", inference), ("int8", in_int8)):
        plan = scheduler.compile(program, device)
        step = digits.milliseconds(partial(scheduler.run, plan, held_out))
        found[f"{dtype} inference"] = Outcome(accuracy(plan), plan.memory.arena, step)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights and the batches")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    options = parser.parse_args()
    found = outcomes(options.device, options.seed)
    print(f"{'':20}{'held-out accuracy':>18}{'arena':>12}{'time a run':>12}")
    for title, (accuracy, arena, each) in found.items():
        print(f"{title:20}{accuracy:18.2%}{arena / 1024:8,.0f} KiB{each:9.2f} ms")


if __name__ == "__main__":
    main()
