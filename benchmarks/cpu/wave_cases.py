"""The gradient of a simulated wave in its speed, written in the ways that a user might write it."""

from functools import partial

import numpy as np

import scheduler

FORMS = ("slices", "three fields", "rolls")  # The last has periodic borders, and the others fixed ones.
COURANT_SQUARED = 0.2
INSIDE = np.s_[1:-1, 1:-1]


def inputs(size, dtype="float32"):
    rng = np.random.default_rng(0)
    start = np.pad(rng.standard_normal((size - 2, size - 2)), 1)
    return {"speed": rng.uniform(0.9, 1.1, start.shape).astype(dtype), "start": start.astype(dtype)}


def sliced_laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[INSIDE]


def rolled_laplacian(library, u):
    roll = library.roll
    return roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1) - 4 * u


def program(form, size, steps, dtype="float32"):
    p = scheduler.Program()
    speed, start = (p.input(name, (size, size), dtype) for name in ("speed", "start"))
    stiffness, u, before, after = COURANT_SQUARED * speed * speed, start.copy(), start.copy(), start.copy()
    with p.loop(steps):
        if form == "rolls":
            new = 2 * u - before + stiffness * rolled_laplacian(np, u)
        else:
            new = 2 * u[INSIDE] - before[INSIDE] + stiffness[INSIDE] * sliced_laplacian(u)
        if form == "three fields":
            after[INSIDE] = new
        before[...] = u
        u[INSIDE if form == "slices" else ...] = after if form == "three fields" else new
    energy = np.sum(u * u)
    p.output("energy", energy)
    p.output("gradient", p.gradients(energy, [speed])[0])
    return p


def with_jax(jax, form, steps, given):
    """`jit` of `grad` of `scan`. XLA's speed depends on the spelling, so there are several."""
    jnp = jax.numpy

    def rolled(stiffness, before, u):
        return 2 * u - before + stiffness * rolled_laplacian(jnp, u)

    def inside(stiffness, before, u):
        return 2 * u[INSIDE] - before[INSIDE] + stiffness[INSIDE] * sliced_laplacian(u)

    def padded(stiffness, before, u):
        return 2 * u - before + stiffness * sliced_laplacian(jnp.pad(u, 1))

    spellings = {
        "at": lambda stiffness, before, u: u.at[INSIDE].set(inside(stiffness, before, u)),
        "pad after": lambda *fields: jnp.pad(inside(*fields), 1),
        "pad before": padded,
    }

    def energy(step, unroll, speed, start):
        part = INSIDE if step is padded else ...
        stiffness, u = (COURANT_SQUARED * speed * speed)[part], start[part]

        def scanned(fields, _):
            return (fields[1], step(stiffness, *fields)), None

        return jnp.sum(jax.lax.scan(scanned, (u, u), length=steps, unroll=unroll)[0][1] ** 2)

    def call(step, unroll):
        gradient = jax.jit(jax.grad(partial(energy, step, unroll)))
        return lambda: gradient(*arrays).block_until_ready()

    arrays = [jax.device_put(array, jax.devices("cpu")[0]) for array in given.values()]
    chosen = {"rolls": rolled} if form == "rolls" else spellings
    return {f"JAX ({name}, unroll {n})": call(step, n) for name, step in chosen.items() for n in (1, 2)}
