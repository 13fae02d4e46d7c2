"""`scheduler.convert`."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from pykernels._internal import BFLOAT16, INT8, Array, as_dtype
from scheduler.conversion.converter import check_program
from scheduler.conversion.int8 import Int8
from scheduler.conversion.keeping import checked_names
from scheduler.conversion.loss_scaling import with_loss_scaling
from scheduler.conversion.sixteen_bits import SixteenBits, is_narrowed_product
from scheduler.program import Program, editor_of

_FLOAT16 = np.dtype("float16")


def convert(
    program: Program,
    dtype: DTypeLike,
    *,
    keep: str | Iterable[str] = (),
    calibration: Iterable[Mapping[str, Array]] | None = None,
    clip: bool = False,
) -> Program:
    """A new program that multiplies in float16, bfloat16 or int8. Inputs and outputs keep their types.

    `keep` names ops or commands to leave as they are, with their gradients. int8 takes its ranges from
    running on each dict of inputs in `calibration`. `clip` limits a constant that is too large for a 16-bit
    type, which is otherwise an error.
    """
    check_program("convert", "program", program)
    target = as_dtype("convert", "dtype", dtype, (_FLOAT16, BFLOAT16, INT8))
    kept = checked_names(program, keep)
    if not isinstance(clip, (bool, np.bool_)):
        raise TypeError(f"convert: clip is {clip!r}, but must be True or False")
    if target == INT8:
        return Int8(program, kept, calibration).convert()
    if target == _FLOAT16:
        commands = editor_of(program).commands
        narrowed = {each for each in commands if is_narrowed_product(program, each, target, kept)}
        program = with_loss_scaling(program, narrowed)
    return SixteenBits(program, target, kept, clip).convert()
