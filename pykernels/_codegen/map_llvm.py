"""A loop nest as LLVM IR. Each opcode's lines come from the interpreter's own arithmetic (`llvm_of`).

A unit of work is one segment of a row. What is the same along the row is computed at its start, then come
whole vectors, and then one more for the row's last elements. Every vector's length is a power of two, since
LLVM aborts on some others. So that last one joins two runs that may overlap.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import prod

from pykernels import _native
from pykernels._codegen.dataflow import BOOL, FLOAT64, LoopNest, Operand, Step, Value
from pykernels._codegen.jit import MachineCode
from pykernels._dtypes import DType

_SEGMENT = 2048  # Elements: enough to hide a unit's set-up, and few enough to share among threads.
_X86_VECTOR_BYTES = {"avx512": 64, "avx2": 32}
# Two cover the latency of a polynomial or a sum. Four spill, which at some stack addresses is slow.
_VECTORS_AT_ONCE = 2
_LONG_ROW = 1024
_LEAST_STREAMED_BYTES = 16 << 20  # With its input, such a result fills a last-level cache.
_LEAST_PREFETCHED_BYTES = 12 << 20  # Prefetching costs a little where the cache has it all.
_LINE_BYTES, _PREFETCH_BYTES = 64, 1024
_BYTES_A_CYCLE, _LINES_A_CYCLE = 32, 2
_TYPES = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64"}
_STORED = _TYPES | {"bool": "i8", "float16": "half", "bfloat16": "i16"}


def staged_for_host(nest: LoopNest, total: tuple[DType, float] | None) -> _native.Launch:
    """`total` is the type of the sum, and its factor."""
    function = _Function(nest)
    code = _compiled(function.source())
    moved = sum({each.pointer: each.dtype.itemsize for each in nest.operands if each.step}.values())
    cycles = nest.size * (moved / _BYTES_A_CYCLE + function.lines_an_element / _LINES_A_CYCLE)
    staged = _native.StagedMap(len(nest.operands), prod(nest.shape[:-1]) * function.segments, total)
    return _native.prepare_staged(staged, code.address, code, nest.shape[-1], cycles)


@lru_cache(maxsize=1024)
def _compiled(source: str) -> MachineCode:
    return MachineCode(source, "staged")


class _Function:
    def __init__(self, nest: LoopNest) -> None:
        self._nest, self._needed = nest, nest.needed()
        widest = max(nest.steps[value].dtype.itemsize for value in self._needed)
        x86_bytes, is_long = _X86_VECTOR_BYTES.get(_native.current_isa()), nest.shape[-1] >= _LONG_ROW
        self._width = _VECTORS_AT_ONCE * (x86_bytes or 16) // widest
        long_runs = {
            each: nest.size * each.dtype.itemsize
            for each in nest.operands
            if x86_bytes and is_long and each.step == 1 and 0 not in each.strides
        }
        loaded = {nest.operands[step.detail] for step in nest.steps if step.opcode == "load"}
        self._prefetched = {each for each, size in long_runs.items() if size >= _LEAST_PREFETCHED_BYTES}
        self._streamed = {each for each, size in long_runs.items() if size >= _LEAST_STREAMED_BYTES} - loaded
        self._rest = nest.shape[-1] % self._width
        self.segments = max(1, -((self._rest - nest.shape[-1]) // _SEGMENT))
        self.lines_an_element = 0.0
        self._lines: list[str] = []
        self._names = dict[Value, str]()
        self._set_count(self._width)

    def _set_count(self, count: int) -> None:
        """The elements that the next lines compute."""
        self._run = 1 << count.bit_length() >> 1
        self._run_starts = sorted({0, count - self._run})
        self._columns = [start + lane for start in self._run_starts for lane in range(self._run)]
        self._lanes = len(self._columns)

    def source(self) -> str:
        nest, sums = self._nest, f"<{self._width} x double>"
        self._lines += [
            "define double @staged(ptr %pointers, i64 %first, i64 %end, i64 %length) nounwind {",
            "entry:",
            f"%spare_x = alloca {sums}, align 8",
            f"%spare_y = alloca {sums}, align 8",
        ]
        bases = {n: self._new(f"load ptr, ptr {self._at('ptr', '%pointers', n)}") for n in nest.pointers()}
        for pointer, operand in {each.pointer: each for each in nest.operands}.items():
            for number, stride in operand.moves:
                index = self._new(f"load i64, ptr {bases[nest.operands[number].pointer]}")
                bases[pointer] = self._at(
                    _stored(operand), bases[pointer], self._new(f"mul i64 {index}, {stride}")
                )
        self._lines += [
            "br label %unit",
            "unit:",
            "%number = phi i64 [%first, %entry], [%next_number, %unit_end]",
            f"%sums = phi {sums} [zeroinitializer, %entry], [%unit_sums, %unit_end]",
        ]
        # With one row, its length is an argument, so that arrays of many sizes share the code.
        is_flat = len(nest.shape) == 1
        whole = self._new(f"sub i64 {'%length' if is_flat else nest.shape[-1]}, {self._rest}")
        row, segment = ("0", "%number") if is_flat else self._divided("%number", self.segments)
        rows = self._row_starts(bases, row)
        start, stop = self._new(f"mul i64 {segment}, {_SEGMENT}"), whole
        if is_flat or self.segments > 1:
            stop = self._new(
                f"call i64 @llvm.smin(i64 {self._new(f'add i64 {start}, {_SEGMENT}')}, i64 {whole})"
            )
        so_far = self._whole_vectors(rows, start, stop) if nest.shape[-1] >= self._width else "%sums"
        self._lines += ["br label %row_end", "row_end:"]
        self._lines += [
            f"br i1 {self._new(f'icmp eq i64 {stop}, {whole}')}, label %rest, label %unit_end",
            "rest:",
        ]
        self._set_count(self._rest)
        self._names = {}
        with_rest = self._elements(rows, whole, so_far) if self._rest else so_far
        self._lines += [
            "br label %rest_end",
            "rest_end:",
            "br label %unit_end",
            "unit_end:",
            f"%unit_sums = phi {sums} [{so_far}, %row_end], [{with_rest}, %rest_end]",
            "%next_number = add i64 %number, 1",
            "%more_units = icmp slt i64 %next_number, %end",
            "br i1 %more_units, label %unit, label %done",
            "done:",
        ]
        if self._streamed:
            self._add("call void @llvm.x86.sse.sfence()")
        total = "0.0" if nest.summed is None else self._lane_total("%unit_sums")
        return "\n".join([*self._lines, f"ret double {total}", "}"])

    def _row_starts(self, bases: dict[int, str], row: str) -> list[str]:
        digits: list[str] = []
        for size in self._nest.shape[-2:0:-1]:
            row, digit = self._divided(row, size)
            digits.insert(0, digit)
        starts: dict[tuple[int, tuple[int, ...]], str] = {}
        for operand in self._nest.operands:
            if (key := (operand.pointer, operand.strides)) not in starts:
                starts[key] = bases[operand.pointer]
                for digit, stride in zip([row, *digits], operand.strides[:-1], strict=False):
                    starts[key] = self._at(
                        _stored(operand), starts[key], self._new(f"mul i64 {digit}, {stride}")
                    )
        return [starts[operand.pointer, operand.strides] for operand in self._nest.operands]

    def _whole_vectors(self, rows: list[str], start: str, stop: str) -> str:
        same = self._nest.same_along_rows()
        self._compute((value for value in self._needed if value in same), rows, "0")
        sums = f"<{self._width} x double>"
        self._lines += [
            "br label %before",
            "before:",
            "br label %vector",
            "vector:",
            f"%column = phi i64 [{start}, %before], [%next_column, %vector_end]",
            f"%running = phi {sums} [%sums, %before], [%vector_sums, %vector_end]",
        ]
        first_line = len(self._lines)
        latest = self._elements(rows, "%column", "%running")
        self.lines_an_element = (len(self._lines) - first_line) * _VECTORS_AT_ONCE / self._width
        self._lines += [
            "br label %vector_end",
            "vector_end:",
            f"%vector_sums = bitcast {sums} {latest} to {sums}",
            f"%next_column = add nsw i64 %column, {self._width}",
            f"%more_columns = icmp slt i64 %next_column, {stop}",
            "br i1 %more_columns, label %vector, label %after",
            "after:",
        ]
        return "%vector_sums"

    def _elements(self, rows: list[str], column: str, sums: str) -> str:
        """One vector of them. It gives the sums so far."""
        nest = self._nest
        self._compute([value for value in self._needed if value not in self._names], rows, column)
        for number, value in nest.stores:
            self._store(nest.operands[number], rows[number], column, self._names[value])
        if nest.summed is None:
            return sums
        terms = self._convert(self._names[nest.summed], nest.steps[nest.summed].dtype, FLOAT64)
        firsts = [self._columns.index(column) for column in sorted(set(self._columns))]
        padded = self._shuffle(terms, "double", firsts + [self._lanes] * (self._width - len(firsts)))
        return self._new(f"fadd <{self._width} x double> {sums}, {padded}")

    def _lane_total(self, sums: str) -> str:
        self._lanes = self._width
        while (half := self._lanes // 2) > 0:
            low, high = (self._shuffle(sums, "double", range(at, at + half)) for at in (0, half))
            sums, self._lanes = self._new(f"fadd <{half} x double> {low}, {high}"), half
        return self._new(f"extractelement <1 x double> {sums}, i32 0")

    # Steps. In these lines `#` is the number of lanes.

    def _compute(self, values: Iterable[Value], rows: list[str], column: str) -> None:
        for value in values:
            step = self._nest.steps[value]
            if step.opcode == "load":
                self._names[value] = self._load(self._nest.operands[step.detail], rows[step.detail], column)
            else:
                self._names[value] = self._step(step, [self._names[each] for each in step.arguments])

    def _step(self, step: Step, arguments: list[str]) -> str:
        if step.opcode == "constant":
            bits = f"i{8 * step.dtype.itemsize}"
            return self._new(f"bitcast <# x {bits}> splat ({bits} {step.detail}) to {_vector(step.dtype)}")
        source = self._nest.steps[step.arguments[0]].dtype
        if step.opcode == "convert":
            return self._convert(arguments[0], source, step.dtype)
        if step.opcode == "nonzero":
            return self._nonzero(arguments[0], _TYPES[source.name])
        if step.opcode in ("float16", "bfloat16"):
            return self._widened(self._narrowed(arguments[0], step.opcode), step.opcode)
        lines = _native.llvm_of(step.opcode, step.dtype).replace("#", str(self._lanes))
        for placeholder, argument in zip("abc", arguments, strict=False):
            lines = lines.replace(f"%${placeholder}", argument)
        prefix = f"s{len(self._lines)}_"
        self._lines += lines.replace("$", prefix).splitlines()
        return f"%{prefix}result"

    def _convert(self, value: str, source: DType, target: DType) -> str:
        if source == target:
            return value
        given, wanted, widens = (
            f"{_vector(source)} {value}",
            _vector(target),
            target.itemsize > source.itemsize,
        )
        if (source.kind, target.kind) == ("f", "i"):
            return self._new(f"call {wanted} @llvm.fptosi.sat({given})")
        if source.kind != target.kind:
            return self._new(f"sitofp {given} to {wanted}")
        extend, truncate = ("fpext", "fptrunc") if source.kind == "f" else ("sext", "trunc")
        return self._new(f"{extend if widens else truncate} {given} to {wanted}")

    def _nonzero(self, value: str, kind: str) -> str:
        test = self._new(
            f"{'icmp ne' if kind[0] == 'i' else 'fcmp une'} <# x {kind}> {value}, zeroinitializer"
        )
        return self._new(f"zext <# x i1> {test} to <# x i32>")

    def _widened(self, value: str, dtype: str) -> str:
        if dtype == "bfloat16":
            bits = self._words("shl", self._new(f"zext <# x i16> {value} to <# x i32>"), 16)
            return self._new(f"bitcast <# x i32> {bits} to <# x float>")
        if dtype == "float16":
            return self._new(f"fpext <# x half> {value} to <# x float>")
        return self._nonzero(value, "i8") if dtype == BOOL.name else value

    def _narrowed(self, value: str, dtype: str) -> str:
        if dtype == "bfloat16":  # To the nearest, with ties to even.
            bits = self._new(f"bitcast <# x float> {value} to <# x i32>")
            upper = self._words("lshr", bits, 16)
            nudged = self._words("add", self._words("add", bits, 0x7FFF), self._words("and", upper, 1))
            nearest, quiet = self._words("lshr", nudged, 16), self._words("or", upper, 0x40)
            is_nan = self._new(f"fcmp uno <# x float> {value}, {value}")
            chosen = self._new(f"select <# x i1> {is_nan}, <# x i32> {quiet}, <# x i32> {nearest}")
            return self._new(f"trunc <# x i32> {chosen} to <# x i16>")
        if dtype == "float16":
            return self._new(f"fptrunc <# x float> {value} to <# x half>")
        return self._new(f"trunc <# x i32> {value} to <# x i8>") if dtype == BOOL.name else value

    # Memory.

    def _places(self, operand: Operand, row: str, column: str) -> tuple[list[str], str]:
        """Where each run starts, or else where each lane is."""
        kind = _stored(operand)
        start = self._at(kind, row, self._new(f"mul nsw i64 {column}, {operand.step}"))
        columns = {0: [0], 1: self._run_starts}.get(operand.step, self._columns)
        return [self._at(kind, start, operand.offset + each * operand.step) for each in columns], kind

    def _load(self, operand: Operand, row: str, column: str) -> str:
        places, kind = self._places(operand, row, column)
        if operand.step == 1:
            run = f"<{self._run} x {kind}>"
            runs = [self._new(f"load {run}, ptr {place}, align {operand.dtype.itemsize}") for place in places]
            vector = self._new(
                f"shufflevector {run} {runs[0]}, {run} {runs[-1]}, {_mask(range(self._lanes))}"
            )
            self._prefetch(operand, places[0])
        else:
            vector = "poison"
            for lane, place in enumerate(places):
                element = self._new(f"load {kind}, ptr {place}")
                vector = self._new(f"insertelement <# x {kind}> {vector}, {kind} {element}, i32 {lane}")
        vector = vector if operand.step else self._shuffle(vector, kind, [0] * self._lanes)
        return self._widened(vector, operand.dtype.name)

    def _store(self, operand: Operand, row: str, column: str, value: str) -> None:
        (places, kind), vector = self._places(operand, row, column), self._narrowed(value, operand.dtype.name)
        for number, place in enumerate(places):
            if operand.step != 1:
                element = self._new(f"extractelement <# x {kind}> {vector}, i32 {number}")
                self._add(f"store {kind} {element}, ptr {place}")
                continue
            run = self._shuffle(vector, kind, range(number * self._run, (number + 1) * self._run))
            store = f"store <{self._run} x {kind}> {run}, ptr {place}, align"
            if operand in self._streamed and self._run == self._width:
                self._stream(store, place, operand.dtype.itemsize)
            else:
                self._add(f"{store} {operand.dtype.itemsize}")

    def _prefetch(self, operand: Operand, place: str) -> None:
        """A long body fills the processor's window, which then has too few loads in flight."""
        foremost = max(each.offset for each in self._nest.operands if each.pointer == operand.pointer)
        if operand in self._prefetched and operand.offset == foremost:
            for line in range(0, self._lanes * operand.dtype.itemsize, _LINE_BYTES):
                ahead = self._at("i8", place, _PREFETCH_BYTES + line)
                self._add(f"call void @llvm.prefetch(ptr {ahead}, i32 0, i32 3, i32 1)")

    def _stream(self, store: str, place: str, alignment: int) -> None:
        """Storing past the cache spares reading each line first, but needs 16-byte alignment."""
        excess = self._new(f"and i64 {self._new(f'ptrtoint ptr {place} to i64')}, 15")
        is_aligned, label = self._new(f"icmp eq i64 {excess}, 0"), f"store{len(self._lines)}"
        self._add(f"br i1 {is_aligned}, label %{label}_past, label %{label}_plain")
        for way, ending in (("past", "16, !nontemporal !{i32 1}"), ("plain", alignment)):
            for line in (f"{label}_{way}:", f"{store} {ending}", f"br label %{label}_end"):
                self._add(line)
        self._add(f"{label}_end:")

    # Lines.

    def _add(self, line: str) -> None:
        self._lines.append(line.replace("#", str(self._lanes)))

    def _new(self, expression: str) -> str:
        self._add(f"%v{len(self._lines)} = {expression}")
        return f"%v{len(self._lines) - 1}"

    def _at(self, kind: str, pointer: str, index: int | str) -> str:
        return self._new(f"getelementptr {kind}, ptr {pointer}, i64 {index}")

    def _divided(self, index: str, size: int) -> tuple[str, str]:
        return self._new(f"udiv i64 {index}, {size}"), self._new(f"urem i64 {index}, {size}")

    def _words(self, opcode: str, a: str, b: str | int) -> str:
        return self._new(f"{opcode} <# x i32> {a}, {b if isinstance(b, str) else f'splat (i32 {b})'}")

    def _shuffle(self, vector: str, kind: str, picked: Iterable[int]) -> str:
        """A lane past the last is 0."""
        return self._new(
            f"shufflevector <# x {kind}> {vector}, <# x {kind}> zeroinitializer, {_mask(picked)}"
        )


def _mask(lanes: Iterable[int]) -> str:
    items = [f"i32 {lane}" for lane in lanes]
    return f"<{len(items)} x i32> <{', '.join(items)}>"


def _vector(dtype: DType) -> str:
    return f"<# x {_TYPES[dtype.name]}>"


def _stored(operand: Operand) -> str:
    return _STORED[operand.dtype.name]
