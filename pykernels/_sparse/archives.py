"""Takes a matrix file out of its compression and its archive, but never to a size out of all proportion."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from tokenize import TokenError
from typing import IO, Any

import scipy.sparse

# zipfile says with a RuntimeError that it needs a password, or lacks a method.
DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)

_ANY_FILES_BYTES, _MOST_EXPANSION = 2**27, 200  # Real matrices expand by a few tens at most.
_MOST_MEMBERS = 1000
_MOST_HEADER_BYTES = 2**13  # Python before 3.11.10 takes quadratic time over a tar's extended header.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile expands the others without a bound.
_PIECE_BYTES = 2**22
_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def unpacked(content: bytes) -> Any:
    """The text of a Matrix Market file, or else the matrix of an .npz file."""
    most = max(_ANY_FILES_BYTES, _MOST_EXPANSION * len(content))
    if content.startswith(b"\x28\xb5\x2f\xfd"):
        raise ValueError("it is compressed with zstd, and not gzip, bzip2 or xz; decompress it first")
    for magic, opened in _COMPRESSIONS.items():
        content = _read(opened(io.BytesIO(content)), most) if content.startswith(magic) else content
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = archive.namelist()
            _check_members(len(names))
            if any(member.compress_type not in _ZIP_METHODS for member in archive.infolist()):
                raise ValueError("the archive uses another method than deflate; extract it first")
            if not any(name.endswith(".npy") for name in names):
                return _read(archive.open(_main_member(names)), most)
            _check_size(sum(member.file_size for member in archive.infolist()), most)
        return _read_npz(content, names)
    if content[257:262] == b"ustar":
        _check_tar_headers(content)
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
            return _read(tar.extractfile(_main_member([each.name for each in tar if each.isfile()])), most)
    return content


def _check_tar_headers(content: bytes) -> None:
    """A header that is damaged is left for tarfile."""
    start, count = 0, 0
    with suppress(tarfile.HeaderError):
        while True:
            header = tarfile.TarInfo.frombuf(content[start : start + tarfile.BLOCKSIZE], "utf-8", "replace")
            _check_members(count := count + 1)
            if header.size < 0 or (header.size > _MOST_HEADER_BYTES and not header.isreg()):
                raise ValueError(
                    f"the archive has a header of {header.size} bytes; the limit is {_MOST_HEADER_BYTES}"
                )
            start += (1 + -(-header.size // tarfile.BLOCKSIZE)) * tarfile.BLOCKSIZE


def _read(file: Any, most: int) -> bytes:
    content = io.BytesIO()
    with file:
        while content.write(file.read(_PIECE_BYTES)):
            _check_size(content.tell(), most)
    return content.getvalue()


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise ValueError(
            f"it expands to more than {most} bytes, the limit for a file of its size; "
            "if it is meant to, store it uncompressed"
        )


def _check_members(count: int) -> None:
    if count > _MOST_MEMBERS:
        raise ValueError(f"the archive has more members than the limit of {_MOST_MEMBERS}")


def _main_member(names: list[str]) -> str:
    """SuiteSparse names the matrix as its folder, and may put right-hand sides beside it."""
    paths = {name: PurePosixPath(name) for name in names}
    found = [name for name, path in paths.items() if path.suffix.lower() == ".mtx" and path.name[0] != "."]
    main = [name for name in found if paths[name].stem == paths[name].parent.name] or found
    if len(main) != 1:
        raise ValueError(
            f"the archive has the .mtx files {found}, but must have one; extract the one you want"
        )
    return main[0]


def _read_npz(content: bytes, names: list[str]) -> Any:
    if "format.npy" not in names:
        raise ValueError("this archive was not written by scipy.sparse.save_npz")
    try:
        return scipy.sparse.load_npz(io.BytesIO(content))
    except (LookupError, TypeError, AttributeError, SyntaxError, NotImplementedError, TokenError) as error:
        raise ValueError(f"the archive is incomplete or damaged ({error})") from None
