"""Seeded random simulations: loops of many rounds over fields, with stencils, borders, sources and exits."""

import numpy as np

import scheduler
from tests.support.arrays import pick


class RandomSimulation:
    """`y` is one number that depends on the views in `read_only`."""

    def __init__(self, rng):
        self.rng, self.p, self.loops = rng, scheduler.Program(), []
        self.shape = pick(rng, (9,), (6, 7), (6, 7), (5, 4, 5))
        shapes = {"start": self.shape, "speed": self.shape, "source": (11, 2)}
        self.inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
        self.read_only = {name: self.p.input(name, shape, "float64") for name, shape in shapes.items()}
        start, speed, self.source = self.read_only.values()
        self.speed = pick(rng, lambda: speed, lambda: np.tanh(speed))()
        self.fields = [start * 0.5, np.sin(start), self.p.fill(self.p.buffer(self.shape, "float64"), 0)]
        self.record, self.total = self.p.copy(np.zeros((11, 2))), self.p.copy(0.0)
        for _ in range(pick(rng, 1, 1, 2)):
            self.loop(pick(rng, 1, 4, 7, 11))
            if self.speed is not speed and rng.random() < 0.5:
                self.speed *= 0.9
        views = [*self.fields, self.record, self.total]
        self.y = sum(np.sum(view * rng.standard_normal(view.shape)) for view in views)

    def loop(self, rounds):
        rng = self.rng
        with self.p.loop(rounds) as loop:
            self.loops.append(loop)
            steps = [self.stencil] * 4 + [self.rolled, self.rotate, self.border, self.inject, self.listen]
            steps += [self.exit, self.lose] + [lambda: self.loop(pick(rng, 2, 3))] * (len(self.loops) < 2)
            for _ in range(rng.integers(1, 6)):
                pick(rng, *steps)()
            if rng.random() < 0.2:
                loop.until(-np.abs(self.total) - self.p.cast(loop.index, "float64"), below=-5.5)
            self.loops.pop()

    def field(self):
        return pick(self.rng, *self.fields)

    def window(self, margin):
        starts = self.rng.integers(margin + 1, size=len(self.shape))
        return tuple(slice(at, size - margin + at) for at, size in zip(starts, self.shape, strict=True))

    def finished(self, terms, speed):
        rng = self.rng
        total = sum((pick(rng, 1, 1, -0.5) * term for term in terms[1:]), terms[0]) / 4
        return pick(rng, lambda: total, lambda: np.tanh(total * terms[0]), lambda: 0.3 * speed * total)()

    def stencil(self):
        margin, source = pick(self.rng, 1, 2, 2, 3), self.field()
        terms = [
            pick(self.rng, source, self.field())[self.window(margin)] for _ in range(self.rng.integers(1, 6))
        ]
        new, target = self.finished(terms, self.speed[self.window(margin)]), self.field()[self.window(margin)]
        if self.loops and self.rng.random() < 0.15:
            self.exit()
        self.p.add(target, new, out=target) if self.rng.random() < 0.4 else self.p.copy(new, out=target)

    def rolled(self):
        rng, source = self.rng, self.field()
        terms = [np.roll(source, pick(rng, 1, -1, 2), int(rng.integers(source.ndim))) for _ in range(3)]
        self.field()[...] = self.finished([source, source[::-1], *terms], self.speed)

    def rotate(self):
        old, present, new = (self.fields[at] for at in self.rng.permutation(3))
        old[...] = present
        present[...] = new

    def border(self):
        field = pick(self.rng, self.field(), self.field().T)
        edge, inner = pick(self.rng, (0, 1), (-1, -2), (slice(0, 4, 2), slice(1, 4, 2)))
        field[edge] = pick(self.rng, 0, field[inner])

    def point(self):
        return self.field()[(*(int(self.rng.integers(size)) for size in self.shape[:-1]), slice(1, 3))]

    def inject(self):
        point = self.point()
        point += np.sin(self.source[pick(self.rng, *self.loops).index])

    def listen(self):
        row = self.record[pick(self.rng, *self.loops).index]
        self.p.add(self.point(), pick(self.rng, 0, row), out=row)

    def lose(self):
        self.total += np.mean(np.cos(self.field()))

    def exit(self):
        rng, index = self.rng, self.loops[-1].index
        conditions = [lambda: index >= int(rng.integers(9)), lambda: np.sum(self.point()) > 1.5]
        pick(rng, self.loops[-1], self.loops[-1], self.loops[0]).exit_if(pick(rng, *conditions)())
