"""The user's line, however deep in the scheduler we are."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GO_BETWEENS = ("contextlib", "copy", "numpy")


def user_line() -> str:
    frame, _ = _user_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=_user_frame()[1])


def _user_frame() -> tuple[FrameType, int]:
    """With its level, which is 1 for this function's caller."""
    frame, level = sys._getframe(1), 1  # noqa: SLF001
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS
    ):
        frame, level = frame.f_back, level + 1
    return frame, level
