"""The corners of single instructions, which compiled code seldom reaches."""

import numpy as np
import pytest

from tests.emulator import counters
from tests.emulator.harness import DriverError, ptx_kernel

ONE, TINY, NAN, INFINITY = "0f3F800000", "0f33000000", "0f7FC00000", "0f7F800000"  # TINY is 2 ** -25.

CASES = {
    f"add.rn.f32 r, {ONE}, {TINY}": 0x3F800000,
    f"add.rp.f32 r, {ONE}, {TINY}": 0x3F800001,
    f"sub.rz.f32 r, {ONE}, {TINY}": 0x3F7FFFFF,
    f"fma.rm.f32 r, {TINY}, 0fBF800000, 0fBF800000": 0xBF800001,
    f"add.sat.f32 r, {ONE}, {ONE}": 0x3F800000,
    f"add.sat.f32 r, {NAN}, {ONE}": 0,
    f"mul.f32 r, 0f80000001, {ONE}": 0x80000001,
    f"mul.ftz.f32 r, 0f80000001, {ONE}": 0x80000000,
    f"sub.f32 r, {INFINITY}, {INFINITY}": 0x7FFFFFFF,
    f"max.f32 r, {ONE}, {NAN}": 0x3F800000,
    f"max.NaN.f32 r, {ONE}, {NAN}": 0x7FFFFFFF,
    "dp4a.s32.s32 r, 0x807F02FF, 0x80FF0305, 1000": 128 * 128 - 127 + 6 - 5 + 1000,
    "min.f32 r, 0f00000000, 0f80000000": 0x80000000,
    "div.rp.f64 d, 1.0, 3.0": 0x3FD5555555555556,
    "mov.b32 r, 0x40003C00; fma.rn.f16x2 r, r, r, r": 0x46004000,
    "mov.b32 r, 0xC0003C00; fma.rn.relu.f16x2 r, r, 0x3C003C00, r": 0x00004000,
    "mov.b32 r, 0xC0003C00; set.gt.f16x2.f16x2 r, 0, r": 0x3C000000,
    f"set.nan.u32.f32 r, {NAN}, {ONE}": 0xFFFFFFFF,
    "mov.b16 h, 0x3F80; add.rn.bf16 h, h, h; cvt.f32.bf16 r, h": 0x40000000,
    "cvt.rz.f16.f32 h, 100000.0; cvt.u32.u16 r, h": 0x7BFF,
    "cvt.rp.f16.f32 h, 0f00000001; cvt.u32.u16 r, h": 1,
    "cvt.rn.bf16x2.f32 r, 1.0, -2.0": 0x3F80C000,
    "cvt.rn.relu.f16x2.f32 r, 1.0, -2.0": 0x3C000000,
    "cvt.rna.tf32.f32 r, 0f3F801000": 0x3F802000,
    "cvt.rna.tf32.f32 r, 0f3F800FFF": 0x3F800000,
    "cvt.rni.s32.f32 r, 2.5": 2,
    "cvt.rmi.s32.f32 r, -0.5": 0xFFFFFFFF,
    f"cvt.rzi.s32.f32 r, {INFINITY}": 0x7FFFFFFF,
    f"cvt.rzi.s32.f32 r, {NAN}": 0,
    "cvt.rzi.u32.f32 r, -3.0": 0,
    "cvt.rz.f32.u64 r, 0xFFFFFFFFFFFFFFFF": 0x5F7FFFFF,
    "mov.b64 d, 0x180; cvt.s64.s8 d, d": 0xFFFFFFFFFFFFFF80,
    "st.global.b8 [address], 0x80; ld.global.s8 d, [address]": 0xFFFFFFFFFFFFFF80,
    "shl.b32 r, 1, 32": 0,
    "shr.s32 r, -8, 40": 0xFFFFFFFF,
    "shr.u64 d, -1, 64": 0,
    "shf.r.clamp.b32 r, 1, 2, 40": 2,
    "bfe.s32 r, 0xA50, 8, 4": 0xFFFFFFFA,
    "bfe.u32 r, 0xF0000000, 28, 8": 0xF,
    "bfi.b32 r, 0xFF, 0x1000, 4, 4": 0x10F0,
    "bfind.s32 r, -16": 3,
    "bfind.shiftamt.u32 r, 0": 0xFFFFFFFF,
    "lop3.b32 r, 0xF0, 0xCC, 0xAA, 0x6A": 0x6A,
    "prmt.b32 r, 0x00008001, 0x7F, 0x9C40": 0xFF007F01,
    "div.s32 r, -2147483648, -1": 0x80000000,
    "add.cc.u32 r, -1, 1; addc.u32 r, 5, 0": 6,
    "sub.cc.u32 r, 0, 1; subc.u32 r, 5, 0": 4,
    f"setp.neu.f32 p, {NAN}, {NAN}; selp.b32 r, 7, 9, p": 7,
    f"setp.ne.f32 p, {NAN}, {NAN}; selp.b32 r, 7, 9, p": 9,
    "setp.lt.u32 p|q, -1, 0; setp.eq.and.u32 p, 1, 1, !p; and.pred p, p, q; selp.b32 r, 7, 9, p": 7,
    f"testp.finite.f32 p, {INFINITY}; selp.b32 r, 7, 9, p": 9,
    "t: .branchtargets a, b; brx.idx 1, t; a: mov.b32 r, 7; bra c; b: mov.b32 r, 9; c: mov.b32 r, r": 9,
    "st.global.u32 [address], 3; atom.cas.b32 r, [address], 3, 8; atom.exch.b32 r, [address], 0": 8,
    "st.global.u64 [address], -1; cp.async.ca.shared.global [cell], [address], 8, 3; cp.async.wait_all;"
    "ld.shared.u64 d, [cell]": 0xFFFFFF,
    "cp.async.ca.shared.global [cell], [0], 8, 0; cp.async.wait_all; ld.shared.u64 d, [cell]; not.b64 d, d": 2
    ** 64
    - 1,
}


def load(gpu, code: str) -> int:
    """A kernel that stores whichever of r and d the code sets."""
    body = f"""
        .reg .b16 h; .reg .b32 r; .reg .b64 d, address; .reg .pred p, q; .shared .b64 cell;
        ld.param.u64 address, [data]; mov.b32 r, 0; mov.b64 d, 0;
        {code};
        mad.wide.u32 d, r, 1, d; st.global.u64 [address], d;
    """
    return gpu.function(ptx_kernel(body), "kernel")


def test_corner_cases(gpu):
    out, found = gpu.allocate(8), {}
    for code in CASES:
        gpu.launch(load(gpu, code), 1, 1, out)
        found[code] = int(gpu.download(out, (), np.uint64))
    assert found == CASES


@pytest.mark.parametrize(
    "code",
    [
        "dp2a.lo.u32.u32 r, r, r, r",
        "dp4a.s32.u32 r, r, r, r",
        "add.sat.s32 r, r, r",
        "prmt.b32.f4e r, r, r, r",
    ],
)
def test_unknown_instruction_or_modifier_is_named(gpu, code):
    with pytest.raises(DriverError, match="INVALID_PTX"):
        gpu.launch(load(gpu, code), 1, 1, 0)
    assert f"unsupported instruction {code.split()[0]}\n" in counters.last_fault(gpu.library)


def test_tensor_instructions_need_the_whole_warp(gpu):
    code = "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {r, r, r, r}, {r, r}, {r}, {r, r, r, r}"
    gpu.launch(load(gpu, code), 1, 32, gpu.allocate(8))
    gpu.cuCtxSynchronize()
    gpu.launch(load(gpu, code), 1, 31, gpu.allocate(8))
    with pytest.raises(DriverError, match="ILLEGAL_INSTRUCTION"):
        gpu.cuCtxSynchronize()
