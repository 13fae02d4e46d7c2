"""The counts for access patterns whose cost is known."""

import numpy as np
import pytest

from tests.emulator import counters
from tests.emulator.harness import ptx_kernel

LANE = np.arange(32)
LOADS = {
    1: "b8 %r0",
    4: "b32 %r0",
    8: "v2.b32 {%r0, %r1}",
    16: "v4.b32 {%r0, %r1, %r2, %r3}",
}


def count(gpu, statement: str, offsets: np.ndarray) -> dict[str, counters.Access]:
    """Runs one warp, with %near and %far at each lane's offset in shared and in global memory."""
    body = f"""
        .reg .b32 %r<4>, %lane, %near; .reg .b64 %far, %table; .reg .pred %low;
        .shared .align 128 .b8 tile[8192];
        mov.u32 %lane, %laneid; setp.lt.u32 %low, %lane, 8;
        ld.param.u64 %table, [offsets]; mad.wide.u32 %table, %lane, 4, %table; ld.global.u32 %r0, [%table];
        mov.u32 %near, tile; add.u32 %near, %near, %r0;
        ld.param.u64 %far, [data]; mad.wide.u32 %far, %r0, 1, %far;
        {statement};
    """
    function = gpu.function(ptx_kernel(body, ".param .u64 offsets, .param .u64 data"), "kernel")
    counters.reset(gpu.library)
    gpu.launch(function, 1, 32, gpu.upload(offsets.astype(np.int32)), gpu.allocate(8192))
    accesses = counters.read(gpu.library).kernels["kernel"].accesses
    return {access.space: access for access in accesses if access.text == statement}


@pytest.mark.parametrize(
    ("size", "offsets", "wavefronts", "ideal"),
    [
        (4, 4 * LANE, 1, 1),
        (4, 8 * LANE, 2, 1),
        (4, 128 * LANE, 32, 1),
        (4, 132 * LANE, 1, 1),  # a padded column
        (4, 0 * LANE, 1, 1),  # a broadcast
        (4, LANE // 16 * 128, 2, 1),  # two broadcasts from one bank
        (1, LANE, 1, 1),  # bytes of the same words
        (8, 8 * LANE, 2, 2),
        (8, 16 * LANE, 4, 2),
        (8, LANE // 2 * 8, 1, 1),
        (16, 16 * LANE, 4, 4),
        (16, 32 * LANE, 8, 4),
        (16, 128 * LANE, 32, 4),
        (16, LANE % 8 * 16, 4, 4),
        (16, LANE // 16 * 16, 2, 2),
    ],
)
def test_shared_loads(gpu, size, offsets, wavefronts, ideal):
    access = count(gpu, f"ld.shared.{LOADS[size]}, [%near]", offsets)["shared"]
    assert (access.wavefronts, access.ideal_wavefronts, access.executions) == (wavefronts, ideal, 1)


@pytest.mark.parametrize(
    ("offsets", "wavefronts"),
    [(16 * LANE, 4), (64 * LANE, 16), (128 * LANE, 32), (144 * LANE, 4), (128 * LANE + LANE % 8 * 16, 4)],
)
def test_ldmatrix(gpu, offsets, wavefronts):
    access = count(gpu, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%near]", offsets)
    assert (access["shared"].wavefronts, access["shared"].ideal_wavefronts) == (wavefronts, 4)


@pytest.mark.parametrize(
    ("size", "offsets", "sectors", "ideal"),
    [
        (4, 4 * LANE, 4, 4),
        (4, 4 * LANE[::-1], 4, 4),
        (4, 4 * LANE + 4, 5, 4),
        (4, 8 * LANE, 8, 4),
        (4, 128 * LANE, 32, 4),
        (4, 0 * LANE, 1, 1),
        (16, 16 * LANE, 16, 16),
    ],
)
def test_global_loads(gpu, size, offsets, sectors, ideal):
    access = count(gpu, f"ld.global.{LOADS[size]}, [%far]", offsets)["global"]
    assert (access.sectors, access.ideal_sectors, access.bytes_requested) == (sectors, ideal, 32 * size)


def test_only_active_lanes_count(gpu):
    access = count(gpu, "@%low st.shared.b32 [%near], 0", 128 * LANE)["shared"]
    assert (access.wavefronts, access.bytes_requested) == (8, 32)


def test_cp_async_counts_in_both_spaces(gpu):
    accesses = count(gpu, "cp.async.cg.shared.global [%near], [%far], 16, 8", 32 * LANE)
    assert (accesses["shared"].wavefronts, accesses["shared"].ideal_wavefronts) == (8, 4)
    assert (accesses["global"].sectors, accesses["global"].bytes_requested) == (32, 256)


def test_lanes_meet_again_after_a_block_that_lies_further_on(gpu):
    body = """
        .reg .b32 lane; .reg .b64 address; .reg .pred low;
        mov.u32 lane, %laneid; setp.lt.u32 low, lane, 8;
        ld.param.u64 address, [data]; mad.wide.u32 address, lane, 4, address;
        @low bra aside;
        joined: st.global.u32 [address], lane; ret;
        aside: add.u32 lane, lane, 1; bra joined;
    """
    counters.reset(gpu.library)
    gpu.launch(gpu.function(ptx_kernel(body), "kernel"), 1, 32, gpu.allocate(128))
    (store,) = counters.read(gpu.library).kernels["kernel"].accesses
    assert (store.executions, store.sectors, store.line, store.opcode) == (1, 4, 11, "st.global.u32")


@pytest.mark.parametrize(("name", "dtype"), [("fma_product", np.float32), ("mma_product", np.float16)])
def test_tiled_product_is_right_and_its_main_loop_is_clean(gpu, kernel, name, dtype):
    a, b = np.random.default_rng(0).integers(-8, 8, (2, 256, 256)).astype(np.float32)
    stored = (a.T, b) if name == "fma_product" else (a, b.T)
    out = gpu.allocate(a.nbytes)
    counters.reset(gpu.library)
    gpu.launch(
        kernel("products", name), (2, 2), 256, *(gpu.upload(x.astype(dtype)) for x in stored), out, 256
    )

    np.testing.assert_array_equal(gpu.download(out, a.shape), a @ b)
    main_loop = [access for access in counters.read(gpu.library).kernels[name].accesses if access.loop_depth]
    assert [access for access in main_loop if access.bank_conflicts or access.wasted_sectors] == []
    # Each operand is read once for each of the two tiles across the other.
    assert sum(32 * access.sectors for access in main_loop) == 2 * 2 * a.astype(dtype).nbytes


def test_calls_and_launches_are_counted_between_reset_and_stop(gpu):
    function = gpu.function(ptx_kernel("ret;"), "kernel")
    assert counters.executed_kernels(gpu.library) == set()
    gpu.launch(function, 1, 1, gpu.allocate(4))
    counters.reset(gpu.library)
    assert counters.read(gpu.library) == counters.Counts({}, {})
    assert counters.executed_kernels(gpu.library) == {"kernel"}

    for _ in range(2):
        gpu.launch(function, 1, 1, gpu.allocate(4))
    counters.stop(gpu.library)
    gpu.launch(function, 1, 1, gpu.allocate(4))
    counts = counters.read(gpu.library)
    assert counts.calls == {"cuMemAlloc": 2, "cuLaunchKernel": 2}
    assert counts.kernels["kernel"].launches == 2


REGISTERS = ".reg .b32 lane, x, left; .reg .b64 address; .reg .pred p, q;"


def run_counted(gpu, ptx: bytes, blocks=1, threads=32, sample=False) -> counters.KernelCounts:
    function = gpu.function(ptx, "kernel")
    counters.reset(gpu.library, sample=sample)
    gpu.launch(function, blocks, threads, gpu.allocate(4 * blocks))
    return counters.read(gpu.library).kernels["kernel"]


@pytest.mark.parametrize(
    ("body", "instructions"),
    [
        pytest.param("mov.u32 x, 1; ret;", 2, id="straight"),
        pytest.param("mov.u32 x, 1;", 1, id="no ret"),
        pytest.param("setp.eq.u32 p, 0, 1; @p mov.u32 x, 1; @p bra end; end: ret;", 4, id="predicated off"),
        pytest.param(
            "mov.u32 left, 10; again: sub.u32 left, left, 1; setp.ne.u32 p, left, 0; @p bra again; ret;",
            1 + 10 * 3 + 1,
            id="loop",
        ),
        pytest.param(
            "mov.u32 left, %laneid; again: setp.ne.u32 p, left, 0; sub.u32 left, left, 1; @p bra again; ret;",
            1 + 32 * 3 + 1,
            id="loop as long as its slowest lane",
        ),
        pytest.param(
            """mov.u32 lane, %laneid; setp.lt.u32 p, lane, 8; @p bra low;
            mov.u32 x, 1; bra joined;
            low: mov.u32 x, 2;
            joined: add.u32 x, x, 1; ret;""",
            3 + 2 + 1 + 2,
            id="both sides of a branch",
        ),
        pytest.param(
            """mov.u32 lane, %laneid; setp.lt.u32 p, lane, 8; @p bra low;
            bar.warp.sync -1; bra both;
            low: bar.warp.sync -1;
            both: shfl.sync.idx.b32 x, lane, 0, 31, -1; ret;""",
            3 + 2 + 1 + 2,
            id="lanes that wait for each other",
        ),
        pytest.param(
            "ld.param.u64 address, [data]; ld.global.u32 address, [address]; setp.eq.u32 q, 0, 0;"
            "setp.eq.and.u32 p, 0, 0, !q;",
            4,
            id="several emulator instructions each",
        ),
        pytest.param("ld.param.u64 address, [data]; prefetch.global.L2 [address]; ret;", 3, id="hint"),
    ],
)
def test_instructions_count_once_for_each_warp(gpu, body, instructions):
    ptx = ptx_kernel(REGISTERS + body)
    assert run_counted(gpu, ptx).instructions == instructions
    assert run_counted(gpu, ptx, blocks=3, threads=64).instructions == 6 * instructions


def test_a_call_counts_with_its_function(gpu):
    function = ".func nothing() { .reg .b32 y; mov.u32 y, 1; ret; }\n"
    ptx = ptx_kernel("call.uni nothing; call.uni nothing; ret;")
    counts = run_counted(gpu, ptx.replace(b".visible", function.encode() + b".visible"))
    assert counts.opcodes == {"call.uni": 2, "mov.u32": 2, "ret": 3}


@pytest.mark.parametrize("waiter", [0, 1])
def test_failed_waits_do_not_count(hopper, waiter):
    """Each launch turns the order of the warps round, so the waiter spins in one and not in the other."""
    body = f"""{REGISTERS} .shared .align 8 .b64 barrier;
        mov.u32 lane, %tid.x; setp.eq.u32 p, lane, 0; @p mbarrier.init.shared.b64 [barrier], 32; bar.sync 0;
        mov.u32 x, %warpid; setp.eq.u32 p, x, {waiter}; @p bra wait;
        mbarrier.arrive.shared.b64 _, [barrier]; ret;
        wait: mov.u32 x, 0; mbarrier.try_wait.parity.shared.b64 q, [barrier], x; @!q bra wait; ret;
    """
    function = hopper.function(ptx_kernel(body, target="sm_90"), "kernel")
    for _ in range(2):
        counters.reset(hopper.library)
        hopper.launch(function, 1, 64, 0)
        assert counters.read(hopper.library).kernels["kernel"].instructions == 2 * 7 + 2 + 4


def persistent(tiles: int) -> bytes:
    """Each block marks its place in `data`, and then takes every `gridDim.x`th tile."""
    return ptx_kernel(f"""{REGISTERS}
        mov.u32 x, %ctaid.x; mov.u32 left, %nctaid.x;
        ld.param.u64 address, [data]; mad.wide.u32 address, x, 4, address; st.global.u32 [address], 0;
        tile: {"add.u32 lane, x, 1;" * 20} add.u32 x, x, left; setp.lt.u32 p, x, {tiles}; @p bra tile;
    """)


@pytest.mark.parametrize(
    ("blocks", "tiles"), [(1, 5), (5, 7), (132, 132), (132, 133), (132, 200), (132, 263), (1000, 2345)]
)
def test_a_sample_of_blocks_stands_for_the_grid(gpu, blocks, tiles):
    counts = run_counted(gpu, persistent(tiles), blocks, sample=True)
    assert counts.instructions == pytest.approx(5 * blocks + 23 * tiles, rel=0.005)
    assert counts.longest_blocks == 5 + 23 * -(-tiles // blocks)
    assert [(access.executions, access.sectors) for access in counts.accesses] == [(blocks, blocks)]


def test_a_sample_is_few_blocks_and_ends_at_stop(gpu):
    function, marks = gpu.function(persistent(2345), "kernel"), gpu.allocate(4000)
    counters.reset(gpu.library, sample=True)
    gpu.launch(function, 1000, 32, marks)
    counters.stop(gpu.library)
    assert 0 < np.count_nonzero(gpu.download(marks, 1000) == 0) <= 48
    gpu.launch(function, 1000, 32, marks)
    assert not gpu.download(marks, 1000).any()


def test_new_memory_is_zero_only_on_request(gpu):
    with counters.zeroed_memory(gpu.library):
        with counters.zeroed_memory(gpu.library):
            pass
        zeroed = gpu.allocate(64)
    assert not gpu.download(zeroed, 16).any()
    assert np.isnan(gpu.download(gpu.allocate(64), 16)).all()
