"""Writing to a path as `open` would, except that nothing reaches it until all has been written."""

import io
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

_MOST_LINKS = 40  # As in Linux.


def check_path(op: str, path: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{op}: path is a {type(path).__name__}, but must be a str or a Path")


@contextmanager
def replacing(op: str, path: FilePath) -> Iterator[BinaryIO]:
    """Gives a draft, whose contents go to `path` once the block has ended without an error.

    The draft is renamed, which not even a kill can interrupt, unless that would differ from writing the file.
    """
    check_path(op, path)
    try:
        with ExitStack() as stack:
            name = _name_behind_links(os.fsdecode(path))
            if name is not None and not os.path.lexists(name):
                old, beside = None, _draft_beside(name, None, stack)
            else:
                # Without truncating. A FIFO waits here for its reader, and what `open` refuses is refused.
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                old, beside = stack.enter_context(open(descriptor, "wb")), None
                status = os.fstat(descriptor)
                if name is not None and stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                    with suppress(OSError):  # The folder may be read-only, or the file another user's.
                        beside = _draft_beside(name, status, stack)
            draft = beside or stack.enter_context(_draft_elsewhere())
            yield draft
            draft.flush()
            if name is not None and beside is not None:
                os.fsync(beside.fileno())
                try:
                    os.replace(beside.name, name)
                    return
                except OSError:  # A file that is mounted into a container cannot be replaced.
                    if old is None:
                        raise
            assert old is not None
            _copy_into(old, draft)
    except OSError as error:
        raise type(error)(error.errno, f"{op}: {error.strerror}", os.fspath(path)) from None


def _name_behind_links(name: str) -> str | None:
    """None if there is no such name: for `new/`, or for `/dev/stdout`, which stands for an open file."""
    for _ in range(_MOST_LINKS):
        if os.path.basename(name) in ("", ".", ".."):
            return None
        if not os.path.islink(name):
            return name
        if os.path.realpath(os.path.dirname(name)).startswith("/proc/"):
            return None
        name = os.path.join(os.path.dirname(name), os.readlink(name))
    return None


def _draft_beside(name: str, old: os.stat_result | None, stack: ExitStack) -> BinaryIO:
    """It has the old file's owner, permissions and access lists."""
    draft = os.path.join(os.path.dirname(name), f".{secrets.token_hex(8)}.part")
    stack.callback(_remove, draft)
    file = stack.enter_context(open(draft, "xb+"))  # noqa: SIM115
    if old is not None:
        new = os.fstat(file.fileno())
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
        shutil.copystat(name, draft)
    return file


def _remove(name: str) -> None:
    with suppress(OSError):
        os.remove(name)


def _draft_elsewhere() -> BinaryIO:
    try:
        return tempfile.TemporaryFile()
    except OSError:  # No folder can be written.
        return io.BytesIO()


def _copy_into(file: BinaryIO, draft: BinaryIO) -> None:
    size, status = draft.seek(0, io.SEEK_END), os.fstat(file.fileno())
    draft.seek(0)
    if not stat.S_ISREG(status.st_mode):
        shutil.copyfileobj(draft, file)
        return
    if size > status.st_size:
        try:  # A full disk is found before any old byte is lost.
            os.posix_fallocate(file.fileno(), status.st_size, size - status.st_size)
        except BaseException:
            file.truncate(status.st_size)
            raise
    try:
        shutil.copyfileobj(draft, file)
    except BaseException:  # Such as Ctrl-C. The old contents are gone, so the new ones are finished first.
        draft.seek(0)
        file.seek(0)
        shutil.copyfileobj(draft, file)
        raise
    finally:
        file.truncate(size)
    os.fsync(file.fileno())
