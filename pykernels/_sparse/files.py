"""Reads sparse matrix files, through SciPy.

SciPy's Matrix Market reader stops at the first character of a number that it does not know, so it reads
`2,5` and `2.5D+01` wrongly, with no error. The text is therefore tidied and checked first.
"""

import codecs
import io
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from pykernels._sparse.archives import DAMAGE, unpacked

_ANY_FILES_SIDE, _SIDE_A_BYTE = 2**25, 20
_PIECE_BYTES = 2**20
_INDEX = rb"\+?\d+"
_INTEGER = rb"[-+]?\d+"
_REAL = rb"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[ed][-+]?\d+)?|nan|inf|infinity)"
_VALUES = {
    "pattern": ((), "no value"),
    "integer": ((_INTEGER,), "a whole number"),
    "unsigned-integer": ((_INDEX,), "a whole number"),
    "real": ((_REAL,), "a number such as -1.5e3"),
    "double": ((_REAL,), "a number such as -1.5e3"),
    "complex": ((_REAL, _REAL), "a real and an imaginary part such as -1.5e3"),
}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_COMMENT = re.compile(rb"%[^\n]*")
_WORDS = re.compile(rb"\S[^\n]*")
_AS_SCIPY_SPELLS = bytes.maketrans(b"d\t", b"e ")
_AS_MARKS = bytes(byte if byte == ord("\n") else ord("#") for byte in range(256))


def read_matrix(source: Any) -> Any:
    """A SciPy sparse matrix or a NumPy array. The format is told from the content, not from the name."""
    if _is_path(source):
        with open(source, "rb") as file:
            content = file.read()
    else:
        content = _rest_of(source)
    try:
        found, longest = unpacked(content), _ANY_FILES_SIDE + _SIDE_A_BYTE * len(content)
        if isinstance(found, bytes):
            return _read_matrix_market(found, longest)
        _check_shape(found.shape, longest)
        return found
    except (ValueError, ArithmeticError, *DAMAGE) as error:
        raise ValueError(str(error)) from None


def name_of(source: Any) -> str:
    name = source if _is_path(source) else getattr(source, "name", None)
    return os.fsdecode(name) if name and _is_path(name) else f"the {type(source).__name__}"


def _is_path(source: object) -> bool:
    return isinstance(source, (str, bytes, os.PathLike))


def _rest_of(file: Any) -> bytes:
    """It is only read, so it may be a pipe, a download or a member of an archive."""
    if not hasattr(file, "read"):
        raise TypeError("it must be a path or an open file")
    try:
        content = file.read()
    except UnicodeError as error:
        raise ValueError(f"it was opened as text, but is not ({error}); open it with mode 'rb'") from None
    except io.UnsupportedOperation:
        raise ValueError("it is not open for reading") from None
    except DAMAGE as error:
        if getattr(error, "errno", None):  # The system failed, and not the content.
            raise
        raise ValueError(str(error)) from None
    if not content:
        raise ValueError("there is nothing left to read in it; if it was just written, seek(0) first")
    return content.encode(errors="replace") if isinstance(content, str) else bytes(content)


def _check_shape(shape: Sequence[int], longest: int) -> None:
    """Each row takes memory, and each column does in the transpose, even with no entries."""
    if max(shape, default=0) > longest:
        raise ValueError(
            f"it is {' x '.join(map(str, shape))}, but in a file of its size the limit for a side is "
            f"{longest}; if it is meant to be, read it with SciPy and give that to SparseMatrix"
        )


def _read_matrix_market(content: bytes, longest: int) -> Any:
    text = _plain_text(content)
    layout, field, symmetry = _banner(text)
    text = _without_comments(text)
    size_line = _WORDS.search(text)
    if size_line is None:
        raise ValueError("there is no size line after the banner")
    sizes = _sizes(text, size_line, layout, symmetry)
    _check_entries(text, size_line.end(), layout, field)
    field = field.removeprefix("unsigned-")  # No kernel takes uint64.
    body = text[size_line.end() :].translate(_AS_SCIPY_SPELLS, delete=b"+")
    _check_count(body, sizes, symmetry)
    _check_shape(sizes[:2], longest)

    if 0 in sizes[:2] and layout == "array":  # SciPy's reader would divide by zero, and end the process.
        return np.zeros(sizes, {"integer": np.int64, "complex": np.complex128}.get(field, np.float64))

    def read_as(kind: str) -> Any:
        comments = "%\n" * (_line_number(text, size_line.start()) - 2)
        header = f"%%MatrixMarket matrix {layout} {field} {kind}\n{comments}{' '.join(map(str, sizes))}"
        try:
            return scipy.io.mmread(io.BytesIO(header.encode() + body))
        except ValueError as error:
            bounds = f"; indices start at 1, and the matrix is {sizes[0]} x {sizes[1]}"
            raise ValueError(f"{error}{bounds * ('out of bounds' in str(error))}") from None

    matrix = read_as(symmetry)
    if layout == "coordinate" and symmetry != "general" and matrix.tocsr().nnz < matrix.nnz:
        _check_one_triangle(read_as("general"), symmetry)
    if (
        layout == "coordinate"
        and symmetry == "skew-symmetric"
        and (filled := matrix.diagonal().nonzero()[0]).size
    ):
        place = filled[0] + 1
        raise ValueError(f"the banner says {symmetry}, but ({place}, {place}) on the diagonal is not zero")
    return matrix


def _plain_text(content: bytes) -> bytes:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16").encode()
    content = (
        content.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a").replace("\N{NO-BREAK SPACE}".encode(), b" ")
    )
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n").lower() + b"\n"


def _without_comments(text: bytes) -> bytes:
    """Line numbers stay as they were. It goes piece by piece, since `sub` takes memory for each match."""
    pieces, start = [], 0
    while start < len(text):
        end = text.index(b"\n", min(start + _PIECE_BYTES, len(text) - 1)) + 1
        pieces.append(_COMMENT.sub(b"", text[start:end]))
        start = end
    return b"".join(pieces)


def _banner(text: bytes) -> tuple[str, str, str]:
    first_line = _WORDS.search(text)
    banner = first_line[0][:200].decode(errors="replace") if first_line else ""
    words = banner.lstrip("% ").split()
    if not banner.startswith("%") or len(words) != 5 or words[0] != "matrixmarket":
        raise ValueError(
            f"it starts with {banner[:60]!r}, "
            "not a banner like '%%MatrixMarket matrix coordinate real general'"
        )
    _, kind, layout, field, symmetry = words
    fields = [name for name in _VALUES if (layout, name) != ("array", "pattern")]
    for word, known in (
        (kind, ["matrix"]),
        (layout, ["coordinate", "array"]),
        (field, fields),
        (symmetry, _SYMMETRIES),
    ):
        if word not in known:
            raise ValueError(f"the banner has {word!r} where it should have {' or '.join(known)}")
    return layout, field, symmetry


def _sizes(text: bytes, line: re.Match[bytes], layout: str, symmetry: str) -> list[int]:
    words = line[0].split(maxsplit=3)
    count, meaning = (3, "rows, columns and entries") if layout == "coordinate" else (2, "rows and columns")
    if len(words) != count or not all(word.isdigit() for word in words):
        raise _bad_line(text, line.start(), f"the numbers of {meaning}")
    sizes = [int(word) for word in words]
    if symmetry != "general" and sizes[0] != sizes[1]:
        raise ValueError(f"a {symmetry} matrix must be square, but this one is {sizes[0]} x {sizes[1]}")
    return sizes


def _check_entries(text: bytes, start: int, layout: str, field: str) -> None:
    values, meaning = _VALUES[field]
    entry = rb"[ \t]+".join((_INDEX, _INDEX, *values) if layout == "coordinate" else values)
    if bad := re.compile(rb"\n(?![ \t]*(?:" + entry + rb"[ \t]*)?(?:\n|\Z))").search(text, start):
        if layout == "array":
            raise _bad_line(text, bad.end(), f"just one value: {meaning}")
        raise _bad_line(text, bad.end(), f"a row, a column and {meaning}, separated by spaces")


def _check_count(body: bytes, sizes: list[int], symmetry: str) -> None:
    """SciPy allocates what the size line claims before it reads an entry."""
    rows, columns = sizes[:2]
    if len(sizes) == 3:
        promised = sizes[2]
    elif symmetry == "general":
        promised = rows * columns
    else:
        promised = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    found = body.translate(_AS_MARKS, delete=b" ").count(b"\n#")
    if found != promised:
        raise ValueError(f"the size line promises {promised} entries, but there are {found}")


def _check_one_triangle(listed: Any, symmetry: str) -> None:
    listed.data = np.ones(listed.nnz, dtype=bool)
    twice = scipy.sparse.triu(listed.tocsr().multiply(listed.T.tocsr()), k=1).tocoo()
    if twice.nnz:
        row, column = twice.row[0] + 1, twice.col[0] + 1
        raise ValueError(
            f"the banner says {symmetry}, but both ({row}, {column}) and ({column}, {row}) are listed, "
            "so each would count twice; list one triangle, or change the banner to general"
        )


def _line_number(text: bytes, position: int) -> int:
    return text.count(b"\n", 0, position) + 1


def _bad_line(text: bytes, start: int, expected: str) -> ValueError:
    line = text[start : start + 80].partition(b"\n")[0].decode(errors="replace")
    return ValueError(f"line {_line_number(text, start)} is {line.strip()!r}, but should hold {expected}")
