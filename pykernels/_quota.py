"""The CPU quota that Linux's control groups give this process, as `docker run --cpus` sets it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# A mount's folder, and the group that it shows. A sandbox may have these without listing them.
_USUAL_MOUNTS = [("/sys/fs/cgroup", "/"), ("/sys/fs/cgroup/cpu", "/")]


def cores_in_quota(root: Path = Path("/")) -> int | None:
    """The least of the quotas of our group and those around it, rounded up. None if there is no quota."""
    return min(filter(None, map(_cores_of, set(_folders(root)))), default=None)


def _folders(root: Path) -> Iterator[Path]:
    # A line is "0::/group" in version 2, and "4:cpu,cpuacct:/group" in version 1.
    memberships = re.findall(r"^\d+:([^:\n]*):(.*)", _read(root / "proc/self/cgroup"), re.MULTILINE)
    groups = [group for controllers, group in memberships if "cpu" in controllers.split(",")]
    groups = groups or [group for controllers, group in memberships if not controllers]
    for mount, shown in [*_mounts(root), *_USUAL_MOUNTS]:
        top, group = root / mount.lstrip("/"), PurePosixPath(groups[0] if groups else "/")
        inner = group.relative_to(shown) if group.is_relative_to(shown) else PurePosixPath()
        if ".." not in inner.parts:  # Otherwise we are outside of what this mount shows.
            yield from (top / each for each in (inner, *inner.parents))


def _mounts(root: Path) -> Iterator[tuple[str, str]]:
    def unescaped(text: str) -> str:
        return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)

    for line in _read(root / "proc/self/mountinfo").splitlines():
        if match := re.match(r"(?:\S+ ){3}(\S+) (\S+) .* - (?:cgroup2 |cgroup \S+ (?:\S*,)?cpu\b)", line):
            yield unescaped(match[2]), unescaped(match[1])


def _cores_of(folder: Path) -> int | None:
    """With no limit the quota is "max" in version 2, and -1 in version 1."""
    text = _read(folder / "cpu.max") or " ".join(
        _read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    )
    match = re.fullmatch(r"([1-9][0-9]*)\s+([1-9][0-9]*)\s*", text)
    return -(-int(match[1]) // int(match[2])) if match else None


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
