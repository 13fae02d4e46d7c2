"""`save` and `report` treat every kind of path as `open` does, and `load` reads from a pipe."""

import errno
import os
import resource
import shutil
import signal
import stat
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pykernels as pk
import scheduler

NOBODY = 65534
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture(scope="module")
def plan():
    p = scheduler.Program()
    p.output("y", p.state("w", np.arange(20_000.0)) * 2)  # More than a pipe holds.
    return scheduler.compile(p)


@pytest.fixture(params=["save", "report"])
def write(request, plan):
    return getattr(plan, request.param)


@pytest.fixture
def contents(write, tmp_path_factory):
    write(path := tmp_path_factory.mktemp("plain") / "file")
    return path.read_bytes()


@pytest.fixture
def folder():
    """One that any user can reach, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


def as_a_plain_user(action):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        action()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def listing(folder):
    def describe(path):
        status = path.lstat()
        held = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        return status.st_mode, status.st_nlink, status.st_uid, status.st_gid, held

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def furnish(folder):
    for each in (folder, folder / "folder", folder / "locked", folder / "sticky"):
        each.mkdir()
        each.chmod(0o777)
    files = {"file": 0o666, "read-only": 0o444, "locked/file": 0o666, "sticky/file": 0o666, "linked": 0o666}
    for name, mode in files.items():
        (folder / name).write_bytes(b"old" * 100_000)
        (folder / name).chmod(mode)
    os.link(folder / "linked", folder / "hard")
    links = {"soft": "file", "dangling": "folder/new", "loop": "loop", "to-slash": "new/", "null": os.devnull}
    for name, target in links.items():
        os.symlink(target, folder / name)
    (folder / "locked").chmod(0o555)
    (folder / "sticky").chmod(0o1777)


NAMES = [
    *("new", "file", "read-only", "locked/file", "locked/new", "sticky/file", "hard", "soft", "dangling"),
    *("loop", "to-slash", "folder", "folder/", "new/", "new/.", "file/", "file/new", "absent/../new"),
    *("folder/../new", ".", "", "n" * 255, "n" * 256),
]


@pytest.mark.parametrize("is_plain_user", [False, True])
def test_each_kind_of_path_against_open(write, contents, folder, is_plain_user, monkeypatch):
    def by_open(name):
        with open(name, "wb") as file:
            file.write(contents)

    def outcome(writer, place, name):
        monkeypatch.chdir(place)
        try:
            writer(name)
        except OSError as error:
            return type(error), error.errno, error.filename
        return listing(place)

    def compare():
        for name in NAMES + ["null", os.devnull] * is_plain_user:  # A fault must not let root replace it.
            assert outcome(write, folder / "ours", name) == outcome(by_open, folder / "open", name), name
        assert listing(folder / "ours") == listing(folder / "open")

    furnish(folder / "ours")
    furnish(folder / "open")
    if not is_plain_user:
        return compare()
    # That user may be unable to reach the page's assets.
    page = contents.decode(errors="ignore")
    monkeypatch.setattr("scheduler.plan.report_page", lambda *_: page)
    return as_a_plain_user(compare)


def test_a_fifo(write, contents, tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(write, path)
        assert path.read_bytes() == contents
        done.result()
    assert path.is_fifo()


def test_an_open_file_such_as_redirected_output(write, contents, tmp_path):
    with open(tmp_path / "output", "wb+") as named, tempfile.TemporaryFile() as nameless:
        for file in (named, nameless):
            write(f"/dev/fd/{file.fileno()}")
            assert file.read() == contents
    assert os.listdir(tmp_path) == ["output"]


def test_another_users_file_keeps_its_owner_and_attributes(plan, tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    owner = (NOBODY, NOBODY) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o640)
    plan.save(path)
    assert (path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == (*owner, 0o640)


def test_a_file_that_is_a_mount_point(write, contents, tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    (path := tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "replace", busy)
    write(path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (contents, ["file"])


@pytest.fixture
def linked(folder):
    """A file that has to be written in place."""
    (folder / "file").write_bytes(b"old")
    (folder / "file").chmod(0o666)
    os.link(folder / "file", folder / "link")
    return folder / "file"


def test_a_lack_of_room_leaves_a_linked_file_as_it_was(plan, linked, monkeypatch):
    def over_the_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError, match="too large"):
            plan.save(linked)

    def full(descriptor, start, count):
        os.ftruncate(descriptor, start + count // 2)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    as_a_plain_user(over_the_limit)
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match="save: No space"):
        plan.save(linked)
    assert linked.read_bytes() == b"old"


def test_ctrl_c_leaves_a_linked_file_whole(write, contents, linked, monkeypatch):
    def interrupted(source, target):
        monkeypatch.undo()
        target.write(source.read(100))
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfileobj", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(linked)
    assert linked.read_bytes() == contents


def test_readers_take_a_fifo(plan, tmp_path):
    def through_fifo(read, data):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fifo.write_bytes, data)
            return read(fifo)

    os.mkfifo(fifo := tmp_path / "fifo")
    plan.save(tmp_path / "file")
    saved = (tmp_path / "file").read_bytes()
    assert scheduler.run(through_fifo(scheduler.load, saved))["y"].tolist() == list(range(0, 40_000, 2))
    for data, fault in ((saved[:-1], "truncated"), (b"", "truncated"), (b"text" * 9, "not a plan file")):
        with pytest.raises(ValueError, match=fault):
            through_fifo(scheduler.load, data)
    text = b"%%MatrixMarket matrix coordinate real general\n1 2 1\n1 2 5\n"
    assert through_fifo(pk.SparseMatrix.load, text).to_scipy().toarray().tolist() == [[0, 5]]
