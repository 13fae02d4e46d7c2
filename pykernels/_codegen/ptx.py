"""A description as PTX, which the driver compiles.

A block is one warp. Each of the first blocks takes a group of written rows: all its lanes compute them, at no
extra cost, and one stores. Each of the others shares a looped row among its lanes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels import _native
from pykernels._codegen.description import Description, Value, WrittenRow, emit_product, emit_row

_GROUP_SIZE = 32  # A warp has about this many loads in flight.
_WARP = 32
_TYPES = {"float32": "f32", "float64": "f64", "int32": "s32", "int64": "s64"}

# Its one parameter is csrc/cuda/arguments/sparse.h's GeneratedArguments.
_MODULE = """\
.version 7.0
.target sm_80
.address_size 64
{tables}
.visible .entry spmv_generated(.param .align 8 .b8 arguments[24])
{{
.reg .pred %p, %first_lane;
.reg .b32 %block, %lane, %k, %end, %word, %high;
.reg .b64 %x, %y, %at;
.reg .{kind} %v<{registers}>;
ld.param.u64 %at, [arguments];
setp.eq.u64 %p, %at, 0;
@%p bra running;
ld.u32 %word, [%at];
setp.ne.u32 %p, %word, 0;
@%p ret;
running:
ld.param.u64 %x, [arguments+8];
ld.param.u64 %y, [arguments+16];
cvta.to.global.u64 %x, %x;
cvta.to.global.u64 %y, %y;
mov.u32 %block, %ctaid.x;
mov.u32 %lane, %tid.x;
setp.eq.u32 %first_lane, %lane, 0;
{body}
ret;
}}
"""


def compiled_for_device(description: Description, matrix: _native.Sparse) -> _native.GeneratedCode:
    return _native.load_ptx(matrix, *as_ptx(description))


def as_ptx(description: Description) -> tuple[str, int]:
    """The module, and its number of blocks."""
    code, groups = _Kernel(description), list(description.groups(_GROUP_SIZE))
    loops = len(description.looped.numbers)
    if loops:
        code.lines += [f"setp.lt.u32 %p, %block, {len(groups)};", "@%p bra written;"]
        code.emit_loop(len(groups))
        code.lines += ["ret;", "written:"]
    code.emit_groups(groups, 0)
    tables = [_table(name, array) for name, array in description.looped._asdict().items()] if loops else []
    fields = {"tables": "\n".join(tables), "kind": code.kind, "registers": code.registers + 1}
    return _MODULE.format(**fields, body="\n".join(code.lines)), len(groups) + loops


def _table(name: str, array: NDArray[Any]) -> str:
    words = np.frombuffer(array.tobytes() or bytes(4), np.uint32).tolist()
    return f".global .align 16 .b32 {name}[{len(words)}] = {{{', '.join(map(str, words))}}};"


class _Kernel:
    def __init__(self, description: Description) -> None:
        self._parts, self._dtype = description.parts, description.part_dtype
        self._is_float = self._dtype.kind == "f"
        self._rounded = ".rn" if self._is_float else ""
        self.kind = _TYPES[self._dtype.name]
        self.lines: list[str] = []
        self.registers = 0

    def _new(self, opcode: str, *operands: str) -> Value:
        self.registers += 1
        self.lines.append(f"{opcode}.{self.kind} %v{self.registers}, {', '.join(operands)};")
        return f"%v{self.registers}"

    def constant(self, number: Any) -> Value:
        bits = np.array(number, self._dtype.newbyteorder(">")).tobytes().hex()
        return self._new("mov", {"f32": "0f", "f64": "0d"}.get(self.kind, "0x") + bits)

    def load_x(self, index: int) -> Value:
        return self._new("ld.global", f"[%x+{index * self._dtype.itemsize}]")

    def store_sum(self, index: int, value: Value, base: str = "%y") -> None:
        self.lines.append(
            f"@%first_lane st.global.{self.kind} [{base}+{index * self._dtype.itemsize}], {value};"
        )

    def negate(self, a: Value) -> Value:
        return self._new("neg", a)

    def add(self, a: Value, b: Value) -> Value:
        return self._new(f"add{self._rounded}", a, b)

    def subtract(self, a: Value, b: Value) -> Value:
        return self._new(f"sub{self._rounded}", a, b)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._new("mul.rn" if self._is_float else "mul.lo", a, b)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self._new("fma.rn" if self._is_float else "mad.lo", a, b, c)

    def emit_groups(self, groups: list[list[WrittenRow]], first: int) -> None:
        """A binary search for the block's own group."""
        if len(groups) > 1:
            half = len(groups) // 2
            self.lines += [f"setp.ge.u32 %p, %block, {first + half};", f"@%p bra from{first + half};"]
            self.emit_groups(groups[:half], first)
            self.lines += ["ret;", f"from{first + half}:"]
            self.emit_groups(groups[half:], first + half)
        elif groups:
            start = len(self.lines)
            for row in groups[0]:
                emit_row(self, row, self._parts)
            # ptxas cannot tell that x and the sums are apart, so a store would hold back the loads after it.
            self.lines[start:] = sorted(self.lines[start:], key=lambda line: line.startswith("@"))

    def emit_loop(self, first_block: int) -> None:
        size = self._dtype.itemsize

        def point_at(array: str, index: str, item_bytes: int) -> None:
            self.lines += [f"mov.u64 %at, {array};", f"mad.wide.u32 %at, {index}, {item_bytes}, %at;"]

        def load_number(array: str, index: str) -> list[Value]:
            point_at(array, index, size * self._parts)
            return [self._new("ld.global", f"[%at+{part * size}]") for part in range(self._parts)]

        self.lines.append(f"sub.u32 %block, %block, {first_block};")
        point_at("starts", "%block", 4)
        self.lines += ["ld.global.u32 %k, [%at];", "ld.global.u32 %end, [%at+4];", "add.u32 %k, %k, %lane;"]
        sums = [self.constant(0) for _ in range(self._parts)]
        self.lines += ["test:", "setp.ge.u32 %p, %k, %end;", "@%p bra done;"]
        point_at("columns", "%k", 4)
        self.lines.append("ld.global.u32 %word, [%at];")
        later = emit_product(self, load_number("values", "%k"), load_number("%x", "%word"), sums)
        self.lines += [f"mov.{self.kind} {old}, {new};" for old, new in zip(sums, later, strict=True)]
        self.lines += [f"add.u32 %k, %k, {_WARP};", "bra test;", "done:"]
        for distance in (16, 8, 4, 2, 1):
            sums = [self.add(value, self._from_lane(value, distance)) for value in sums]
        point_at("numbers", "%block", 4)
        self.lines.append("ld.global.u32 %word, [%at];")
        point_at("%y", "%word", size * self._parts)
        for part, value in enumerate(sums):
            self.store_sum(part, value, "%at")

    def _from_lane(self, value: Value, distance: int) -> Value:
        words = ["%word", "%high"][: self._dtype.itemsize // 4]
        move, packed = ("mov.b64", "{%word, %high}") if words[1:] else ("mov.b32", "%word")
        self.registers += 1
        self.lines += [
            f"{move} {packed}, {value};",
            *(f"shfl.sync.bfly.b32 {word}, {word}, {distance}, 31, 0xffffffff;" for word in words),
            f"{move} %v{self.registers}, {packed};",
        ]
        return f"%v{self.registers}"
