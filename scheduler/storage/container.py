"""The bytes of a plan file: a header, then sections that each end in a checksum.

The first section is the records, as lines of JSON. Each of the others is the elements of one array.
"""

import io
import json
import shutil
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import DType, pages
from scheduler.ir.geometry import Shape
from scheduler.storage import limits

VERSION = 1
_MAGIC = b"\x89PKPLAN\n"
_HEADER = struct.Struct("<8sIQQ")  # The magic, the version, and the lengths of the file and of the records.
_CHECKSUM = struct.Struct("<I")
# Unlike JSON's escapes, this keeps two surrogates apart from the character that they would spell.
_ENCODING = ("utf-8", "surrogatepass")


def encode_records(records: Iterable[dict[str, Any]]) -> list[bytes]:
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    lines = [f"{encoder.encode(record)}\n".encode(*_ENCODING) for record in records]
    limits.RECORDS.check(len(lines))
    limits.RECORD_BYTES.check(max(map(len, lines)))
    limits.TEXT_BYTES.check(sum(map(len, lines)))
    return lines


def decode_record(line: bytes) -> Any:
    limits.RECORD_BYTES.check(len(line))
    try:
        return json.loads(line.decode(*_ENCODING))
    except RecursionError:
        raise ValueError("its lists are nested too deeply") from None


def write_file(file: BinaryIO, lines: Sequence[bytes], arrays: Iterable[NDArray[Any]]) -> None:
    file.write(bytes(_HEADER.size + _CHECKSUM.size))
    _write_section(file, lines)
    for array in arrays:
        # An array in another order is copied only a piece at a time.
        _write_section(file, (pages.bytes_of(_little_endian(piece)).data for piece in pages.pieces(array)))
    header = _HEADER.pack(_MAGIC, VERSION, file.tell(), sum(map(len, lines)))
    file.seek(0)
    _write_section(file, [header])


def _write_section(file: BinaryIO, pieces: Iterable[bytes | memoryview]) -> None:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
        file.write(piece)
    file.write(_CHECKSUM.pack(checksum))


def _little_endian(array: NDArray[Any]) -> NDArray[Any]:
    """It is its own inverse."""
    return array if sys.byteorder == "little" else array.byteswap()


class Reader:
    """Gives the sections in order. It allocates nothing for one until the file is known to be that long."""

    def __init__(self, file: BinaryIO) -> None:
        if not file.seekable():  # A pipe, whose length is known only at its end.
            pipe, file = file, io.BytesIO()
            file.write(start := pipe.read(len(_MAGIC)))
            if start == _MAGIC:
                shutil.copyfileobj(pipe, file)
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        file.seek(0)
        if not _MAGIC.startswith(file.read(len(_MAGIC))):
            raise ValueError("it is not a plan file, or its first bytes are damaged")
        if self._size < _HEADER.size + _CHECKSUM.size:
            raise ValueError(f"it is truncated: it has only {self._size} bytes")
        file.seek(0)
        _, version, size, self._text_bytes = _HEADER.unpack(self._read_bytes(_HEADER.size, "the header"))
        if version != VERSION:
            raise ValueError(
                f"it has format version {version}, but the newest that this release reads is {VERSION}; "
                "upgrade pykernels"
            )
        if size != self._size:
            fault = "truncated" if self._size < size else "damaged"
            raise ValueError(f"it is {fault}: it has {self._size} bytes, but was saved with {size}")

    def lines(self) -> Iterator[bytes]:
        limits.TEXT_BYTES.check(self._text_bytes)
        text = self._read_bytes(self._text_bytes, "the records")
        limits.RECORDS.check(text.count(b"\n"))
        return io.BytesIO(text)

    def array(self, shape: Shape, dtype: DType, what: str) -> NDArray[Any]:
        """Pieces that are all zero are not written, and so take no memory."""
        self._check_room(prod(shape) * dtype.itemsize, what)
        array, checksum = pages.lasting_zeros(shape, dtype), 0
        for piece in pages.pieces(array.reshape(-1)):
            data = np.frombuffer(self._file.read(piece.nbytes), np.uint8)
            checksum = zlib.crc32(data.data, checksum)
            if np.count_nonzero(data):
                piece.view(np.uint8)[: len(data)] = data
        self._verify(checksum, what)
        return _little_endian(array)

    def finish(self) -> None:
        if spare := self._size - self._file.tell():
            raise ValueError(f"its last {spare} bytes belong to no record")

    def _read_bytes(self, count: int, what: str) -> bytes:
        self._check_room(count, what)
        data = self._file.read(count)
        self._verify(zlib.crc32(data), what)
        return data

    def _check_room(self, count: int, what: str) -> None:
        if count + _CHECKSUM.size > self._size - self._file.tell():
            raise ValueError(f"it is too short to hold the {count} bytes of {what}")

    def _verify(self, checksum: int, what: str) -> None:
        if self._file.read(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
            raise ValueError(f"it is damaged: the checksum of {what} does not match")
