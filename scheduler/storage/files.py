"""Writing a file so that it is whole or else unchanged."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]


def check_path(op: str, path: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{op}: path is a {type(path).__name__}, but must be a str or a Path")


@contextmanager
def replacing(op: str, path: FilePath) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` once the block has ended without an error."""
    check_path(op, path)
    target = os.path.realpath(path)  # A link keeps pointing at the file.
    draft = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise type(error)(error.errno, f"{op}: {error.strerror}", os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.remove(draft)
