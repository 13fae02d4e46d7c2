"""Each op's kernel, NumPy reference and gradient, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional, grad

import pykernels as pk
import scheduler
from scheduler.ir import OPS
from tests.scheduler import row_cases
from tests.support.arrays import FLOATS, epsilon, pick, random_values, wide
from tests.support.interpreter import Interpreter

ROWS, LABELS = np.array([[4, 0, -1], [4, 2, 4]]), np.array([2, 0, 0, 6, 1], np.int32)
SPARSE = np.array([[0, 2.0, 0], [0, 0, 0], [1, 0, -3], [0, 4, 0]])
CONV = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
ROUNDINGS = ("floor", "ceil", "trunc", "round")
X, W, Y = (2, 4, 6, 5), (6, 2, 3, 2), (2, 6, 3, 7)


def accumulate(p, a, b, c, bias, activation):
    return p.matmul(a, b, out=p.copy(c), alpha=0.5, beta=-2, bias=bias, activation=activation)


def emit(p, op, *operands, **attributes):
    return p._emit(op, operands, None, None, **attributes)


def batch_norm(p, x, weight, bias):
    x, weight, bias = (p.cast(view, "float64") for view in (x, weight[None], bias[None]))
    mean, variance = p._editor.emit_all("moments", [x], axis=(0,))
    return emit(p, "normalize", x, mean, weight / p.sqrt(variance + 1e-5), bias)


# Name: ours, PyTorch's, and the shapes of the operands.
CASES = {
    **row_cases.CASES,
    "copy": (
        lambda p, a: p.copy(a, -2, out=p.buffer((3, 2, 5), a.dtype)),
        lambda a: -2 * a.expand(3, 2, 5),
        (2, 1),
    ),
    "add": (lambda p, a, b: p.add(a, b, alpha=0.3), lambda a, b: a + 0.3 * b, (4, 1, 70), (3, 1)),
    "sub": (lambda p, a, b: p.sub(a, b, alpha=2), lambda a, b: a - 2 * b, (), (3, 700)),
    "mul": (lambda p, a, b: a * b * a, lambda a, b: a * b * a, (5, 33), (33,)),
    "div": (lambda p, a, b: a / (b * b + 1), lambda a, b: a / (b * b + 1), (5, 1), (5, 19)),
    "sqrt": (lambda p, a: p.sqrt(a * a + 1), lambda a: (a * a + 1).sqrt(), (67,)),
    "sin": (lambda p, a: np.sin(a), torch.sin, (67,)),
    "cos": (lambda p, a: np.cos(a), torch.cos, (67,)),
    "exp": (lambda p, a: p.exp(a), torch.exp, (67,)),
    "log": (lambda p, a: p.log(a * a + 0.1), lambda a: (a * a + 0.1).log(), (67,)),
    **{
        name: (lambda p, a, name=name: emit(p, name, a), getattr(torch, name), (67,))
        for name in (
            *ROUNDINGS,
            "abs",
            "sign",
            "exp2",
            "expm1",
            "atan",
            "sinh",
            "cosh",
            "asinh",
            "erf",
            "erfc",
        )
    },
    **{
        name: (
            lambda p, a, name=name: emit(p, name, a / 8),
            lambda a, name=name: getattr(a / 8, name)(),
            (67,),
        )
        for name in ("tan", "asin", "acos", "atanh", "log1p")
    },
    **{
        name: (
            lambda p, a, name=name: emit(p, name, a + 8),
            lambda a, name=name: getattr(a + 8, name)(),
            (67,),
        )
        for name in ("log2", "log10", "acosh")
    },
    **{
        name: (lambda p, a, b, name=name: emit(p, name, a, b), getattr(torch, name), (3, 9), (9,))
        for name in ("atan2", "hypot", "copysign", "remainder", "fmod", "minimum")
    },
    "pow": (lambda p, a, b: emit(p, "pow", p.sigmoid(a), b), lambda a, b: a.sigmoid() ** b, (3, 9), (9,)),
    "pow by numbers": (
        lambda p, a: a**3 + a**0 + p.relu(a) ** 1.5 + (a + 8) ** -0.5,
        lambda a: a**3 + a**0 + a.relu() ** 1.5 + (a + 8) ** -0.5,
        (41,),
    ),
    "pow of zeros": (
        lambda p, a, b: p.relu(a) ** (2 * p.relu(emit(p, "sign", b))) + 2**b,
        lambda a, b: a.relu() ** (2 * b.sign().relu()) + 2**b,
        *((41,), (41,)),
    ),
    "parts of a real": (
        lambda p, a: emit(p, "real", a) * emit(p, "conj", a) + emit(p, "imag", a),
        lambda a: a * a,
        (9,),
    ),
    "softplus": (lambda p, a: emit(p, "softplus", a), functional.softplus, (41,)),
    "where": (
        lambda p, a, b: p.where(ROWS > 1, a, b),
        lambda a, b: a.where(torch.tensor(ROWS > 1), b),
        (2, 3),
        (3,),
    ),
    "relu": (lambda p, a: p.relu(a), torch.relu, (3, 41)),
    "tanh": (lambda p, a: p.tanh(a), torch.tanh, (3, 41)),
    "sigmoid": (lambda p, a: p.sigmoid(a), torch.sigmoid, (3, 41)),
    "maximum": (
        lambda p, a, b: emit(p, "maximum", p.relu(a), p.relu(b)),
        lambda a, b: a.relu().maximum(b.relu()),
        (3, 41),
        (41,),
    ),
    "gelu": (lambda p, a: emit(p, "gelu", a), functional.gelu, (3, 41)),
    "swish": (
        lambda p, a: emit(p, "swish", a, linear=1.5, cubic=0.25),
        lambda a: a * (1.5 * a + 0.25 * a**3).sigmoid(),
        (3, 41),
    ),
    "detach": (lambda p, a: a * emit(p, "detach", a, alpha=1), lambda a: a * a.detach(), (41,)),
    "clamp": (
        lambda p, a: (
            emit(p, "clamp", p.relu(a), low=0, high=0.5, closed=True)
            + emit(p, "clamp", a, low=-1, high=0.5, closed=False)
        ),
        lambda a: a.relu().clamp(0, 0.5) + functional.hardtanh(a, -1, 0.5),
        (41,),
    ),
    "normalize": (
        lambda p, x, *rest: p.cast(batch_norm(p, x, *rest), x.dtype),
        lambda x, weight, bias: functional.batch_norm(x, None, None, weight, bias, True),
        *((9, 5), (5,), (5,)),
    ),
    "max_pool2d": (
        lambda p, x: emit(
            p, "max_pool2d", x, window=(3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), ceil_mode=True
        ),
        lambda x: functional.max_pool2d(x, (3, 2), (2, 1), (1, 0), (1, 2), True),
        X,
    ),
    "log_softmax": (lambda p, a: p.log_softmax(a), lambda a: a.log_softmax(-1), (2, 3, 530)),
    "relu_backward": (lambda p, d, y: p.relu_backward(d, y), lambda d, y: d * (y > 0) + 0 * y, (41,), (41,)),
    "tanh_backward": (lambda p, d, y: p.tanh_backward(d, y), torch.ops.aten.tanh_backward, (41,), (41,)),
    "sigmoid_backward": (
        lambda p, d, y: p.sigmoid_backward(d, y),
        torch.ops.aten.sigmoid_backward,
        (41,),
        (41,),
    ),
    "log_softmax_backward": (
        lambda p, d, y: p.log_softmax_backward(d, y),
        lambda d, y: torch._log_softmax_backward_data(d, y, -1, y.dtype),
        (3, 7),
        (3, 7),
    ),
    "sum": (lambda p, a: p.sum(a, (0, -1)), lambda a: a.sum((0, -1)), (3, 4, 50)),
    "mean": (lambda p, a: p.mean(a, 1, keepdims=True), lambda a: a.mean(1, True), (3, 4, 50)),
    "max": (lambda p, a: p.max(p.relu(a), 0), lambda a: a.relu().amax(0), (3, 50)),
    "dot": (lambda p, a, b: p.dot(a, b), torch.dot, (100,), (100,)),
    "take_rows": (
        lambda p, a: p.take_rows(a, ROWS, padding_index=-1),
        lambda a: a[ROWS] * torch.tensor(ROWS >= 0)[..., None],
        (5, 300),
    ),
    "cross_entropy": (
        lambda p, a: p.cross_entropy(a, LABELS),
        lambda a: functional.cross_entropy(a, torch.tensor(LABELS).long()),
        (5, 7),
    ),
    "matmul batches": (lambda p, a, b: a @ b, torch.matmul, (2, 1, 3, 4), (5, 4, 2)),
    "matmul shared weights": (lambda p, a, b: a @ b.T, lambda a, b: a @ b.T, (2, 3, 4), (5, 4)),
    "matmul vector": (lambda p, a, b: a @ b, torch.matmul, (4,), (2, 4, 3)),
    "matmul by vector": (
        lambda p, a, b, c: p.matmul(a, b, bias=c),
        lambda a, b, c: a @ b + c,
        (2, 3, 4),
        (4,),
        (1,),
    ),
    **{
        f"matmul {name}": (
            lambda p, *operands, name=name: accumulate(p, *operands, name),
            lambda a, b, c, bias, name=name: getattr(functional, name)(0.5 * a @ b - 2 * c + bias),
            *((3, 4), (4, 5), (3, 5), (5,)),
        )
        for name in ("relu", "gelu")
    },
    "conv2d": (
        lambda p, x, w, b: p.conv2d(x, w, bias=b, activation="gelu", **CONV),
        lambda x, w, b: functional.gelu(functional.conv2d(x, w, b, **CONV)),
        *(X, W, W[:1]),
    ),
    "conv2d_backward_data": (
        lambda p, dy, w: p.conv2d_backward_data(dy, w, input_shape=X, alpha=2, **CONV),
        lambda dy, w: 2 * grad.conv2d_input(X, w, dy, **CONV),
        *(Y, W),
    ),
    "conv2d_backward_filter": (
        lambda p, dy, x: p.conv2d_backward_filter(dy, x, filter_shape=W, **CONV),
        lambda dy, x: grad.conv2d_weight(x, W, dy, **CONV),
        *(Y, X),
    ),
    "spmv": (
        lambda p, x: p.spmv(pk.SparseMatrix(SPARSE, dtype=x.dtype), x, alpha=3),
        lambda x: 3 * torch.tensor(SPARSE) @ x,
        (3,),
    ),
    "spmv_values": (
        lambda p, x, v: p.spmv(pk.SparseMatrix(SPARSE, dtype=x.dtype), x, values=v, alpha=3),
        lambda x, v: 3 * torch.tensor(SPARSE).masked_scatter(torch.tensor(SPARSE != 0), v) @ x,
        *((3, 2), (4,)),
    ),
    "spmv_values_backward": (
        lambda p, dy, x: p._editor.emit(
            "spmv_values_backward", [dy, x], matrix=pk.SparseMatrix(SPARSE, dtype=x.dtype), alpha=3, beta=0
        ),
        lambda dy, x: 3 * (dy @ x.T)[torch.tensor(SPARSE != 0)],
        *((4, 2), (3, 2)),
    ),
}


def differentiated(name, dtype):
    """The program, and the value and gradients that PyTorch gives."""
    ours, theirs, *shapes = CASES[name]
    rng, p = np.random.default_rng(0), scheduler.Program()
    arrays = [random_values(rng, shape, dtype) for shape in shapes]
    views = [p.constant(array) for array in arrays]
    tensors = [torch.tensor(wide(array), requires_grad=True) for array in arrays]
    y, expected = ours(p, *views), theirs(*tensors)
    seed = random_values(rng, y.shape, dtype)
    for index, view in enumerate([y, *p.gradients(y, views, seed=seed)]):
        p.output(str(index), view)
    gradients = torch.autograd.grad(expected, tensors, torch.tensor(wide(seed)))
    return p, [tensor.detach().numpy() for tensor in (expected, *gradients)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, name, dtype):
    p, expected = differentiated(name, dtype)
    tolerance = 200 * np.finfo(dtype).eps
    for results in (scheduler.run(backend.compile(p, disable="simplify")), Interpreter(p).run({})):
        for actual, wanted in zip(results.values(), expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, dtype)
            np.testing.assert_allclose(np.asarray(actual), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_sixteen_bits(device, name, dtype):
    p, expected = differentiated(name, dtype)
    for actual, wanted in zip(
        scheduler.run(device.compile(p, disable="simplify")).values(), expected, strict=True
    ):
        assert (actual.shape, actual.dtype) == (wanted.shape, dtype)
        np.testing.assert_allclose(
            wide(actual), wanted, rtol=0, atol=4 * epsilon(dtype) * np.abs(wanted).max()
        )


def test_the_cases_reach_every_op():
    reached = {
        command.op for name in CASES for command in differentiated(name, "float32")[0]._editor.commands
    }
    of_loops = {"loop", "exit_if", "end_loop", "read_round", "write_round", "reserve", "tape", "count_down"}
    of_int8 = {"quantize", "quantized_matmul", "quantized_conv2d"}  # Tested with their converter.
    of_passes = {"fused", "staged", "bundle", "check"}
    no_gradient = {name for name, row in OPS.items() if row.operands.elementwise and not row.gradient}
    sources = {"fill", "uniform", "dropout_mask"}
    assert OPS.keys() - reached <= {*sources, *of_loops, *of_int8, *of_passes, *no_gradient}


def evaluate(backend, build, *arrays):
    p = scheduler.Program()
    p.output("y", build(p, *map(p.constant, arrays)))
    return np.asarray(scheduler.run(backend.compile(p, disable="simplify"))["y"]), Interpreter(p).run({})["y"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["sqrt", "exp", "log", "relu", "tanh", "sigmoid", "isfinite"])
def test_functions_are_accurate_over_their_whole_range(backend, name, dtype):
    limits = np.finfo(dtype)
    sizes = np.geomspace(float(limits.smallest_subnormal), float(limits.max) / 2, 3000)
    x = np.concatenate([sizes, np.linspace(0, 760, 3000), [np.inf, np.nan]]).astype(dtype)
    x = np.concatenate([x, -x])
    expected = getattr(torch, name)(torch.tensor(x, dtype=torch.float64)).numpy()
    with np.errstate(over="ignore"):
        expected = expected if name == "isfinite" else expected.astype(dtype)
    actual, _ = evaluate(backend, lambda p, a: getattr(p, name)(a), x)
    np.testing.assert_allclose(actual, expected, rtol=4 * limits.eps, atol=limits.tiny, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", [np.sin, np.cos])
def test_sines_are_accurate_for_any_size_and_beside_their_zeros(backend, function, dtype):
    limits = np.finfo(dtype)
    sizes = np.geomspace(float(limits.smallest_subnormal), float(limits.max) / 2, 3000)
    zeros = np.rint(np.geomspace(1, 2**40, 3000)) * (np.pi / 2)
    hardest = 16367173 * 2.0**72 if dtype == "float32" else 6381956970095103 * 2.0**797
    x = np.concatenate([sizes, zeros, np.linspace(0, 9, 999), [hardest, limits.max, np.inf, np.nan]])
    x = np.concatenate([x, -x]).astype(dtype)
    with np.errstate(invalid="ignore"):
        expected = function(x.astype(np.longdouble)).astype(dtype)
    actual, _ = evaluate(backend, lambda p, a: function(a), x)
    # For such a size the CPU calls libm, as NumPy does, and glibc's cos is 8 units out at that one place.
    by_libm = (abs(x) == hardest) & (backend.device == "cpu" and dtype == "float64")
    np.testing.assert_allclose(actual[by_libm], expected[by_libm], rtol=8 * limits.eps)
    np.testing.assert_allclose(actual[~by_libm], expected[~by_libm], rtol=3 * limits.eps, strict=True)
    assert np.array_equal(np.signbit(actual[x == 0]), np.signbit(expected[x == 0]))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64", "complex64"])
def test_sums_and_dots_of_every_short_length(backend, dtype):
    x, p = np.random.default_rng(0).integers(-9, 10, 140).astype(dtype), scheduler.Program()
    view, lengths = p.input("x", x.shape, dtype), range(1, 140)
    sums = p.buffer((2, len(lengths)), dtype)
    for at, length in enumerate(lengths):
        part = view[:length]
        sums[0, at], sums[1, at] = p.sum(part), p.dot(part, part) if "float" in dtype else p.sum(part * part)
    p.output("y", sums)
    found = scheduler.run(backend.compile(p), {"x": x})["y"]
    np.testing.assert_array_equal(found, np.cumsum([x, x * x], axis=1)[:, :-1])


def test_reductions_over_any_axes_and_strides(backend):
    for rng in backend.generators(150):
        dtype = pick(rng, *FLOATS, "int32", "int64", "complex64", "complex128")
        shape = rng.permutation(
            [pick(rng, 1, 3, 300, 5000), *(pick(rng, 1, 2, 7) for _ in range(rng.integers(3)))]
        )
        a, order = random_values(rng, shape, dtype), rng.permutation(len(shape))
        axes = tuple(np.flatnonzero(rng.random(len(shape)) < 0.6))
        name = pick(rng, "sum", {"i": "sum"}.get(a.dtype.kind, "mean"), {"c": "sum"}.get(a.dtype.kind, "max"))
        actual, _ = evaluate(backend, lambda p, v: getattr(p, name)(v.transpose(order)[::-1], axes), a)  # noqa: B023
        np.testing.assert_allclose(
            wide(actual),
            getattr(np, name)(wide(a).transpose(order)[::-1], axes),
            rtol=epsilon(dtype),
            atol=1e-9,
        )


def test_special_values_in_reductions(backend):
    with_nan = np.arange(200.0).reshape(2, 100)
    with_nan[0, 37] = np.nan
    for axis in (0, 1):
        np.testing.assert_array_equal(
            evaluate(backend, lambda p, a, axis=axis: p.max(a, axis), with_nan)[0], with_nan.max(axis)
        )
    assert evaluate(backend, lambda p, a: p.sum(a), np.full(2**24 + 8, 1, np.float32))[0] == 2**24 + 8
    np.testing.assert_array_equal(evaluate(backend, lambda p, a: p.sum(a, 0), np.ones((0, 2)))[0], [0, 0])
    logits = np.array([[1e4, 1e4 - 1, -np.inf]], np.float32)
    expected = torch.tensor(logits).double().log_softmax(-1)
    np.testing.assert_allclose(
        evaluate(backend, lambda p, a: p.log_softmax(a), logits)[0], expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1.9, -1.9, np.nan, 1e30, -np.inf], "int32", [1, -1, 0, 2**31 - 1, -(2**31)]),
        ([1e30, -2.5], "int64", [2**63 - 1, -2]),
        ([2**62 + 1, 0], "bool", [True, False]),
        ([True, False], "float32", [1, 0]),
        ([0.1, 1e300], "float32", [np.float32(0.1), np.inf]),
        ([3], "complex64", [3]),
    ],
)
def test_casts(backend, values, dtype, expected):
    for actual in evaluate(backend, lambda p, a: p.cast(a, dtype), np.array(values)):
        np.testing.assert_array_equal(actual, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_casts_round_once_to_the_nearest(backend, dtype):
    every = np.arange(2**16).astype(np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            evaluate(backend, lambda p, a: p.cast(a, "float64"), every)[0], wide(every)
        )
    finite = wide(every[: np.array(np.inf, dtype).view(np.uint16)])
    halfway = (finite[:-1] + finite[1:]) / 2
    even = finite[:-1].copy()
    even[1::2] = finite[2::2]
    for values, expected in (
        (halfway.astype(np.float32), even),
        (-np.nextafter(halfway, np.inf), -finite[1:]),  # Through float32 these would land halfway.
        (np.nextafter(halfway, 0), finite[:-1]),
        (np.array([1e300, -np.inf, np.nan]), [np.inf, -np.inf, np.nan]),
    ):
        np.testing.assert_array_equal(
            wide(evaluate(backend, lambda p, a: p.cast(a, dtype), values)[0]), expected
        )


def test_a_product_of_sixteen_bit_operands_may_stay_float32(device):
    a, b, bias = (
        random_values(np.random.default_rng(0), shape, "float16") for shape in ((3, 4), (4, 5), (5,))
    )
    p = scheduler.Program()
    views = [p.constant(array) for array in (a, b, bias)]
    y = p.matmul(*views[:2], bias=views[2], out_dtype="float32")
    for name, view in zip("yabc", [y, *p.gradients(p.sum(y), views)], strict=True):
        p.output(name, view)
    results = scheduler.run(device.compile(p, disable="simplify"))
    assert [str(result.dtype) for result in results.values()] == ["float32", *["float16"] * 3]
    np.testing.assert_allclose(wide(results["y"]), wide(a) @ wide(b) + bias, atol=1e-6)
    np.testing.assert_allclose(wide(results["b"]), wide(a).T @ np.ones((3, 5)), rtol=1e-3)


def test_a_gradient_sum_of_many_terms(device):
    p = scheduler.Program()
    x = p.constant(np.ones((3, 50), np.float16))
    p.output("dx", p.gradients(sum(p.sum(x * (2048 if i == 0 else 1)) for i in range(21)), [x])[0])
    assert (
        np.asarray(scheduler.run(device.compile(p, disable="simplify"))["dx"]) == 2068
    ).all()  # Each 1 alone would be lost.


def test_integers_and_complex_numbers_are_exact(backend):
    big, z = np.array([2**60 + 1, -3]), np.array([1 + 2j, -3j], np.complex64)
    np.testing.assert_array_equal(
        evaluate(backend, lambda p, a: a * 3 - (2**55 + 1), big)[0], big * 3 - (2**55 + 1)
    )
    np.testing.assert_array_equal(
        evaluate(backend, lambda p, a: (a * a + 1j) / 2, z)[0], (z * z + 1j) / 2, strict=True
    )
