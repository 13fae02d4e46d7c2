"""Every configuration of the sm_90a kernels, under the kernel contract."""

import re
from contextlib import nullcontext

import numpy as np
import pytest

import pykernels as pk
import scheduler
from scheduler.devices.gpu import KernelPreference
from tests.emulator import counters
from tests.support import gpu
from tests.support.arrays import generators, pick
from tests.support.backends import Gpu
from tests.support.catalogue import HOPPER_TILES
from tests.support.layers import check_layer, random_layer
from tests.support.products import check_product

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
EACH_TYPE = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


@pytest.fixture
def hopper():
    if not gpu.has_hopper():
        pytest.skip("needs an sm_90 card, or tests/emulator/run --arch sm_90, and PYKERNELS_HOPPER not 0")


def check_family(family, layouts, count, check):
    """With few multiprocessors, so that a block goes through many tiles."""
    with gpu.counting() if counters.is_emulated() else nullcontext() as read:
        for rng in generators(count if counters.is_emulated() else 2 * count):
            gpu.context().prefer_kernel(family, True)
            gpu.context().assume_multiprocessors(pick(rng, 1, 2, 3, 0))
            check(rng)
        if read:
            launched = {name for name, kernel in read().kernels.items() if kernel.launches}
            assert {f"{family}_{layout}" for layout in layouts} <= launched


@EACH_TYPE
@pytest.mark.parametrize("tile", HOPPER_TILES)
def test_products(dtype, tile):
    def check(rng):
        m, k, n = (pick(rng, 8, 64, 136, 264, *rng.integers(9, 300, 3)) for _ in range(3))
        batch = pick(rng, (), (), (), (2,), (2, 3))
        check_product(Gpu(), rng, (*batch, m, k), (*batch, k, n), dtype)

    check_family(f"hopper_{dtype}_{tile}_tma", ("kk", "kn", "mk", "mn"), 30, check)


@EACH_TYPE
@pytest.mark.parametrize("tile", HOPPER_TILES)
def test_convolutions(dtype, tile):
    def check(rng):
        channels, filters = pick(rng, (64, 64), (64, 128), (128, 40), (72, 64), (64, 320), (32, 24))
        check_layer(Gpu(), rng, *random_layer(rng, channels, filters, pick(rng, 1, 1, 2), 2, 9), dtype)

    check_family(f"hopper_{dtype}_{tile}_tma", ("kk", "kn", "mn"), 10, check)


@gpu.needs_emulator
@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ((32, 8192, 256), r"add_parts_float16 hopper_float16_64x(64|128)_tma_\w+"),
        ((512, 512, 512), r"hopper_float16_128x256_tma_kn"),
    ],
)
def test_few_rows_take_a_narrow_tile_in_parts_and_a_square_the_widest(shape, kernels):
    (m, k, n), rng = shape, np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, size).astype(np.float16) for size in ((m, k), (k, n)))
    gpu.context().prefer_kernel("hopper", True)
    gpu.context().assume_multiprocessors(32 if m < 128 else 2)
    with gpu.counting() as read:
        product = pk.matmul(pk.to_device(a), pk.to_device(b)).numpy()
        assert re.fullmatch(
            kernels, " ".join(sorted(name for name, kernel in read().kernels.items() if kernel.launches))
        )
    np.testing.assert_array_equal(product, a.astype(np.float32) @ b.astype(np.float32))


def launched(read):
    return {name: kernel for name, kernel in read().kernels.items() if kernel.launches}


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float16)


@gpu.needs_emulator
@pytest.mark.parametrize(("columns", "most"), [(260, 3), (257, 4.5)])
def test_an_unaligned_out_touches_few_sectors(columns, most):
    a, b = pk.to_device(whole_numbers(128, 64)), pk.to_device(whole_numbers(columns, 64).T)
    gpu.prefer("hopper_float16_128x256_tma_kk")
    with gpu.counting() as read:
        out = pk.matmul(a, b).numpy()
        (kernel,) = launched(read).values()
    stores = [each for each in kernel.accesses if each.opcode.startswith("st") and each.space == "global"]
    assert 0 < sum(each.sectors for each in stores) <= most * out.nbytes / 32


@gpu.needs_emulator
@pytest.mark.parametrize("stride", [1, 2])
def test_beta_costs_one_read_of_out_and_tma_moves_it_all(stride):
    """With a stride, each phase's pixels are apart in out."""
    dy, w, dx = (
        pk.to_device(whole_numbers(count, side, side, 64).transpose(0, 3, 1, 2))
        for count, side in ((2, 8), (64, 3), (2, 8 * stride))
    )
    gpu.prefer("hopper_float16_128x64_tma_kn")
    moved = []
    for beta in (0, 1):
        with gpu.counting() as read:
            pk.conv2d_backward_data(dy, w, dx, stride=stride, padding=1, beta=beta)
            (kernel,) = launched(read).values()
        assert [each for each in kernel.accesses if each.space == "global"] == []
        assert [each for each in kernel.accesses if "matrix" in each.opcode and each.bank_conflicts] == []
        moved.append(sum(kernel.tma_bytes.values()))
    assert moved[1] - moved[0] == dx.nbytes


def ranking(m, k, n):
    p = scheduler.Program()
    p.output("y", p.input("a", (m, k), "float16") @ p.input("b", (k, n), "float16"))
    plan = scheduler.compile(p, "cuda")
    gpu.context().assume_multiprocessors(132)
    (command,) = plan.commands
    return [
        plan._executor.device.prepare(command, False, KernelPreference(rank, True)).kernel
        for rank in range(5)
    ]


def test_a_short_sum_does_not_repay_a_scattered_epilogue_with_a_wave():
    assert "transposed" not in ranking(4096, 2560, 4224)[0]


def test_tuning_tries_a_transposed_tile_only_if_it_looks_better_and_then_both():
    assert [kernel for kernel in ranking(4096, 4096, 4096) if "transposed" in kernel] == []
    assert sum("128x256" in kernel for kernel in ranking(4096, 8192, 4224)) == 2


@pytest.fixture
def on_hopper(hopper):
    """Wishes for the Hopper kernels and, on the emulator, checks that no other product ran."""
    gpu.prefer("hopper")
    with gpu.counting() if counters.is_emulated() else nullcontext() as read:
        yield
        if read:
            assert {name.split("_")[0] for name in launched(read)} & {"hopper", "gemm", "dots"} == {"hopper"}


SHIFT = np.roll(np.eye(72, dtype=np.float16), 1, 1)


@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("off", [(), "graph"])
def test_in_a_loop_that_stops_early_and_overwrites_its_operand(off):
    start, p = whole_numbers(72, 72), scheduler.Program()
    x, left = p.state("x", start), p.state("left", np.array(5.0))
    with p.loop(100) as loop:
        p.matmul(x, SHIFT, out=x)
        left -= 1
        loop.until(left, below=0.5)
    plan = scheduler.compile(p, "cuda", disable=off)
    for rounds in (5, 6, 7):
        scheduler.run(plan)
        np.testing.assert_array_equal(plan.state["x"].numpy(), np.roll(start, rounds, 1))


@pytest.mark.usefixtures("on_hopper")
def test_a_plan_follows_its_callers_arrays_and_graphs_its_own():
    p = scheduler.Program()
    x = p.input("x", (2, 6, 6, 64), "float16").transpose((0, 3, 1, 2))
    w = whole_numbers(64, 64, 3, 3) * (np.arange(64) < 1)[:, None, None].astype(np.float16)
    for _ in range(5):
        x = p.conv2d(x, w / 4, padding=1, activation="relu")
    p.output("y", x.transpose((0, 2, 3, 1)))
    plan, reference = scheduler.compile(p, "cuda"), scheduler.compile(p)
    images = [np.roll(whole_numbers(2, 6, 6, 64), step) for step in range(3)]
    given = list(map(pk.to_device, images))
    for image, on_gpu in zip(images, given, strict=True):
        expected = scheduler.run(reference, {"x": image})["y"]
        np.testing.assert_array_equal(scheduler.run(plan, {"x": on_gpu})["y"].numpy(), expected)


@pytest.mark.usefixtures("on_hopper")
def test_a_captured_call_keeps_its_tensor_maps():
    start = whole_numbers(72, 72)
    x, shift, stream = pk.to_device(start), pk.to_device(SHIFT), gpu.new_stream()
    with gpu.captured(stream) as replay:
        pk.matmul(x, shift, x, stream=stream)
    for rounds in (1, 2):
        replay()
        np.testing.assert_array_equal(x.numpy(), np.roll(start, rounds, 1))
