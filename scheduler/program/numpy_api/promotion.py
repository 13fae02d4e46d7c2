"""NumPy 2's rules for types. Commands never mix types, so operands are cast before and results after."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pykernels._internal import BFLOAT16, FLOAT32, INT8, DType, as_dtype, on_host, wide_type
from scheduler.ir import View
from scheduler.ir.literals import is_literal
from scheduler.ops.composed import as_type
from scheduler.program.editor import Editor
from scheduler.program.program import Program, editor_of

BOOL, INT32, INT64, FLOAT16, FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "float16", "float64"))
_WEAK = (int, float, complex)  # Python's own numbers, which give way to another operand's type.


def editor_for(view: View) -> Editor:
    return editor_of(cast("Program", view.program))


def first_view(name: str, operands: Sequence[Any]) -> View:
    for operand in operands:
        if isinstance(operand, View):
            return operand
    raise TypeError(f"{name}: none of the operands is a view; make one with p.constant")


def _array(name: str, operand: Any) -> Any:
    if isinstance(operand, bool):
        raise TypeError(
            f"{name}: an operand is {operand}, which is what == makes of two views; "
            f"compare with np.equal, or write np.{operand}_"
        )
    return np.asarray(operand) if is_literal(operand) else on_host(name, "an operand", operand)


def dtype_of(name: str, operand: Any) -> DType:
    return cast("DType", (operand if isinstance(operand, View) else _array(name, operand)).dtype)


def as_view(name: str, beside: View, operand: Any, dtype: DType) -> View:
    """The operand in that type, and in the program of `beside`."""
    editor, dtype = editor_for(beside), as_dtype(name, "the type to compute in", dtype)
    if isinstance(operand, View):
        editor.check_view(name, "an operand", operand, editor.scope)
        return as_type(operand, dtype)
    if type(operand) in _WEAK:
        return editor.literal(name, bool(operand) if dtype == BOOL else operand, dtype)
    return editor.constant(name, "an operand", _array(name, operand).astype(dtype))


def loop_types(name: str, ufunc: np.ufunc, operands: Sequence[Any], dtype: Any = None) -> list[DType]:
    """The types that NumPy gives the operands, and then the result's. bfloat16 is treated as float16 is."""
    given: list[Any] = [type(each) if type(each) in _WEAK else dtype_of(name, each) for each in operands]
    wanted = None if dtype is None else as_dtype(name, "dtype", dtype)
    halves = {each for each in (*given, wanted) if isinstance(each, np.dtype)} & {FLOAT16, BFLOAT16}
    stand_in = FLOAT32 if len(halves) == 2 and wanted is None else FLOAT16
    *given, wanted = (stand_in if each in halves else each for each in (*given, wanted))
    fixed: dict[str, Any] = {} if wanted is None else {"signature": (*[None] * len(given), wanted)}
    try:
        found = ufunc.resolve_dtypes((*given, None), **fixed)
    except TypeError:
        types = " and ".join(str(dtype_of(name, each)) for each in operands)
        raise TypeError(f"{name} does not take {types}{f' with dtype={dtype}' * bool(fixed)}") from None
    half = np.dtype(dtype) if wanted == FLOAT16 else BFLOAT16 if BFLOAT16 in halves else FLOAT16
    return [half if each == FLOAT16 else each for each in found]


def promoted(name: str, operands: Sequence[Any], dtype: Any = None, beside: View | None = None) -> list[View]:
    """The operands as views of their common type, or of `dtype`."""
    beside = first_view(name, operands) if beside is None else beside
    common = common_type(name, operands)
    if dtype is not None:
        wanted = as_dtype(name, "dtype", dtype)
        check_cast(name, common, wanted, "dtype")
        common = wanted
    return [as_view(name, beside, each, common) for each in operands]


def common_type(name: str, operands: Sequence[Any]) -> DType:
    weak = [type(each)() for each in operands if type(each) in _WEAK]
    types = {dtype_of(name, each) for each in operands if type(each) not in _WEAK}
    if BFLOAT16 not in types:
        return np.result_type(*types, *weak)
    found = np.result_type(*types - {BFLOAT16}, FLOAT32 if FLOAT16 in types else FLOAT16, *weak)
    return BFLOAT16 if found == FLOAT16 else found


def as_arrays(operands: Sequence[Any]) -> list[Any]:
    """For the functions in which NumPy gives a Python number its full type."""
    return [np.asarray(each) if type(each) in _WEAK else each for each in operands]


def widened(x: View) -> View:
    """In a type that takes arithmetic, and from which a cast gives what NumPy computes in x's own."""
    return as_type(x, INT32 if x.dtype in (BOOL, INT8) else wide_type(x.dtype))


def as_number_type(x: View) -> View:
    """The same for one op, which widens 16-bit floats itself."""
    return as_type(x, INT32) if x.dtype in (BOOL, INT8) else x


def inexact(x: View) -> View:
    return as_type(x, FLOAT64) if x.dtype.kind in "bi" else x


def copied(result: View, *operands: View) -> View:
    """For where NumPy makes a new array, even if it has nothing to compute."""
    return result.program.copy(result) if any(result.buffer is x.buffer for x in operands) else result


def check_cast(name: str, source: DType, target: DType, argument: str) -> None:
    given, wanted = (FLOAT32 if each == BFLOAT16 else each for each in (source, target))
    if not np.can_cast(given, wanted, "same_kind"):
        raise TypeError(
            f"{name}: the values are {source} but {argument} is {target}; convert them with astype"
        )


def stored(name: str, result: Any, out: Any) -> Any:
    if out is None:
        return result
    editor = editor_for(result)
    editor.check_view(name, "out", out, editor.scope)
    check_cast(name, result.dtype, out.dtype, "out")
    editor.check_outs(name, [out], [(result.shape, out.dtype)], may_broadcast=True)
    return out.program.cast(result, out.dtype, out=out)
