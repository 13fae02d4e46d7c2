import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import pykernels as pk

CLEAN = "%%MatrixMarket matrix coordinate real general\n% café\n2 3 3\n1 2 2.5e1\n2 1 3\n2 3 -.5\n"
EXPECTED = [[0, 25, 0], [3, 0, -0.5]]


def tarred(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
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
