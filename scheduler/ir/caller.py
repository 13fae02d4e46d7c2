"""Warnings that point at the user's line, however deep in the scheduler they are found."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GO_BETWEENS = ("contextlib", "copy", "numpy")


def warn(message: str) -> None:
    frame: FrameType = sys._getframe()  # noqa: SLF001
    level = 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
