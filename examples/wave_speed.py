"""Recovers a plate's wave speed from what its edges hear, by gradient descent through the simulation.

One `run(plan)` simulates every shot, goes back through the time steps for the gradient, and takes a step.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from tqdm import tqdm

import scheduler

SHOTS, COURANT, RATE = 6, 0.5, 0.004  # A wave of speed 1 crosses COURANT cells in a time step.
INSIDE = np.s_[1:-1, 1:-1]


def blob(size: int, y: float, x: float, radius: float) -> NDArray[Any]:
    places = np.linspace(0, 1, size, dtype=np.float32)
    return np.asarray(np.exp(-((places[:, None] - y) ** 2 + (places - x) ** 2) / radius**2))


def true_speed(size: int) -> NDArray[Any]:
    return np.asarray(1 + 0.1 * blob(size, 0.35, 0.35, 0.13) - 0.1 * blob(size, 0.65, 0.6, 0.1))


def recordings(p: scheduler.Program, speed: scheduler.View) -> scheduler.View:
    """What the four edges hear at each time step, after a tap at each of several places."""
    size = len(speed)
    steps, ring = 3 * size, 0.4 * np.exp(2j * np.pi * np.arange(SHOTS) / SHOTS)
    taps = p.constant(np.stack([blob(size, 0.5 + at.imag, 0.5 + at.real, 0.04) for at in ring.tolist()]))
    stiffness, heard = (COURANT * speed[INSIDE]) ** 2, p.buffer((SHOTS, steps, 4, size), "float32")
    with p.loop(SHOTS) as shot:
        u, before = taps[shot.index].copy(), taps[shot.index].copy()
        with p.loop(steps) as step:
            laplacian = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[INSIDE]
            after = 2 * u[INSIDE] - before[INSIDE] + stiffness * laplacian
            before[...] = u
            u[INSIDE] = after
            heard[shot.index, step.index] = np.stack([u[2], u[-3], u[:, 2], u[:, -3]])
    return heard


def observe(speed: NDArray[Any], device: str) -> NDArray[Any]:
    p = scheduler.Program()
    p.output("heard", recordings(p, p.constant(speed)))
    return np.asarray(scheduler.run(scheduler.compile(p, device))["heard"])


def descent_program(observed: NDArray[Any]) -> scheduler.Program:
    """It starts from a uniform plate. The steps have momentum, and shrink as the misfit does."""
    p, shape = scheduler.Program(), (observed.shape[-1],) * 2
    speed, velocity = (
        p.state("speed", np.ones(shape, "float32")),
        p.state("velocity", np.zeros(shape, "float32")),
    )
    misfit = p.sum((recordings(p, speed) - observed) ** 2) / float(np.sum(observed**2))
    (gradient,) = p.gradients(misfit, [speed])
    velocity[...] = 0.8 * velocity + gradient / np.max(np.abs(gradient)) * np.sqrt(np.sqrt(misfit))
    speed -= RATE * velocity
    p.output("misfit", misfit)
    return p


def recover(plan: scheduler.Plan, iterations: int) -> tuple[NDArray[Any], list[float]]:
    misfits = []
    with tqdm(range(iterations), desc=f"descending on {plan.device}", unit="step") as progress:
        for _ in progress:
            misfits.append(float(scheduler.run(plan)["misfit"]))
            progress.set_postfix(misfit=f"{misfits[-1]:.1e}", refresh=False)
    return np.array(plan.state["speed"]), misfits


def draw(truth: NDArray[Any], found: NDArray[Any], misfits: list[float], path: Path) -> None:
    figure = Figure(figsize=(10, 3), layout="constrained")
    *plates, curve = figure.subplots(1, 3)
    for axes, speed, title in zip(plates, (truth, found), ("True speed", "Recovered speed"), strict=True):
        image = axes.imshow(speed, cmap="RdBu_r", vmin=0.9, vmax=1.1)
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=plates)
    curve.semilogy(misfits)
    curve.set(title="Misfit at the edges", xlabel="Step of descent")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=96, help="cells along each side")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--memory-budget", help="such as 16MiB; time steps are then run twice")
    parser.add_argument("--picture", type=Path, default=Path("wave_speed.png"))
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    options = parser.parse_args()
    if options.size < 16 or options.iterations < 1:
        parser.error("--size must be at least 16, and --iterations at least 1")
    truth = true_speed(options.size)
    try:
        program = descent_program(observe(truth, options.device))
        plan = scheduler.compile(program, options.device, memory_budget=options.memory_budget)
        found, misfits = recover(plan, options.iterations)
        draw(truth, found, misfits, options.picture)
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))
    left = np.linalg.norm(found - truth) / np.linalg.norm(1 - truth)
    print(f"The misfit fell from {misfits[0]:.1e} to {misfits[-1]:.1e}.")
    print(f"Of the first guess's error in the speed, {left:.0%} is left.")
    print(f"The plan takes {plan.memory.total / 2**20:.1f} MiB. The picture is in {options.picture}.")


if __name__ == "__main__":
    main()
