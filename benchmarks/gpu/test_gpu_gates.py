"""Each target is on the geometric mean of the fastest peer's time over ours."""

import pytest
import torch

from benchmarks import work
from benchmarks.gpu import cases, plans

MATMUL_TARGETS = {"bfloat16": 0.97, "float16": None, "float32": 0.95, "tf32": None, "float64": None}


@pytest.mark.parametrize("arithmetic", MATMUL_TARGETS)
def test_matmul(gate, arithmetic):
    tf32, dtype = arithmetic == "tf32", getattr(torch, arithmetic.replace("tf32", "float32"))
    shapes = (
        cases.SHAPES
        if dtype.itemsize == 2 or arithmetic == "float32"
        else [s for s in cases.SHAPES if s[0] < 8192]
    )
    gate(cases.matmuls(dtype, tf32, shapes), limit=dtype, target=MATMUL_TARGETS[arithmetic], tf32=tf32)


def test_matmul_of_few_rows(gate):
    shapes = [shape for shape in cases.SHAPES if len(shape) == 3 and shape[0] <= 128]
    gate(cases.matmuls(torch.bfloat16, False, shapes), limit=torch.bfloat16, target=1.0)


@pytest.mark.parametrize("beta", [0, 1])
@pytest.mark.parametrize("op", work.CONVOLUTIONS)
def test_convolution(gate, op, beta):
    target = 1.0 if (op, beta) == ("conv2d_backward_data", 1) else None
    gate(cases.convolutions(op, beta, torch.float16), limit=torch.float16, target=target)


def test_spmv(gate, pytestconfig):
    gate(cases.sparse_products(pytestconfig.getoption("matrices")), limit="copy", target=1.2)


@pytest.mark.parametrize(("library", "target"), [("CuPy", 1.0), ("PyTorch", None)])
def test_small_call(gate, library, target):
    gate([cases.small_call(library)], limit=torch.float32, target=target, with_host=True)


def test_digits_plan(gate):
    gate(plans.digits(), limit=torch.float32, with_host=True)


def test_resnet_plan(gate):
    gate(plans.resnet(), limit=torch.bfloat16, with_host=True)


def test_addto_plan(gate):
    gate(plans.addto(), limit=torch.bfloat16, target=1.0)
