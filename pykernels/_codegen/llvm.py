"""A sparse matrix's description as LLVM IR."""

from __future__ import annotations

import struct
from typing import Any

from numpy.typing import NDArray

from pykernels import _native
from pykernels._codegen.description import Description, Value, emit_product, emit_row
from pykernels._codegen.jit import MachineCode

_FUNCTION_SIZE = 256  # LLVM's time grows faster than a function's length.
_TYPES = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64"}


def compiled_for_host(description: Description) -> _native.GeneratedCode:
    code = MachineCode(_module(description), "spmv")
    return _native.wrap_function(code.address, code)


def _module(description: Description) -> str:
    code, bodies = _Function(description), []
    for group in description.groups(_FUNCTION_SIZE):
        for row in group:
            emit_row(code, row, description.parts)
        bodies.append(code.take_lines())
    if description.looped.numbers.size:
        code.emit_loops()
        bodies.append(code.take_lines())
    *others, main = bodies or [[]]
    main[:0] = [f"call void @rows{number}(ptr %x, ptr %y)" for number in range(len(others))]
    named = [
        *((f"internal void @rows{number}", body) for number, body in enumerate(others)),
        ("void @spmv", main),
    ]
    return "\n".join(
        [
            *(_table(name, array) for name, array in description.looped._asdict().items()),
            *code.declarations(),
            *(
                "\n".join([f"define {name}(ptr %x, ptr %y) nounwind {{", *body, "ret void", "}"])
                for name, body in named
            ),
        ]
    )


def _table(name: str, array: NDArray[Any]) -> str:
    escaped = "\\" + array.tobytes().hex("\\") if array.size else ""
    return f'@{name} = private constant [{array.nbytes} x i8] c"{escaped}", align 16'


class _Function:
    def __init__(self, description: Description) -> None:
        self._description, self._type = description, _TYPES[description.part_dtype.name]
        self._is_float = description.part_dtype.kind == "f"
        self._fused = f"@llvm.fmuladd.f{8 * description.part_dtype.itemsize}"
        self._lines: list[str] = []

    def take_lines(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines

    def declarations(self) -> list[str]:
        kind = self._type
        return [f"declare {kind} {self._fused}({kind}, {kind}, {kind})"] if self._is_float else []

    def _new(self, expression: str) -> Value:
        self._lines.append(f"%v{len(self._lines)} = {expression}")
        return f"%v{len(self._lines) - 1}"

    def _load(self, kind: str, array: str, index: int | Value) -> Value:
        return self._new(f"load {kind}, ptr {self._element(kind, array, index)}")

    def _element(self, kind: str, array: str, index: int | Value) -> Value:
        return self._new(f"getelementptr {kind}, ptr {array}, i32 {index}")

    def _binary(self, name: str, a: Value, b: Value) -> Value:
        return self._new(f"{'f' * self._is_float}{name} {self._type} {a}, {b}")

    def constant(self, number: Any) -> Value:
        if not self._is_float:
            return str(number)
        return f"0x{struct.pack('>d', number if number == number else float('nan')).hex()}"

    def load_x(self, index: int | Value) -> Value:
        return self._load(self._type, "%x", index)

    def store_sum(self, index: int | Value, value: Value) -> None:
        self._lines.append(f"store {self._type} {value}, ptr {self._element(self._type, '%y', index)}")

    def negate(self, a: Value) -> Value:
        return self._new(f"fneg {self._type} {a}")

    def add(self, a: Value, b: Value) -> Value:
        return self._binary("add", a, b)

    def subtract(self, a: Value, b: Value) -> Value:
        return self._binary("sub", a, b)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._binary("mul", a, b)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        if not self._is_float:
            return self.add(self.multiply(a, b), c)
        kind = self._type
        return self._new(f"call {kind} {self._fused}({kind} {a}, {kind} {b}, {kind} {c})")

    def emit_loops(self) -> None:
        parts, kind = range(self._description.parts), self._type

        def spread(index: Value) -> list[Value]:
            first = self._new(f"mul i32 {index}, {len(parts)}")
            return [self._new(f"add i32 {first}, {part}") for part in parts]

        self._lines += [
            "br label %loops",
            "loops:",
            "br label %row",
            "row:",
            "%i = phi i32 [0, %loops], [%next_i, %done]",
            "%next_i = add i32 %i, 1",
        ]
        start, end = (self._load("i32", "@starts", index) for index in ("%i", "%next_i"))
        self._lines += [
            "br label %test",
            "test:",
            f"%k = phi i32 [{start}, %row], [%next_k, %term]",
            *(
                f"%sum{part} = phi {kind} [{self.constant(0)}, %row], [%next_sum{part}, %term]"
                for part in parts
            ),
            f"%more = icmp slt i32 %k, {end}",
            "br i1 %more, label %term, label %done",
            "term:",
        ]
        factor = [self._load(kind, "@values", index) for index in spread("%k")]
        x = list(map(self.load_x, spread(self._load("i32", "@columns", "%k"))))
        for part, value in enumerate(emit_product(self, factor, x, [f"%sum{part}" for part in parts])):
            self._lines.append(f"%next_sum{part} = bitcast {kind} {value} to {kind}")
        self._lines += ["%next_k = add i32 %k, 1", "br label %test", "done:"]
        for part, index in enumerate(spread(self._load("i32", "@numbers", "%i"))):
            self.store_sum(index, f"%sum{part}")
        self._lines += [
            f"%more_rows = icmp slt i32 %next_i, {len(self._description.looped.numbers)}",
            "br i1 %more_rows, label %row, label %end",
            "end:",
        ]
