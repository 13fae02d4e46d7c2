"""Each elementwise op over its whole range and on special values, against NumPy and SciPy in a wider type."""

import itertools
import operator
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import scheduler
from scheduler.ir import OPS
from scheduler.program import editor_of
from tests.support.backends import Cpu

FLOATS = ["float32", "float64"]
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 2.5, -3, 7, 1e-30, -1e30, np.inf, -np.inf, np.nan]
# Name: the reference, and the units in the last place that are allowed.
FUNCTIONS = {
    **{name: (OPS[name].ufunc, 0) for name in ("abs", "sign", "floor", "ceil", "trunc", "round")},
    **{name: (OPS[name].ufunc, 2) for name in ("sqrt", "exp", "exp2", "log", "log2", "log10", "log1p")},
    **{name: (OPS[name].ufunc, 3) for name in ("expm1", "asin", "acos", "atan", "sinh", "cosh", "tanh")},
    **{name: (OPS[name].ufunc, 4) for name in ("tan", "asinh", "acosh", "atanh")},
    "softplus": (lambda x: np.logaddexp(0, x), 3),
    "sigmoid": (special.expit, 3),
    "erf": (lambda x: special.erf(x.astype(float)), 3),
    # SciPy rounds the square in its exponent, and so is hundreds of units out in the tail.
    "erfc": (lambda x: exact_erfc(x), 5),
}


def exact_erfc(x):
    size = np.abs(x)
    tail = special.erfcx(size.astype(float)) * np.exp(-size * size)
    return np.where(x < 0, 2 - tail, tail)


def computed(backend, op, *arrays):
    p = scheduler.Program()
    views = [p.input(str(number), array.shape, array.dtype) for number, array in enumerate(arrays)]
    p.output("y", editor_of(p).emit(op, views))
    return scheduler.run(backend.compile(p), {str(number): a for number, a in enumerate(arrays)})["y"]


def assert_close(actual, expected, units):
    with np.errstate(over="ignore"):
        expected = expected.astype(actual.dtype)
    limits = np.finfo(actual.dtype)
    np.testing.assert_allclose(actual, expected, units * limits.eps, units * limits.smallest_subnormal)
    is_zero = (expected == 0) & (actual == 0)
    np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]))


def pairs(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


def edges_of(dtype):
    limits = np.iinfo(dtype)
    return [0, 1, -1, 2, -2, 3, -7, 31, 32, 63, 64, 1000, limits.max, limits.max - 1, limits.min]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_over_their_whole_range(backend, name, dtype):
    limits, count = np.finfo(dtype), backend.share(1000)
    sizes = np.geomspace(float(limits.smallest_subnormal), float(limits.max) / 2, count)
    near_one = 1 + np.geomspace(float(limits.eps), 1, count // 4) * [[1], [-1]]
    spans = [np.linspace(0, end, count) for end in (3, 30, 110, 1100)]
    x = np.concatenate([sizes, *near_one, *spans, SPECIAL]).astype(dtype)
    x, (reference, units) = np.concatenate([x, -x]), FUNCTIONS[name]
    with np.errstate(all="ignore"):
        assert_close(computed(backend, name, x), reference(x.astype(np.longdouble)), units)


@pytest.mark.parametrize(("dtype", "end"), [("float32", 12.9), ("float64", 37)])
def test_gelu_and_its_slope_keep_their_tails(backend, dtype, end):
    x = np.concatenate([np.linspace(-end, end, 2001), np.geomspace(1e-30, 1, 99) * [[1], [-1]]], axis=None)
    wide = (x := x.astype(dtype)).astype(np.longdouble)
    cdf = exact_erfc(wide / -np.sqrt(np.longdouble(2))) / 2
    bell = wide * np.exp(-wide * wide / 2) / np.sqrt(2 * np.longdouble(np.pi))
    allowed = np.finfo(dtype).eps * (6 + 2 * x * x)  # A last bit of x changes them by x * x.
    assert np.all(abs(computed(backend, "gelu", x) - wide * cdf) <= allowed * abs(wide) * cdf)
    slope = computed(backend, "gelu_backward", np.ones_like(x), x)
    assert np.all(abs(slope - (cdf + bell)) <= allowed * (cdf + abs(bell)))
    far = np.array([-1e30, -50, 50, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(computed(backend, "gelu", far), np.maximum(far, 0))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_powers_have_whole_logarithms(dtype):
    for name, base in (("log2", 2.0), ("log10", 10.0)):
        exponents = np.arange(11, dtype=dtype)
        np.testing.assert_array_equal(computed(Cpu(), name, base**exponents), exponents)


@pytest.mark.parametrize("dtype", FLOATS)
def test_lgamma(backend, dtype):
    x = np.concatenate([np.geomspace(1e-30, 1e30, 200), np.arange(-9.25, 9), [0, -2, np.inf, np.nan]])
    x, tolerance = x.astype(dtype), 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(
        computed(backend, "lgamma", x), special.gammaln(x.astype(float)), *[tolerance] * 2
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "units"),
    {"pow": 4, "atan2": 3, "hypot": 2, "copysign": 0, "floor_divide": 0, "remainder": 0, "fmod": 0}.items(),
)
def test_functions_of_two(backend, name, units, dtype):
    rng = np.random.default_rng(0)
    drawn = rng.standard_normal((2, 500)) * 10.0 ** rng.integers(-3, 3, (2, 500))
    limits, divisors = np.finfo(dtype), drawn[1].astype(dtype)
    ends = pairs([limits.max * 0.6, -limits.max / 3, limits.tiny, -limits.smallest_subnormal * 3, 1], dtype)
    multiples = np.stack([np.rint(np.geomspace(1, 4 / limits.eps, 500)).astype(dtype) * divisors, divisors])
    x, y = np.concatenate([pairs(SPECIAL, dtype), drawn.astype(dtype), ends, multiples], axis=1)
    with np.errstate(all="ignore"):
        expected = OPS[name].ufunc(*(each.astype(np.longdouble if units else dtype) for each in (x, y)))
    assert_close(computed(backend, name, x, y), expected, units)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, 7, 8, 9, -1, -2, -3, 0.5, -0.5, 1.5])
def test_powers_by_a_number(device, exponent):
    x, p = np.array([*SPECIAL, 1e-10, 3e20, 1e13], np.float32), scheduler.Program()
    x = x[~(x <= 0)] if abs(exponent) == 0.5 else x  # A root of -0 or -inf is not their power.
    p.output("y", np.power(p.input("x", x.shape, x.dtype), exponent))
    with np.errstate(all="ignore"):
        assert_close(scheduler.run(device.compile(p), {"x": x})["y"], x.astype(float) ** exponent, 4)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_at_their_edges(backend, dtype):
    x, y = pairs(edges_of(dtype), dtype)
    of_two = ["floor_divide", "remainder", "fmod", "maximum", "minimum", "bitwise_and", "bitwise_or"]
    of_two += ["bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"]
    with np.errstate(all="ignore"):
        cases = {name: ((x, y), OPS[name].ufunc(x, y)) for name in of_two}
    cases |= {name: ((x,), OPS[name].ufunc(x)) for name in ("abs", "sign", "bitwise_not")}
    cases |= dict.fromkeys(("floor", "ceil", "trunc", "round", "real", "conj"), ((x,), x))
    words = 2 ** np.iinfo(dtype).bits
    exact = {
        "trunc_divide": lambda a, b: b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
        "pow": lambda a, b: pow(a, abs(b), words) * (b >= 0 or abs(a) == 1),
    }
    for name, function in exact.items():
        wrapped = [function(int(a), int(b)) % words for a, b in zip(x, y, strict=True)]
        cases[name] = (x, y), np.array(wrapped, np.uint64).astype(dtype)
    for name, (operands, expected) in cases.items():
        np.testing.assert_array_equal(computed(backend, name, *operands), expected, name, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "bfloat16", *FLOATS, "complex64"])
def test_comparisons_and_classes(backend, dtype):
    values = {
        "bool": [False, True],
        "int8": [-128, -1, 0, 127],
        "int64": [*edges_of(np.int64), 2**53, 2**53 + 1],
        "complex64": [0, 1, 1j, 1 + 1j, complex(np.nan, 1), complex(1, np.inf), complex(np.inf, np.nan)],
    }
    names = ["eq", "ne", "isnan", "isinf", "isfinite"]
    names += [] if dtype == "complex64" else ["lt", "le", "gt", "ge", "signbit"]
    names += [] if dtype in ("complex64", "int8") else ["maximum", "minimum"]
    names += ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"] * (dtype == "bool")
    with np.errstate(all="ignore"):
        both = pairs(values.get(dtype, SPECIAL), dtype)
        for name in names:
            operands = both[: OPS[name].ufunc.nin]
            actual, expected = computed(backend, name, *operands), OPS[name].ufunc(*operands)
            assert actual.dtype == expected.dtype
            np.testing.assert_array_equal(actual.astype(float), expected.astype(float), name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_parts_of_complex_numbers(backend, dtype):
    x, y = pairs(SPECIAL, dtype)
    z = computed(backend, "complex", x, y)
    for actual, expected in (
        (z.real, x),
        (z.imag, y),
        (computed(backend, "real", z), x),
        (computed(backend, "imag", z), y),
        (computed(backend, "imag", x), np.zeros_like(x)),
        (computed(backend, "conj", z).imag, -y),
        (computed(backend, "conj", z).real, x),
    ):
        assert actual.dtype == dtype
        assert_close(actual, expected, 0)
    assert_close(computed(backend, "abs", z), np.hypot(x.astype(np.longdouble), y), 2)


@pytest.mark.parametrize("name", ["lt", "ge", "ne"])
def test_a_comparison_fuses_with_the_choice_that_it_makes(device, name):
    (x, y), p = pairs(SPECIAL, "float32"), scheduler.Program()
    a, b = (p.input(key, x.shape, x.dtype) for key in "xy")
    p.output("z", p.where(editor_of(p).emit(name, (a, b)), a, 2 * b))
    p.output("masked", a * p.cast(editor_of(p).emit(name, (b, a)), "float32"))
    plan = device.compile(p)
    assert len(plan.commands) == 2
    expected = np.where(getattr(operator, name)(x, y), x, 2 * y)
    np.testing.assert_array_equal(scheduler.run(plan, {"x": x, "y": y})["z"], expected)


def test_a_plan_that_was_saved_with_these_ops_keeps_opening(device):
    """Never write this file again. Each output is named after its op, whose operands are states."""
    plan = scheduler.load(Path(__file__).with_name("format_1_elementwise.plan"), device.device)
    x, y, m, n = (np.asarray(plan.state[name]) for name in "xymn")
    expected = {
        "acosh": np.arccosh(x + 1),
        "erf": special.erf(x),
        "erfc": special.erfc(x),
        "lgamma": special.gammaln(x),
        "softplus": np.logaddexp(0, x),
        "trunc_divide": np.trunc(m / n),
        "complex": x + 1j * y,
        "real": x,
        "imag": y,
        "conj": x - 1j * y,
    }
    results = scheduler.run(plan)
    for name in results.keys() - expected.keys():
        ufunc = OPS[name].ufunc
        expected[name] = ufunc(*((m, n) if name.startswith("bitwise") else (x, y))[: ufunc.nin])
    assert len(results) == len(expected) == 52
    for name, values in expected.items():
        np.testing.assert_allclose(results[name], values, rtol=1e-14, err_msg=name)
