"""Makes a module from a seed, a statement at a time, keeping only what eager PyTorch accepts."""

import itertools
import math
import random
import re
import warnings
from functools import cached_property

import torch

from tests.random_modules import prelude, statements
from tests.random_modules.case import INFERENCE, NO_GRAD, TRAINING, Case, names_in, run_eagerly
from tests.random_modules.watching import Defined, is_alias

_MOST_TRIES = 1000  # After some statements eager PyTorch rejects every other.
_LARGEST = 400  # Elements in a tensor.
_TYPES = {getattr(prelude, name): name for name in ("f64", "f32", "f16", "bf16", "i64", "i32")}
_TYPES[torch.bool] = "torch.bool"
_WEIGHTS = {"VIEWS": 20, "SOMETIMES_VIEWS": 8, "WRITES": 26, "ASSIGNMENTS": 3, "ELEMENTWISE": 15}
_WEIGHTS |= {"REDUCTIONS": 7, "COPIES": 5, "PRODUCTS": 4, "LAYERS": 11}


def _forms(table):
    """Pairs of the operand's ranks and the text."""
    lines = (re.fullmatch(r"(?:(\d+): )?(.*)", line.strip()) for line in table.strip().splitlines())
    return [([*map(int, line[1] or "012345")], line[2]) for line in lines]


FORMS = {name: _forms(getattr(statements, name)) for name in (*_WEIGHTS, "OPTIMIZERS")}


def generate(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for attempt in itertools.count():
            try:
                case = _Draft(random.Random(f"{seed} {attempt}")).finished()
            except RuntimeError:  # A statement that was dropped had let a later one pass.
                continue
            if case and is_defined(case, INFERENCE) and is_defined(case, TRAINING):
                return case


def is_defined(case, task):
    try:
        list(run_eagerly(case, task, Defined()))
    except Exception:
        return False
    return True


def _chosen(rng, text):
    while "«" in text:
        text = re.sub("«([^«»]*)»", lambda match: rng.choice(match[1].split("|")), text)
    return text


class _Draft:
    """The lines so far, and the tensors that running them has given."""

    def __init__(self, rng):
        self.rng, self.setup, self.inputs, self.body = rng, [], [], []
        self.layers, self.written = [], []  # Each layer's name, constructor and operand's shape; names.
        self.numbers = itertools.count()
        # Most modules have few oddities, since one NaN or empty axis hides all that comes after it.
        self.sizes = [1, 2, 2, 3, 3, 4, 5] + [0] * (rng.random() < 0.12)
        self.kinds = rng.choice([["normal"]] * 4 + [["ties"], ["normal", "ties", "zeros"]] * 2 + [[]] * 2)
        self.kinds = self.kinds or ["normal", rng.choice(["extreme", "nonfinite"])]
        self.types = rng.choice([["f64"]] * 7 + [["f32"], ["f64", "f64", "f32", "i64", "i32", "torch.bool"]])
        if rng.random() < 0.06:
            self.types = ["f64", "f32", "i64", rng.choice(["f16", "bf16"])]
        self.modes = (rng.random() < 0.25, rng.random() < 0.85)
        self.replay()

    def replay(self):
        self.names = {name: getattr(prelude, name) for name in prelude.__all__}
        self.names |= {"self": torch.nn.Module(), "run": 0}
        exec("\n".join([*self.setup, *map(" = ".join, self.inputs)]), self.names)
        self.names["self"].train(self.modes[1])
        exec("\n".join(self.body), self.names)

    def tensors(self):
        module = self.names["self"]
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        found = {f"self.{name}": each for name, each in own}
        return found | {name: each for name, each in self.names.items() if re.fullmatch(r"[vx]\d+", name)}

    def declare(self, prefix, expression):
        name = f"{prefix}{next(self.numbers)}"
        exec(f"{name} = {expression}", self.names)
        if prefix == "x":
            self.inputs.append((name, expression))
        else:
            self.setup.append(f"{name} = {expression}")
        return name

    def source(self, shape, dtype=None, prefix=None):
        """A new input, parameter or buffer."""
        rng, dtype = self.rng, dtype or self.rng.choice(self.types)
        prefix = prefix or rng.choice(["x", "x", "self.b", *["self.w"] * 3 * ("f" in dtype)])
        arguments = f"{rng.randrange(1000)}{' + run' * (prefix == 'x')}, {tuple(shape)}, {dtype}"
        arguments += f', "{rng.choice(self.kinds)}"'
        if shape and rng.random() < (0.3 if prefix == "x" else 0.06):
            layouts = ["transposed", "transposed", "sliced", *["channels last"] * (len(shape) > 2)]
            arguments += f', "{rng.choice(layouts + ["expanded"] * (prefix == "x"))}"'
        frozen = ", requires_grad=False" * (rng.random() < 0.12)
        wrapper = {"x": "{}", "self.b": "nn.Buffer({})", "self.w": f"nn.Parameter({{}}{frozen})"}[prefix]
        return self.declare(prefix, wrapper.format(f"draw({arguments})"))

    def shape(self, ranks):
        rank = self.rng.choices(ranks, [(1, 3, 6, 4, 2, 0.5)[each] for each in ranks])[0]
        return [min(self.rng.choice(self.sizes), 9 - rank) for _ in range(rank)]

    def existing(self, accepts):
        """Later ones are likelier, so that statements build on each other."""
        found = [name for name, each in self.tensors().items() if accepts(name, each)]
        weights = [(1 + at) * (3 if name[0] == "v" else 1) for at, name in enumerate(found)]
        return self.rng.choices(found, weights)[0] if found else None

    def statement(self):
        rng = self.rng
        if self.layers and rng.random() < 0.15:
            return self._layer_again()
        (group,) = rng.choices([*_WEIGHTS], [*_WEIGHTS.values()])
        ranks, text = rng.choice(FORMS[group])
        is_in_block = self.body and self.body[-1].startswith(NO_GRAD)
        has_no_grad = rng.random() < (0.4 if is_in_block else 0.12 if group == "WRITES" else 0.02)
        text = _chosen(rng, text)
        if group == "ASSIGNMENTS":
            x = self.existing(lambda name, _: "self.b" in name)
            x = x or self.source(self.shape(ranks), prefix="self.b")
        else:
            is_free = group != "WRITES" or has_no_grad
            x = self.existing(
                lambda _, each: (
                    each.ndim in ranks
                    and (is_free or not (each.is_leaf and each.requires_grad))
                    and (group != "LAYERS" or each.is_floating_point())
                )
            )
            x = x or self.source(self.shape(ranks), self.types[0] if group == "LAYERS" else None)
        holes = Holes(self, x)
        text = re.sub(r"\{(\w+)\}", lambda match: str(getattr(holes, match[1])), text)
        text = re.sub("`(.*)`", lambda match: self._layer(match[1], holes.tensor), text)
        if group in ("WRITES", "ASSIGNMENTS"):
            self.written.append(x)
        elif not re.match(r"v\d+, v\d+ = ", text):
            text = f"{holes.v} = {text}"
        return NO_GRAD * has_no_grad + text

    def _layer(self, constructor, x):
        dtype = _TYPES[x.dtype] if x.is_floating_point() else "f64"
        name = self.declare("self.layer", f"filled({self.rng.randrange(1000)}, {constructor}, {dtype})")
        eval(name, self.names).train(self.modes[1])
        if self.rng.random() < 0.1:
            self._add_setup(f"{name}{self.rng.choice(['', '.weight', '.bias'])}.requires_grad_(False)")
        if eval(name, self.names).state_dict():
            self.layers.append((name, constructor, x.shape))
        return name

    def _add_setup(self, line):
        exec(line, self.names)
        self.setup.append(line)

    def _layer_again(self):
        """The same layer, another with the same weight, or the weight itself."""
        (name, constructor, shape), way = self.rng.choice(self.layers), self.rng.randrange(5)
        x = self.existing(lambda _, each: each.shape == shape)
        if way < 2:
            first, name = name, self._layer(constructor, self.tensors()[x])
            self._add_setup(f"{name}.weight = {first}.weight")
        return f"v{next(self.numbers)} = " + (f"{name}.weight.t()" if way == 2 else f"{name}({x})")

    def try_statement(self):
        lists = (self.setup, self.inputs, self.layers, self.written)
        lengths, before, watcher = [*map(len, lists)], self.tensors(), Defined()
        try:
            text = self.statement()
            with watcher:
                exec(text, self.names)
            self._check(watcher.has_written, before)
            self.body.append(text)
        except Exception:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            if watcher.has_written or any(before.get(n, x) is not x for n, x in self.tensors().items()):
                self.replay()
            for name in self.tensors().keys() - before.keys():
                exec(f"del {name}", self.names)

    def _check(self, has_written, before):
        tensors = self.tensors()
        if any(each.numel() > _LARGEST or each.ndim > 5 for each in tensors.values()):
            raise ValueError("too large")
        if any(each.requires_grad for each in self.names["self"].buffers()):
            raise ValueError("a buffer has a graph")
        ends = [x for name, x in tensors.items() if (has_written or name not in before) and x.grad_fn]
        if ends:
            torch.autograd.backward(ends, [*map(torch.ones_like, ends)], retain_graph=True)

    def finished(self):
        rng = self.rng
        first = self.source(shape := self.shape(range(5)), prefix="x")
        weight = self.source(shape[rng.randint(0, len(shape)) // 2 :], self.types[0], "self.w")
        if rng.random() < 0.7:
            self.body.append(f"v{next(self.numbers)} = {first} {rng.choice('+*')} {weight}")
            self.replay()
        length = rng.randint(4, 9)
        for _ in range(_MOST_TRIES):
            if len(self.body) == length:
                break
            self.try_statement()
        else:
            return None
        tensors = self.tensors()
        written = [tensors[name] for name in self.written]
        # What nothing reads, and aliases of what was written. The rest is left for the passes to merge.
        results = [
            name
            for name, each in tensors.items()
            if (name[0] == "v" and (sum(name in names_in(line) for line in self.body) == 1))
            or rng.random() < (0.6 if any(is_alias(each, other) for other in written) else 0.08)
        ]
        trained = [name for name, x in tensors.items() if x.requires_grad and x.isfinite().all()]
        terms = [name for name in trained if name in results][-4:] or trained[-1:]
        optimizer = _chosen(rng, rng.choice(FORMS["OPTIMIZERS"])[1])
        parts = map(tuple, (self.setup, self.inputs, self.body, results, terms))
        return Case(*parts, self.modes, optimizer).without_unused() if results and terms else None


class Holes:
    """What a form's holes stand for. A cached one is the same throughout a statement."""

    def __init__(self, draft, x):
        self.draft, self.rng, self.x, self.tensor = draft, draft.rng, x, draft.tensors()[x]
        self.shape, self.rank = tuple(self.tensor.shape), self.tensor.ndim
        self.v, self.u = (f"v{next(draft.numbers)}" for _ in range(2))
        self.bind = f"{self.v} = " * (self.rng.random() < 0.3)
        # Two axes, which differ if they can; the first one's size, an index into it and a length within it.
        axes = self.rng.sample(range(self.rank), 2) if self.rank > 1 else [0, 0]
        self.a, self.b = (each - self.rng.choice([0, max(self.rank, 1)]) for each in axes)
        self.before, self.n = ":, " * axes[0], self.shape[self.a] if self.rank else 1
        self.i, self.k = self.rng.randint(-self.n, max(self.n - 1, 0)), self.rng.randint(1, max(self.n, 1))
        self.d, self.tail = self.rank - 2, self.shape[-2:]  # How many axes are spatial; the last two sizes.

    flag = property(lambda self: self.rng.random() < 0.5)
    size = property(lambda self: self.rng.choice(self.draft.sizes))
    last = property(lambda self: self.shape[-1])
    channels = property(lambda self: self.shape[1])
    dtype = property(lambda self: self.rng.choice([_TYPES[self.tensor.dtype], *self.draft.types]))
    order = property(lambda self: self._axes(self.rank))
    axes = property(lambda self: self._axes(self.rng.randint(1, self.rank)) if self.rank else self.a)
    # Operands: one that broadcasts with x, one that broadcasts to it, one of its shape, and so on.
    y = property(lambda self: self._operand(self._smaller((*[self.size] * self.flag, *self.shape))))
    fit = property(lambda self: self._operand(self._smaller(self.shape)))
    same = property(lambda self: self._operand(self.shape))
    scalar = property(lambda self: self._operand(()))
    part = property(
        lambda self: self._operand(self._smaller(eval(f"x[{self.slices}]", {"x": self.tensor}).shape))
    )
    rows = property(lambda self: self._operand(self._with(self.a, self.k)))
    matrix = property(lambda self: self._operand((self.last, self.size)[: self.rng.choice([1, 2, 2, 2])]))
    keys = cached_property(lambda self: self._operand(self._with(-2, self.size or self._least_keys)))
    scores = property(lambda self: self._operand(self.shape[-2:-1] * 2) + " > 0" * self.flag)
    weights = property(lambda self: f"{self._operand(self.shape[1:2])}.detach().abs()" if self.flag else None)
    # With no keys, PyTorch's attention gives the sum of its operands times 0, and so NaN for a stray inf.
    _least_keys = property(lambda self: int(not self.tensor.isfinite().all()))
    # Indices: k along the axis a, with repeats and without; one for each element; and classes.
    indices = property(lambda self: self._integers((self.k,), self.n))
    distinct = property(lambda self: f"tensor({self.rng.sample(range(self.n), self.k)})")
    places = property(lambda self: self._integers(self.shape, self.n))
    labels = property(lambda self: self._integers((self.shape[0], *self.shape[2:]), self.channels))

    @property
    def number(self):
        special = ["inf", "(-inf)", "nan", "1e-20", "1e10"] * bool(
            {"extreme", "nonfinite"} & {*self.draft.kinds}
        )
        return self.rng.choice([0, 1, 2, 3, "(-1)", 0.5, 1.5, "(-0.3)", 2.0, "(-0.0)", True, *special])

    @property
    def mask(self):
        if self.flag:
            return f"({self.rng.choice([self.x, self.x, self.same])} {self.rng.choice(['>', '<='])} 0)"
        return self._operand(self.shape, "torch.bool")

    @cached_property
    def slices(self):
        def one(size):
            start, stop = (self.rng.choice(["", "", self.rng.randint(-size, size + 1)]) for _ in range(2))
            some = [":", "1:", ":-1", "::2", "1::2", f"{start}:{stop}", f"{start}:{stop}:3"]
            return str(self.rng.choice(some + [self.rng.randint(-size, size - 1)] * 3 if size else some))

        count = self.rng.randint(1, min(self.rank, 3))
        if self.rng.random() < 0.25:
            return ", ".join(["...", *map(one, self.shape[-count:])])
        return ", ".join(map(one, self.shape[:count]))

    @property
    def reshaped(self):
        sizes = self.rng.sample([*self.shape, *[1] * self.flag], self.rank) if self.flag else [*self.shape]
        at = self.rng.randrange(max(len(sizes), 1))
        sizes[at : at + 2] = self.rng.choice([[-1], [math.prod(sizes[at : at + 2])], [2, -1], [-1, 1]])
        return sizes

    @property
    def expanded(self):
        return [*[self.size] * self.flag, *(self.size if size == 1 else size for size in self.shape)]

    def _axes(self, count):
        return [each - self.rank * self.flag for each in self.rng.sample(range(self.rank), count)]

    def _with(self, axis, size):
        return tuple(size if at == axis % self.rank else each for at, each in enumerate(self.shape))

    def _smaller(self, shape):
        start = self.rng.choice([0, 0, self.rng.randint(0, len(shape))])
        return tuple(1 if self.rng.random() < 0.15 else size for size in shape[start:])

    def _operand(self, shape, dtype=None):
        found = self.draft.existing(
            lambda name, each: each.shape == shape and name != self.x and dtype in (None, _TYPES[each.dtype])
        )
        return found if found and self.rng.random() < 0.8 else self.draft.source(shape, dtype)

    def _integers(self, shape, limit):
        return self.draft.declare("x", f"draw({self.rng.randrange(1000)} + run, {shape}, i64) % {limit}")
