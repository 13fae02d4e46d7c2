"""Times every way that the cost model knows to run each problem, and shows what its first choice loses.

The model's constants are fitted to these times. It prints a line of JSON for each problem.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import torch

import scheduler
from benchmarks import contest, work
from benchmarks.gpu import card, cases
from pykernels import _native
from pykernels._arrays.libraries import device_view
from pykernels._cuda import LEGACY_STREAM
from scheduler.devices.gpu import Gpu, KernelPreference
from tests.support import gpu

MOST_WAYS = 2 if card.IS_REHEARSAL else 20
CHANNELS_LAST = (0, 2, 3, 1)
# The gates do not have these, so they show whether the model holds beyond them.
OTHER_SHAPES = [
    *((8192, k, n) for k, n in ((768, 768), (768, 3072), (3072, 768))),
    (768, 8192, 3072),
    (128, 2048, 1000),
    (8, 8192, 2048),
    (256, 256, 256),
    (1536, 1536, 1536),
    (3000, 3000, 3000),
    (16, 512, 512, 512),
]


class Problem(NamedTuple):
    name: str
    op: str
    dtype: str
    operands: list[tuple[tuple[int, ...], tuple[int, ...]]]  # The shape and the order in memory; out is last.
    options: dict[str, int]


def problems() -> Iterator[Problem]:
    shapes = cases.SHAPES + OTHER_SHAPES
    for dtype, shape, layout in itertools.product(("bfloat16", "float32"), shapes, ("NN", "NT", "TN")):
        *batch, m, k, n = shape
        plain = tuple(range(len(batch) + 2))
        orders = [(*plain[:-2], *plain[:-3:-1]) if side == "T" else plain for side in layout + "N"]
        operands = list(zip([(*batch, m, k), (*batch, k, n), (*batch, m, n)], orders, strict=True))
        yield Problem(f"matmul {dtype} {'x'.join(map(str, shape))} {layout}", "matmul", dtype, operands, {})
    for (op, roles), layer in itertools.product(work.CONVOLUTIONS.items(), cases.LAYERS):
        operands = [(layer.shapes(cases.BATCH)[role], CHANNELS_LAST) for role in roles]
        options = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        options["beta"] = int(op == "conv2d_backward_data")
        yield Problem(f"{op} {layer}", op, "float16", operands, options)


def ways(problem: Problem, allows_hopper: bool) -> dict[str, _native.Launch]:
    """In the cost model's order."""
    p = scheduler.Program()
    views = [
        p.input(f"operand{at}", [shape[axis] for axis in order], problem.dtype, donate=True).transpose(
            *np.argsort(order)
        )
        for at, (shape, order) in enumerate(problem.operands)
    ]
    getattr(p, problem.op)(*views[:-1], views[-1], **problem.options)
    device, found = Gpu(gpu.context()), {}
    for rank in range(MOST_WAYS):
        launch = device.prepare(p._editor.commands[-1], False, KernelPreference(rank, allows_hopper))
        found.setdefault(launch.kernel, launch)
    return found


def seconds_of(problem: Problem, launches: dict[str, _native.Launch]) -> dict[str, float]:
    def operand(shape: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
        stored = card.random([shape[axis] for axis in order], getattr(torch, problem.dtype))
        return stored.div_(4).permute(*np.argsort(order))

    tensors = list(itertools.starmap(operand, problem.operands))
    copies = len(card.copies_for(sum(tensor.nbytes for tensor in tensors)))
    views = [
        device_view("survey", "an operand", card.ours(tensor.clone()), LEGACY_STREAM, written=True)
        for tensor in tensors * copies
    ]
    return {
        name: _native.time_launch(gpu.context(), launch, views, max(copies, card.FEWEST_CALLS), copies)
        for name, launch in launches.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="for the problems' names: 'conv2d *3x3*'")
    patterns, shares = parser.parse_args().patterns, []
    for problem in problems():
        if any(fnmatchcase(problem.name, pattern) for pattern in patterns):
            launches = ways(problem, allows_hopper=True)
            seconds = seconds_of(problem, launches | dict(list(ways(problem, False).items())[:3]))
            shares.append(min(seconds.values()) / seconds[next(iter(launches))])
            print(json.dumps({"problem": problem.name, "seconds": seconds}), flush=True)
    print(json.dumps({"first choice against the best": contest.geometric_mean(shares), "worst": min(shares)}))


if __name__ == "__main__":
    main()
