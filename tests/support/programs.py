"""Seeded random programs, dense in what optimisers get wrong: overlapping views, fills in any position,
copies, chains, repeats, sums of products, writes to state and donated inputs, and loops that carry values."""

from itertools import count
from math import prod

import numpy as np

import pykernels as pk
import scheduler
from scheduler.ir.regions import overlaps
from tests.support.arrays import pick
from tests.support.interpreter import element_numbers

MATRICES = ((3, 3), (3, 3), (3, 3), (3, 4), (4, 3), (4, 6))
IMAGE = (1, 2, 3, 2)


class RandomProgram:
    """`exits` makes many loops, with exits in them. Without it, `differentiable` leaves loops out.

    `inputs["rows"]` holds the indices for take_rows.
    """

    def __init__(self, rng, differentiable=False, exits=False):
        self.rng, self.p, self.differentiable = rng, scheduler.Program(), differentiable
        self.inputs = {name: self.values(pick(rng, *MATRICES)) for name in ("x", "donated")}
        self.inputs |= {
            "image": self.values(IMAGE),
            "wide": self.values((4, 6)),
            "rows": rng.integers(3, size=3),
        }
        declared = {
            name: self.p.input(name, array.shape, array.dtype, donate=name == "donated")
            for name, array in self.inputs.items()
        }
        self.rows, self.read_only = (
            declared.pop("rows"),
            {name: declared[name] for name in ("x", "image", "wide")},
        )
        self.views = [*declared.values(), self.p.constant(self.values((4, 6)))]
        self.views += [self.p.state(name, self.values(pick(rng, *MATRICES, IMAGE))) for name in ("v", "w")]
        if differentiable:  # Recent views are used the most.
            self.views.reverse()
        self.written = {view.buffer: np.ones(view.size, bool) for view in self.views}
        self.has_exits, self.loops = exits, []
        self.written_at_exit = {}  # For each open loop, at its first exit.
        self.add_commands(rng.integers(2, 16))
        self.results = [self.readable() for _ in range(rng.integers(1, 4))]
        for index, view in enumerate(self.results):
            self.p.output(f"y{index}", view)

    def values(self, shape):
        return self.rng.standard_normal(shape)

    # Views.

    def recent(self, views):
        return views[-min(len(views), self.rng.geometric(0.45))]

    def is_written(self, view):
        return self.written[view.buffer][element_numbers(view)].all()

    def span(self, size, length):
        step = pick(self.rng, 1, 1, 1, 2) if size >= 2 * length - 1 else 1
        start = self.rng.integers(size - (length - 1) * step)
        return slice(start, start + (length - 1) * step + 1, step)

    def part_of(self, view, shape):
        """A random view of this shape inside `view`, or None if there is no room."""
        rng = self.rng
        if view.shape == shape and rng.random() < 0.8:
            return view
        view = view.T if rng.random() < 0.2 else view
        if view.ndim == len(shape) and all(np.greater_equal(view.shape, shape)):
            view = view[tuple(map(self.span, view.shape, shape))]
        elif view.size >= prod(shape) and rng.random() < 0.4:
            view = view.reshape(-1)[self.span(view.size, prod(shape))].reshape(shape)
        else:
            return None
        return view[::-1] if shape and rng.random() < 0.1 else view

    def readable(self, shape=None):
        for tries in count():
            view = self.recent(self.views) if tries < 20 else pick(self.rng, *self.views)
            view = view if shape is None else self.part_of(view, shape)
            if view is not None and self.is_written(view):
                return view

    def writable(self, shape, must_hold_values=False):
        for _ in range(20):
            view = self.part_of(pick(self.rng, self.recent(self.views), pick(self.rng, *self.views)), shape)
            if (
                view is not None
                and not view.buffer.is_read_only
                and (self.is_written(view) or not must_hold_values)
            ):
                return view
        return self.note(self.p.copy(self.readable(shape)))

    def out(self, shape):
        return self.writable(shape) if self.rng.random() < 0.35 else None

    def note(self, view):
        self.written.setdefault(view.buffer, np.zeros(view.buffer.size, bool))[element_numbers(view)] = True
        self.views.append(view)
        return view

    def shape(self):
        recent = self.recent(self.views).shape
        return recent if recent in (*MATRICES, IMAGE) else pick(self.rng, *MATRICES)

    # Commands.

    def add_commands(self, how_many):
        steps = [self.copy] * 4 + [self.unary, self.binary, self.sum_of_products, self.fill] * 2
        steps += [self.buffer, self.product, self.reduce, self.gather, self.update, self.statistics]
        steps += [self.chain, self.layer, self.repeat, self.known, self.concatenate, self.scatter, self.total]
        steps += [self.by_round] * 8 * bool(self.loops)
        if self.has_exits:
            steps += (
                [self.exit, self.around_exit] * 8 + [self.maybe_loop] * 4 if self.loops else [self.loop] * 10
            )
        for _ in range(how_many):
            pick(self.rng, *steps, self.maybe_loop)()

    def buffer(self):
        view = self.p.buffer(pick(self.rng, *MATRICES), "float64", contiguous=self.rng.random() < 0.2)
        self.written[view.buffer] = np.zeros(view.size, bool)
        self.views.append(view)
        if self.rng.random() < 0.6:
            self.note(self.p.fill(view, 0))

    def fill(self):
        self.note(self.p.fill(self.writable(self.shape()), pick(self.rng, 0, 0, 0, 1.5)))

    def copy(self):
        shape = self.shape()
        out = self.writable(shape) if self.rng.random() < 0.5 else None
        self.note(self.p.copy(self.readable(shape), alpha=pick(self.rng, 1, 1, 1, -2), out=out))

    def unary(self):
        shape, p = self.shape(), self.p
        self.note(
            pick(self.rng, p.tanh, p.relu, p.sigmoid, p.log_softmax)(
                self.readable(shape), out=self.out(shape)
            )
        )

    def binary(self):
        shape, p = self.shape(), self.p
        other = pick(self.rng, shape, shape, shape, shape[-1:], ())
        op = pick(self.rng, p.add, p.sub, p.mul, p.tanh_backward)
        self.note(op(self.readable(shape), self.readable(other), out=self.out(shape)))

    def product(self, shape=None):
        rng, p = self.rng, self.p
        shape, may_write_a_view = shape or self.shape(), shape is None or rng.random() < 0.1
        beta = pick(rng, 0, 0, 1, -0.5) if may_write_a_view else 0
        out = (
            self.writable(shape, must_hold_values=True)
            if beta
            else self.out(shape)
            if may_write_a_view
            else None
        )
        options = {"out": out, "alpha": pick(rng, 1, 1, 1, 0.5, 0), "beta": beta}
        extras = {"activation": pick(rng, None, None, None, None, "relu", "gelu")}
        extras["bias"] = self.readable(shape[1:2]) if rng.random() < 0.2 else None
        if shape == IMAGE:
            image, weights = self.readable(IMAGE), self.readable((2, 2, 3, 1))
            if rng.random() < 0.5:
                return self.note(p.conv2d(image, weights, padding=(1, 0), **options, **extras))
            return self.note(
                p.conv2d_backward_data(image, weights, input_shape=IMAGE, padding=(1, 0), **options)
            )
        right = self.readable((3, shape[1]))
        if rng.random() < 0.2:
            sparse = pk.SparseMatrix(self.values((shape[0], 3)) * (rng.random((shape[0], 3)) < 0.6))
            return self.note(p.spmv(sparse, right, **options))
        return self.note(p.matmul(self.readable((shape[0], 3)), right, **options, **extras))

    def sum_of_products(self):
        shape, rng = self.shape(), self.rng
        makers = [
            lambda: self.product(shape),
            pick(rng, lambda: self.product(shape), lambda: self.readable(shape)),
        ]
        terms = []
        for index in rng.permutation(2):
            terms.append(makers[index]())
            if rng.random() < 0.6:
                self.views.pop() if index == 0 else None  # Nothing else will read it.
            if rng.random() < 0.25:
                pick(rng, self.copy, self.fill, self.unary, self.gather)()
        a, b = (terms[index] for index in rng.permutation(2))
        out = a if rng.random() < 0.4 and not a.buffer.is_read_only else self.out(shape)
        self.note(pick(rng, self.p.add, self.p.sub)(a, b, alpha=pick(rng, 1, 1, -0.5, 0), out=out))

    def update(self):
        target = self.writable(self.shape(), must_hold_values=True)
        new = target - self.product(target.shape) if self.rng.random() < 0.5 else self.p.tanh(target)
        if self.rng.random() < 0.3:
            pick(self.rng, self.gather, self.fill, self.copy)()
        target[...] = new

    def reduce(self):
        a, p = self.readable(self.shape()), self.p
        folded = self.note(pick(self.rng, p.sum, p.mean, p.max)(a, self.rng.integers(a.ndim), keepdims=True))
        self.note(p.add(a, folded, out=self.out(a.shape)))

    def statistics(self):
        """Two results. Each may go to any view, and be used, overwritten or left unread."""
        rng, p, axis = self.rng, self.p, int(self.rng.integers(2))
        x = p.constant(self.values((3, 3))) if rng.random() < 0.15 else self.readable((3, 3))
        shape = (3, 1) if axis else (1, 3)
        is_moments = self.differentiable or rng.random() < 0.7
        operands = [x] if is_moments else [x, self.readable((3, 3)), self.readable(shape)]
        op, attributes = ("moments", {"axis": (axis,)}) if is_moments else ("centred_sums", {})
        for _ in range(pick(rng, 1, 1, 2)):
            outs = [self.out(shape) for _ in range(2)]
            if None not in outs and overlaps(*outs):
                outs[1] = None
            outs = [p.buffer(shape, "float64") if out is None else out for out in outs]
            p._editor.emit_all(op, operands, outs, **attributes)
            for out in outs:
                self.note(out)
            for out in outs:
                if rng.random() < 0.2:
                    self.note(p.copy(out, out=self.writable(shape)))
                if rng.random() < 0.6:
                    self.note(p.add(self.readable((3, 3)), out, out=self.out((3, 3))))
                if rng.random() < 0.2:
                    pick(rng, lambda view: p.fill(view, 0), lambda view: p.tanh(view, out=view))(out)

    def gather(self):
        self.note(self.p.take_rows(self.readable((3, 3)), self.rows, out=self.out((3, 3))))

    def hidden(self, view):
        """Usually nothing else will read it."""
        if self.rng.random() < 0.8:
            self.views.pop()
        if self.rng.random() < 0.2:
            pick(self.rng, self.copy, self.fill, self.unary, self.gather)()
        return view

    def chain(self):
        rng, p, shape = self.rng, self.p, self.shape()
        value = self.readable(shape)
        links = [
            lambda a, out: p.tanh(a, out=out),
            lambda a, out: p.mul(a, a, out=out),
            lambda a, out: p.div(a, 4, out=out),
            lambda a, out: p.copy(a, out=out),
            lambda a, out: p.sub(self.readable(pick(rng, shape, shape[-1:])), a, alpha=0.5, out=out),
            lambda a, out: p.where(p.isfinite(a), self.readable(shape), 2, out=out),
            lambda a, out: p.relu(a[::-1], out=out),
        ]
        for _ in range(rng.integers(1, 4)):
            value = self.hidden(
                self.note(pick(rng, *links)(value, self.out(shape) if rng.random() < 0.3 else None))
            )
        self.note(pick(rng, *links)(value, self.out(shape)))

    def layer(self):
        rng, p = self.rng, self.p
        value = self.product(pick(rng, self.shape(), None))
        shape = value.shape
        bias = (shape[1], 1, 1) if shape == IMAGE else shape[1:]
        links = [
            lambda a, out: p.mul(-0.5, a, out=out),
            lambda a, out: p.add(a, self.readable(pick(rng, bias, bias, shape)), out=out),
            lambda a, out: p.sub(self.readable(bias), a, out=out),
            lambda a, out: p.relu(a, out=out),
            lambda a, out: p.copy(a.T if shape == (3, 3) else a, out=out),
        ]
        for link in links:
            if rng.random() < 0.55:
                value = self.note(link(self.hidden(value), self.out(shape)))

    def repeat(self):
        shape, p = self.shape(), self.p
        a, b, op = self.readable(shape), self.readable(shape), pick(self.rng, p.mul, p.log_softmax_backward)
        self.note(op(a, b, out=self.out(shape)))
        if self.rng.random() < 0.5:
            pick(self.rng, self.copy, self.fill, self.unary, self.maybe_loop)()
        self.note(op(a, b, out=self.out(shape)))

    def known(self):
        rng, p = self.rng, self.p
        if rng.random() < 0.5:
            first, second = p.constant(self.values((3, 3))), p.constant(self.values((4, 3)))
            self.note(pick(rng, p.add, p.matmul)(first.T, second[1:], out=self.out((3, 3))))
        else:
            rows = pick(rng, [0, 1, 2], [3, 2, 1], [2, 2, 2], [0, -1, 2], [1, 0, 3])
            self.note(p.take_rows(self.readable((4, 3)), rows, padding_index=-1, out=self.out((3, 3))))

    def concatenate(self):
        parts = [self.hidden(self.product((4, 3))) for _ in range(2)]
        joined = self.p.buffer((4, 6), "float64")
        for part, columns in zip(parts, pick(self.rng, np.s_[:3, 3:], np.s_[1::2, ::2]), strict=True):
            joined[:, columns] = part
        self.note(joined)

    def scatter(self):
        product = self.hidden(self.product((4, 6)))
        for columns in pick(self.rng, np.s_[:3, 3:], np.s_[:3, 2:5], np.s_[1::2,]):
            target = self.writable((4, 3), must_hold_values=True)
            self.note(self.p.add(target, product[:, columns], out=pick(self.rng, target, target, None)))

    def total(self):
        target = self.writable((3,), must_hold_values=True)
        folded = pick(self.rng, self.p.sum, self.p.mean)(self.readable((4, 3)), 0)
        self.note(self.p.add(target, folded, alpha=pick(self.rng, 1, -0.5), out=target))

    def by_round(self):
        rng, p = self.rng, self.p

        def part(table):
            index = pick(rng, *self.loops).index
            return pick(rng, table, table.T, table[::-1])[index]

        source = part(self.readable((3, 3))) if rng.random() < 0.7 else self.readable((3,))
        if rng.random() < 0.4:
            self.note(p.add(self.readable((3, 3)), source, out=self.out((3, 3))))
            return
        table = self.writable((3, 3), must_hold_values=True)
        target = part(table)
        pick(rng, p.copy, p.tanh, lambda a, out: p.add(a, out, out=out))(source, out=target)
        self.note(table)

    def maybe_loop(self):
        is_straight = self.differentiable and not self.has_exits
        self.copy() if is_straight or len(self.p._editor.scope) > 1 else self.loop()

    def loop(self):
        with self.p.loop(self.rng.integers(1, 4)) as loop:
            self.loops.append(loop)
            self.add_commands(self.rng.integers(1, 6))
            self.loops.pop()
            if self.rng.random() < 0.3:
                loop.until(self.readable(()), below=-0.123)
        self.views = [view for view in self.views if len(view.buffer.scope) <= len(self.p._editor.scope)]
        self.written |= self.written_at_exit.pop(loop, {})
        if self.has_exits and self.rng.random() < 0.3:
            self.note(self.readable((3, 3)) + self.p.cast(loop.count, "float64"))

    def exit(self):
        """Of any open loop. Its condition is known beforehand, or depends on the round or on a value."""
        rng, depth = self.rng, pick(self.rng, -1, -1, 0)
        conditions = [
            lambda: self.readable(()) < -0.123,
            lambda: self.p.sum(self.readable((3, 3))) > 1.234,
            lambda: np.equal(pick(rng, *self.loops).index, int(rng.integers(3))),
            lambda: self.p.constant(rng.random((3, 1)) < 0.3)[pick(rng, self.loops[-1].index, 0)],
        ]
        self.loops[depth].exit_if(pick(rng, *conditions)())
        for loop in self.loops[depth:]:
            self.written_at_exit.setdefault(loop, {each: mask.copy() for each, mask in self.written.items()})

    def around_exit(self):
        """Two steps that passes would join, or of which they would drop the first, but for the exit."""
        rng, p, shape = self.rng, self.p, self.shape()
        target = self.writable(shape, must_hold_values=True)
        made = pick(
            rng,
            lambda: p.tanh(target),
            lambda: p.tanh(self.readable(shape), out=target),
            lambda: p.fill(target, 0),
            lambda: self.product(shape),
        )()
        self.exit()
        pick(
            rng,
            lambda: p.copy(made, out=target),
            lambda: p.relu(made, out=target),
            lambda: p.add(target, made, out=target),
            lambda: p.add(target, self.product(shape), out=target),
            lambda: p.copy(self.readable(shape), out=target),
        )()
        self.note(target)
