"""Tensor maps, TMA's boxes, and the rules of Hopper's instructions one at a time."""

import numpy as np
import pytest

from tests.emulator import counters
from tests.emulator.harness import MAX_DYNAMIC_SHARED_BYTES, DriverError, aligned_bytes, ptx_kernel

SETUP = """
    .shared .align 1024 .b8 tile[8192]; .shared .align 8 .b64 landed;
    .reg .b32 thread, at, value, d<4>; .reg .b64 map, out, matrix; .reg .pred first, done;
    mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
    mov.u64 map, map_parameter; cvta.param.u64 map, map; ld.param.u64 out, [out_parameter];
    mov.u64 matrix, tile; shr.u64 matrix, matrix, 4; or.b64 matrix, matrix, 0x4000000000000000;
    @first mbarrier.init.shared.b64 [landed], 1;
    bar.sync 0;
"""
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 done, [landed], 0; @!done bra again; }"
FENCE, PROXY_FENCE = "wgmma.fence.sync.aligned;", "fence.proxy.async;"
MULTIPLY = (
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, matrix, matrix, 1, 1, 1, 0, 0;"
)
COMMIT, FINISH = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
STORES_READ = "cp.async.bulk.wait_group.read 0;"
COPY_OUT = """
    mov.u32 at, tile; mad.lo.u32 at, thread, 4, at; ld.shared.b32 value, [at];
    mad.wide.u32 out, thread, 4, out; st.global.b32 [out], value;
"""
STORE, BARRIER = "@first st.shared.b32 [tile], 0;", "bar.sync 1, 128;"


def load_box(corner, size, offset=0):
    return f"""
        @first mbarrier.arrive.expect_tx.shared.b64 _, [landed], {size};
        @first cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes
            [tile+{offset}], [map, {{{", ".join(map(str, corner))}}}], [landed];
    """


def store_box(corner, mode=""):
    return f"""
        @first cp.async.bulk.tensor.{len(corner)}d.global.shared::cta{mode}.bulk_group
            [map, {{{", ".join(map(str, corner))}}}], [tile];
        cp.async.bulk.commit_group;
    """


def load_pixels(corner, taps, size):
    return f"""
        .reg .b16 tap<2>; mov.b16 tap0, {taps[0]}; mov.b16 tap1, {taps[1]};
        @first mbarrier.arrive.expect_tx.shared.b64 _, [landed], {size};
        @first cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes
            [tile], [map, {{{", ".join(map(str, corner))}}}], [landed], {{tap0, tap1}};
    """


def swizzled(rows):
    """Doing it again undoes it."""
    lines = np.arange(len(rows))[:, None]
    return rows.reshape(-1, 8, 8)[lines, np.arange(8) ^ lines % 8].reshape(rows.shape)


def run(hopper, body, tensor_map, out=0, threads=128, target="sm_90a"):
    parameters = ".param .align 64 .b8 map_parameter[128], .param .u64 out_parameter"
    image = ptx_kernel(SETUP + body, parameters, target, f".maxntid {max(threads, 384)}")
    hopper.launch(hopper.function(image, "kernel"), 1, threads, tensor_map, out)
    hopper.cuCtxSynchronize()


@pytest.mark.parametrize(
    ("extents", "box", "corner", "steps"),
    [
        ((77, 9), (64, 8), (16, 3), None),
        ((77, 9), (64, 8), (-8, -5), None),
        ((77, 9), (64, 8), (80, 0), None),
        ((77, 9), (64, 8), (0, -(2**31)), None),
        ((77, 9), (64, 16), (0, -1), (1, 2)),
        ((64, 5, 3), (64, 4, 2), (0, 2, 1), None),
        ((70, 3, 4, 2), (64, 4, 2, 2), (8, -1, 3, 0), None),
        ((64, 3, 2, 3, 2), (64, 2, 2, 2, 2), (0, 2, 0, -1, 1), None),
    ],
)
def test_box_is_swizzled_and_filled_with_zeros(hopper, extents, box, corner, steps):
    stored = np.random.default_rng(0).integers(1, 2**16, (*extents[:0:-1], 80), np.uint16)
    tensor_map = hopper.tensor_map(hopper.upload(stored), extents, stored.strides[-2::-1], box, steps=steps)
    positions = [
        start + np.arange(0, *side) for start, *side in zip(corner, box, steps or [1] * 5, strict=False)
    ]
    # Every position outside the tensor takes the padding at the end of its axis.
    picks = [np.where((at >= 0) & (at < end), at, -1) for at, end in zip(positions, extents, strict=True)]
    expected = swizzled(np.pad(stored, (0, 1))[np.ix_(*picks[::-1])].reshape(-1, 64))
    out = hopper.allocate(expected.nbytes)
    run(hopper, load_box(corner, expected.nbytes) + WAIT + COPY_OUT, tensor_map, out, expected.nbytes // 4)
    np.testing.assert_array_equal(hopper.download(out, expected.shape, np.uint16), expected)


@pytest.mark.parametrize(
    ("stride", "padding", "taps"), [(1, 1, (0, 0)), (1, 1, (2, 1)), (2, 0, (1, 2)), (3, 2, (0, 2))]
)
def test_im2col_gives_one_tap_of_a_convolutions_windows(hopper, stride, padding, taps):
    """The corners are those that CUTLASS gives the driver for a 3x3 filter."""
    images = np.random.default_rng(0).integers(1, 2**16, (2, 5, 4, 40), np.uint16)
    padded = np.pad(images, ((0, 16), (padding,) * 2, (padding,) * 2, (0, 24)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]
    first = windows.shape[2]  # The start of the second row.
    expected = swizzled(windows[..., taps[1], taps[0]].reshape(-1, 64)[first : first + 32])
    tensor_map = hopper.image_map(hopper.upload(images), images, -padding, padding - 2, stride, 32)
    out, corner = hopper.allocate(expected.nbytes), (0, -padding, stride - padding, 0)
    run(hopper, load_pixels(corner, taps, expected.nbytes) + WAIT + COPY_OUT, tensor_map, out, 1024)
    np.testing.assert_array_equal(hopper.download(out, expected.shape, np.uint16), expected)


@pytest.mark.parametrize("mode", ["", ".im2col_no_offs"])
def test_a_store_leaves_out_what_is_outside_the_tensor(hopper, mode):
    stored = np.zeros((2, 3, 2, 48), np.uint16)
    address, inside = hopper.upload(stored), stored[..., :40]
    if mode:
        tensor_map, corner = hopper.image_map(address, inside, 0, 0, 1, 16), (0, 1, 1, 0)
    else:
        tensor_map, corner = hopper.tensor_map(address, (40, 12), [96], (64, 16)), (0, 3)
    fill = "mov.u32 at, tile; mad.lo.u32 at, thread, 4, at; st.shared.b32 [at], thread;" + PROXY_FENCE
    run(hopper, fill + "bar.sync 0;" + store_box(corner, mode) + STORES_READ, tensor_map, threads=512)
    stored.reshape(12, 48)[3:, :40] = swizzled(
        np.arange(512, dtype=np.uint32).view(np.uint16).reshape(16, 64)
    )[:9, :40]
    np.testing.assert_array_equal(hopper.download(address, stored.shape, np.uint16), stored)


def test_stmatrix_puts_each_lanes_pair_in_its_row(hopper):
    body = """
        mov.u32 at, tile; mad.lo.u32 at, thread, 16, at;
        mov.u32 d0, thread; add.u32 d1, thread, 32; add.u32 d2, thread, 64; add.u32 d3, thread, 96;
        setp.lt.u32 done, thread, 32;
        @done stmatrix.sync.aligned.m8n8.x4.shared.b16 [at], {d0, d1, d2, d3};
        bar.sync 0;
    """
    out = hopper.allocate(512)
    run(hopper, body + COPY_OUT, aligned_bytes(128, 64), out)
    np.testing.assert_array_equal(hopper.download(out, (128,), np.uint32), np.arange(128))


def test_a_kernel_that_starts_early_must_wait_before_it_uses_global_memory(hopper):
    def launch(body):
        text = ".reg .b64 out; ld.param.u64 out, [out_parameter];" + body + "st.global.b32 [out], 1;"
        function = hopper.function(ptx_kernel(text, ".param .u64 out_parameter", "sm_90"), "kernel")
        hopper.launch_early(function, hopper.allocate(4))
        hopper.cuCtxSynchronize()

    launch("griddepcontrol.wait;")
    with pytest.raises(DriverError, match="LAUNCH_FAILED"):
        launch("griddepcontrol.launch_dependents;")
    assert "before griddepcontrol.wait" in counters.last_fault(hopper.library)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": 8}, "data must be aligned"),
        ({"extents": (64, 0)}, "extents"),
        ({"extents": (64, 2**32 + 1)}, "extents"),
        ({"strides": [136]}, "strides"),
        ({"strides": [2**40]}, "strides"),
        ({"box": (64, 257)}, "sides"),
        ({"box": (128, 8)}, "no longer than its swizzle"),
        ({"box": (4, 8), "swizzle": 0}, "multiple of 16 bytes"),
        ({"steps": (1, 9)}, "element strides"),
        ({"extents": [64] * 6, "strides": [128] * 5, "box": [64] * 6}, "rank"),
    ],
)
def test_tensor_map_limits(hopper, change, rule):
    valid = {"address": hopper.allocate(1024), "extents": (64, 8), "strides": [128], "box": (64, 8)}
    hopper.tensor_map(**valid)
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        hopper.tensor_map(**valid | change)
    assert rule in counters.last_fault(hopper.library)


def test_tensor_map_is_aligned(hopper):
    sizes, ones = np.array([16], np.uint64), np.ones(1, np.uint32)
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        hopper.cuTensorMapEncodeTiled(
            aligned_bytes(160, 64)[32:], 0, 1, 16, sizes, sizes, 16 * ones, ones, 0, 0, 0, 0
        )
    assert "multiple of 64" in counters.last_fault(hopper.library)


def test_sm_80_has_no_tensor_maps(gpu):
    with pytest.raises(DriverError, match="NOT_SUPPORTED"):
        gpu.tensor_map(gpu.allocate(1024), (64, 8), [128], (64, 8))


BOX, UNLOAD = load_box((0, 0), 1024), store_box((0, 0))
READ = "ld.shared.b32 value, [tile];"
PRODUCT = FENCE + MULTIPLY + COMMIT + FINISH
USE, ARRIVE = "add.f32 value, d0, d1;", "@first mbarrier.arrive.shared.b64 _, [landed];"
FEWER, MORE = "setmaxnreg.dec.sync.aligned.u32 {};".format, "setmaxnreg.inc.sync.aligned.u32 {};".format

# What is right, what is wrong, and what the fault says.
RULES = [
    (BOX + WAIT + READ, BOX + BARRIER + READ + WAIT, "began to fill with TMA"),
    (BOX + WAIT, BOX, "ends with a TMA copy in flight"),
    (BOX + WAIT, load_box((0, 1), 1024) + WAIT, "offset 1024 in an allocation of 1024 bytes"),
    (BOX + WAIT, load_box((4, 0), 1024) + WAIT, "not on 16 bytes"),
    (BOX + WAIT, load_box((0, 0), 1024, 64) + WAIT, "not aligned to 128 bytes"),
    (BOX + WAIT, load_box((0, 0), 1024, 8192) + WAIT, "the box is out of bounds"),
    (BOX + WAIT, load_box((0, 0, 0), 1024) + WAIT, "no tensor map of rank 3"),
    (STORE + PROXY_FENCE + UNLOAD + STORES_READ, STORE + UNLOAD + STORES_READ, "missing fence.proxy.async"),
    (UNLOAD + STORES_READ + STORE, UNLOAD + STORE + STORES_READ, "began to store with TMA"),
    (UNLOAD + STORES_READ, UNLOAD + STORES_READ.replace("0", "1"), "before its TMA stores have read"),
    (BOX + WAIT, load_pixels((0, 0, 0, 0), (0, 0), 1024) + WAIT, "no tensor map of rank 4 for this mode"),
    (BOX + WAIT, BOX + ARRIVE + WAIT, "too many arrivals"),
    (ARRIVE + WAIT, WAIT, "deadlock: the mbarrier at byte 8192 lacks 1 of 1 arrivals"),
    (ARRIVE, ARRIVE.replace("landed", "tile"), "no initialised mbarrier"),
    (STORE + ARRIVE + WAIT + READ, ARRIVE + STORE + WAIT + READ, "read after write"),
    (STORE + PROXY_FENCE + BOX + WAIT, STORE + BOX + WAIT, "missing fence.proxy.async"),
    (STORE + PROXY_FENCE + BARRIER + PRODUCT, STORE + BARRIER + PRODUCT, "missing fence.proxy.async"),
    (STORE + BARRIER + PROXY_FENCE + PRODUCT, PROXY_FENCE + STORE + BARRIER + PRODUCT, "missing fence.proxy"),
    (PRODUCT + STORE, FENCE + MULTIPLY + COMMIT + BARRIER + STORE + FINISH, "began to read with wgmma"),
    (PRODUCT + USE, FENCE + MULTIPLY + FINISH + USE, "missing wgmma.wait_group"),
    (
        PRODUCT + USE,
        FENCE + MULTIPLY + COMMIT + "mov.b32 at, d0; add.f32 value, at, at;",
        "missing wgmma.wait",
    ),
    ("mov.b32 d2, 0;" + PRODUCT, FENCE + "mov.b32 d2, 0;" + MULTIPLY, "missing wgmma.fence"),
    (PRODUCT + MULTIPLY, PRODUCT + USE + MULTIPLY, "missing wgmma.fence"),
    (PRODUCT, "setp.ge.u32 done, thread, 96; @done exit;" + PRODUCT, "never commits"),
    ("add.u64 matrix, matrix, 6;" + PRODUCT, "add.u64 matrix, matrix, 8;" + PRODUCT, "swizzle pattern"),
    (PRODUCT, "add.u64 matrix, matrix, 1024;" + PRODUCT, "the matrix is out of bounds"),
    (FEWER(40) + MORE(168), FEWER(40) + MORE(176), "registers that no other warp gives up"),
    (FEWER(40) + MORE(96), FEWER(104) + MORE(96), "wrong way from 96"),
    (FEWER(168), FEWER(176), "wrong way from 168"),
    (FEWER(24), FEWER(28), "unsupported instruction"),
]


@pytest.mark.parametrize(("right", "wrong", "cause"), RULES, ids=[cause for *_, cause in RULES])
def test_rule(hopper, right, wrong, cause):
    # The map has one row more than its memory.
    tensor_map = hopper.tensor_map(hopper.allocate(1024), (64, 9), [128], (64, 8))
    for _ in range(2):
        run(hopper, right, tensor_map)
    with pytest.raises(DriverError):
        run(hopper, wrong, tensor_map)
    assert cause in counters.last_fault(hopper.library)


def test_named_barrier_orders_only_its_own_warps(hopper):
    body = "setp.lt.u32 done, thread, {};" + STORE + "@done bar.sync 1, {};" + READ
    run(hopper, body.format(256, 256), aligned_bytes(128, 64), threads=256)
    with pytest.raises(DriverError, match="LAUNCH_FAILED"):
        run(hopper, body.format(128, 128), aligned_bytes(128, 64), threads=256)
    assert "shared-memory race" in counters.last_fault(hopper.library)


def test_old_accesses_are_remembered_through_a_long_run(hopper):
    busy = """
        mov.u32 at, 0;
        busy: @first st.shared.b32 [tile+4], at; fence.proxy.async;
        add.u32 at, at, 1; setp.lt.u32 done, at, 600000; @done bra busy;
    """
    with pytest.raises(DriverError, match="LAUNCH_FAILED"):
        run(
            hopper,
            "@!first " + READ + busy + STORE,
            aligned_bytes(128, 64),
            threads=64,
        )
    assert "warp 0 writes byte 0, which warp 1 read" in counters.last_fault(hopper.library)


def test_padding_before_dynamic_shared_memory_counts(hopper):
    image = ptx_kernel(".shared .b8 cells[64]; .reg .b32 at; mov.u32 at, dynamic;")
    function = hopper.function(image + b".extern .shared .align 1024 .b8 dynamic[];", "kernel")
    hopper.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, 226 * 1024)
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        hopper.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, 226 * 1024 + 1)


def test_wgmma_needs_sm_90a(hopper):
    with pytest.raises(DriverError, match="INVALID_PTX"):
        run(hopper, PRODUCT, aligned_bytes(128, 64), target="sm_90")
    assert "needs the target sm_90a" in counters.last_fault(hopper.library)
