import bz2
import gzip
import io
import lzma
import re
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import pykernels as pk
from tests.support.arrays import generators, pick

CLEAN = "%%MatrixMarket matrix coordinate real general\n% café\n2 3 3\n1 2 2.5e1\n2 1 3\n2 3 -.5\n"
EXPECTED = [[0, 25, 0], [3, 0, -0.5]]


def tarred(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def load(tmp_path, content):
    path = tmp_path / "matrix.mtx"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return pk.SparseMatrix.load(path).to_scipy().toarray()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.upper(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n  "),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace("2.5e1", "+2.5D+01"),
        CLEAN.replace("2 1 3", "% between\n2 1 3. % beside"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("latin-1"),
        gzip.compress(CLEAN.encode(), mtime=0),
        bz2.compress(CLEAN.encode()),
        lzma.compress(CLEAN.encode("utf-8-sig")),
        tarred({"west/west_b.mtx": "", "west/west.mtx": CLEAN, "west/README": ""}),
        zipped({"__MACOSX/._A.MTX": "", "A.MTX": CLEAN}),
    ],
    ids=range(17),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    np.testing.assert_array_equal(load(tmp_path, content), EXPECTED)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("coordinate real skew-symmetric\n3 3 2\n2 1 5\n3 2 -7", [[0, -5, 0], [5, 0, 7], [0, -7, 0]]),
        ("coordinate pattern symmetric\n2 2 2\n1 1\n2 1", [[1, 1], [1, 0]]),
        ("coordinate complex hermitian\n2 2 1\n2 1 1 2", [[0, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate integer general\n1 1 2\n1 1 9007199254740993\n1 1 2", [[9007199254740995]]),
        ("coordinate real general\n1 2 0", [[0, 0]]),
        ("array real general\n2 2\n1\n2\n3\n4", [[1, 3], [2, 4]]),
        ("array real symmetric\n2 2\n1\n2\n3", [[1, 2], [2, 3]]),
    ],
)
def test_every_field_and_symmetry(tmp_path, rest, expected):
    np.testing.assert_array_equal(load(tmp_path, f"%%MatrixMarket matrix {rest}"), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a banner"),
        ("1,2\n3,4\n", "not a banner"),
        (CLEAN.replace("2.5e1", "2,5"), "line 4 is '1 2 2,5'"),
        (CLEAN.replace("2 1 3", "2 1 3 4"), "line 5"),
        (CLEAN.replace("real", "integer"), "line 4 .* whole number"),
        (CLEAN.replace("2 3 3", "2 3 4000000000000"), "promises 4000000000000 entries, but there are 3"),
        (CLEAN.replace("2 3 3", "2 3 2"), "promises 2 entries"),
        (CLEAN.replace("2 1 3", "3 1 3"), "(?i)line 5.*out of bounds"),
        (CLEAN.replace("2 1 3", "0 1 3"), "(?i)line 5.*out of bounds; indices start at 1.* 2 x 3"),
        (CLEAN.replace("general", "symmetric"), "must be square"),
        (CLEAN.replace("general", "symmetric").replace("2 3 3", "3 3 3"), "count twice"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "ended before"),
        (b"PK\x03\x04 and no more", "zip"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message) as raised:
        load(tmp_path, content)
    assert "matrix.mtx" in str(raised.value)


def test_npz_files(tmp_path):
    scipy.sparse.save_npz(tmp_path / "sparse.npz", scipy.sparse.csc_array(np.array(EXPECTED)))
    np.testing.assert_array_equal(pk.SparseMatrix.load(tmp_path / "sparse.npz") @ np.eye(3), EXPECTED)
    np.savez(tmp_path / "dense.npz", EXPECTED)
    with pytest.raises(ValueError, match="save_npz"):
        pk.SparseMatrix.load(tmp_path / "dense.npz")


def test_a_folder_of_real_matrices_agrees_with_scipy(request):
    folder = request.config.getoption("--matrices")
    if folder is None:
        pytest.skip("give --matrices FOLDER")
    paths = sorted(folder.glob("*.mtx*"))
    assert paths
    for path in paths:
        A, expected = pk.SparseMatrix.load(path), scipy.sparse.csr_array(scipy.io.mmread(path))
        x = np.random.default_rng(0).standard_normal(A.shape[1])
        assert (A.shape, A.nnz) == (expected.shape, expected.nnz)
        assert (abs(A @ x - expected @ x) <= 1e-13 * (abs(expected) @ abs(x))).all(), path


@pytest.mark.parametrize("shape", [(0, 2), (0, 0), (2, 0)])
def test_an_empty_array_loads(tmp_path, shape):
    (path := tmp_path / "empty.mtx").write_text(
        "%%MatrixMarket matrix array real general\n{} {}\n".format(*shape)
    )
    assert pk.SparseMatrix.load(path).shape == shape


def test_unsigned_integers_as_scipy_writes_them(tmp_path):
    scipy.io.mmwrite(
        path := tmp_path / "counts.mtx", scipy.sparse.coo_array(np.array([[0, 2**32 - 1]], np.uint32))
    )
    assert pk.SparseMatrix.load(path).to_scipy().toarray().tolist() == [[0, 2**32 - 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"%%MatrixMarket matrix coordinate float general\n1 1 0\n",
            "'float' where it should have pattern or",
        ),
        (
            b"%%MatrixMarket matrix coordinate real skew-symmetric\n2 2 1\n1 1 3\n",
            r"\(1, 1\) on the diagonal",
        ),
        (b"%%MatrixMarket matrix array real general\n1 2\n1 2\n", "just one value"),
        (tarred({"a.mtx": CLEAN, "b.mtx": CLEAN}), r"\['a.mtx', 'b.mtx'\], but must have one"),
        (zipped({"notes.txt": ""}), r"files \[\], but must have one"),
        (bz2.compress(CLEAN.encode())[:-9], "ended before"),
        (lzma.compress(CLEAN.encode())[:-9], "ended before"),
        (b"\x28\xb5\x2f\xfd", "decompress it first"),
    ],
    ids=range(8),
)
def test_a_refusal_names_its_cause(tmp_path, content, message):
    (path := tmp_path / "bad.mtx").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        pk.SparseMatrix.load(path)


def as_npz(matrix):
    scipy.sparse.save_npz(content := io.BytesIO(), matrix, compressed=False)
    return content.getvalue()


def test_files_past_the_limits_are_refused_in_little_memory(tmp_path):
    banner, blanks = CLEAN.partition("\n")[0], gzip.compress(b"\n" * 2**24)
    contents = {
        "limit for a side": f"{banner}\n2000000000 3 1\n1 1 1\n".encode(),
        "9000000000000 x 0": b"%%MatrixMarket matrix array real general\n9000000000000 0\n",
        "1099511627776 x 1": as_npz(scipy.sparse.coo_array(([1.0], ([0], [0])), (2**40, 1))),
        "promises 100000000000000": f"{banner}\n3 3 100000000000000\n1 1 1\n".encode(),
        "expands to more": blanks * 30,
        "store it uncompressed": gzip.compress(bz2.compress(bytes(2**22)) * 2**10),
        "400000000 x 2": gzip.compress(f"{banner}\n400000000 2 400000\n".encode() + b"1 1 1\n" * 400_000),
        "a header of": tarred({"1" * 200_000: ""}),
        "another method": zipped({"a.mtx": CLEAN}, zipfile.ZIP_BZIP2),
        "more members": zipped(dict.fromkeys(map(str, range(1001)), "")),
        "but there are 0": gzip.compress(f"{banner}\n1 1 1\n".encode()) + gzip.compress(b"\n%\n" * 2**20),
    }
    for number, content in enumerate(contents.values()):
        (tmp_path / str(number)).write_bytes(content)
    script = """if True:
        import pykernels as pk, resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        for number in range(11):
            try:
                pk.SparseMatrix.load(f"{sys.argv[1]}/{number}")
            except ValueError as error:
                print(error)
    """
    lines = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).splitlines()
    assert [cause for cause, line in zip(contents, lines, strict=True) if cause not in line] == []


WORDS = [
    b"0",
    b"-1",
    b"9" * 19,
    b"9" * 5000,
    b"1e999",
    b"nan",
    b" ",
    b"\n",
    b"%",
    b"\0",
    b"\x0b",
    b"\xff",
    b"+",
    b".",
]
KINDS = ("coordinate", "array", "real", "integer", "complex", "pattern", "general", "symmetric", "hermitian")


def mutated(rng, content):
    words = re.split(rb"(\s)", content)
    place, byte = rng.integers(len(words)), rng.integers(len(content))
    changed = pick(rng, pick(rng, *WORDS), pick(rng, *words), pick(rng, *KINDS).encode(), b"")
    return (
        pick(
            rng,
            b"".join([*words[:place], changed, *words[place + pick(rng, 0, 1, 1) :]]),
            content[:byte] + rng.bytes(1) + content[byte + 1 :],
            content[:byte] + content[byte + rng.integers(30) :],
        )
        or content
    )


def test_a_changed_file_is_refused_or_gives_a_matrix_that_works(tmp_path):
    dense, path, loaded = np.array([[1.0, 2, 0], [2, 0, -3], [0, -3, 4]]), tmp_path / "matrix", 0
    originals = [CLEAN.encode(), gzip.decompress(tarred({"a.mtx": CLEAN})), zipped({"a.mtx": CLEAN})]
    originals += [
        as_npz(scipy.sparse.coo_array(dense).asformat(form)) for form in ("csr", "csc", "coo", "dia", "bsr")
    ]
    for matrix in (dense, dense.astype(int), dense * 1j, np.triu(dense)):
        for given in (matrix, scipy.sparse.coo_array(matrix)):
            scipy.io.mmwrite(content := io.BytesIO(), given)
            originals.append(content.getvalue())
    for rng in generators(1500):
        content = pick(rng, *originals)
        if content.startswith(b"PK") and rng.random() < 0.7:  # Inside, where no checksum catches it.
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            name = pick(rng, *members)
            content = zipped(members | {name: mutated(rng, members[name])})
        else:
            content = mutated(rng, content)
        path.write_bytes(pick(rng, content, content, mutated(rng, gzip.compress(content, mtime=0))))
        try:
            matrix = pk.SparseMatrix.load(path)
        except ValueError as error:
            assert str(path) in str(error)  # noqa: PT017
            continue
        x, loaded = np.ones(matrix.shape[1], matrix.dtype), loaded + 1
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(matrix @ x, matrix.to_scipy() @ x, atol=1e-9)
    assert loaded > 100


class Stream(io.RawIOBase):
    """It cannot seek, and gives a few bytes at a time, as a download does."""

    def __init__(self, content):
        self._content = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, room):
        return self._content.readinto(memoryview(room)[:7])


@pytest.mark.parametrize(
    "opened",
    [
        lambda: io.BytesIO(CLEAN.encode("utf-16")),
        lambda: io.StringIO("\ufeff" + CLEAN.replace("\n", "\r\n")),
        lambda: Stream(as_npz(scipy.sparse.csr_array(EXPECTED))),
        lambda: Stream(tarred({"a/a.mtx": CLEAN})),
        lambda: io.TextIOWrapper(Stream(CLEAN.encode("latin-1")), "utf-8", "surrogateescape"),
        lambda: gzip.open(Stream(gzip.compress(CLEAN.encode()))),  # noqa: SIM115
        lambda: lzma.open(Stream(lzma.compress(CLEAN.encode())), "rt", encoding="utf-8"),  # noqa: SIM115
        lambda: zipfile.ZipFile(io.BytesIO(zipped({"a.mtx": CLEAN}))).open("a.mtx"),  # noqa: SIM115
    ],
)
def test_open_files_are_read_and_left_open(opened):
    with opened() as file:
        A = pk.SparseMatrix.load(file, dtype="float32")
        assert (A.toarray().tolist(), A.dtype, file.closed) == (EXPECTED, "float32", False)


def test_an_open_file_that_cannot_be_read(tmp_path):
    packed, path = gzip.compress(CLEAN.encode()), tmp_path / "matrix.mtx.gz"
    path.write_bytes(packed)
    for opened, message in (
        (lambda: path.open(encoding="utf-8"), r"matrix\.mtx\.gz: it was opened as text.*mode 'rb'"),
        (lambda: path.open("ab"), "not open for reading"),
        (lambda: gzip.open(io.BytesIO(packed[:-12])), "cannot read the GzipFile: .*ended before"),  # noqa: SIM115
        (lambda: io.StringIO(CLEAN.replace("2.5e1", "2,5")), "cannot read the StringIO: line 4"),
        (io.BytesIO, r"nothing left to read.*seek\(0\)"),
    ):
        with opened() as file, pytest.raises(ValueError, match=message):
            pk.SparseMatrix.load(file)
    with pytest.raises(TypeError, match="must be a path or an open file"):
        pk.SparseMatrix.load(3)
