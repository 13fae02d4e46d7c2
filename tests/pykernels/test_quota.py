"""The CPU quota, read from folders laid out as Linux's /proc and /sys are."""

import pytest

from pykernels._quota import cores_in_quota

V2 = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 20 0:27 {shown} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {shown} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)


def cores(root, groups, mounts, files):
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return cores_in_quota(root)


def in_version_1(folder, quota):
    folder = f"sys/fs/cgroup/cpu,cpuacct/{folder}"
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "50000\n"}


@pytest.mark.parametrize(
    ("quota", "expected"),
    [(50_000, 1), (10_000, 1), (75_000, 2), (200_000, 4), (-1, None), ("max", None), (0, None), ("", None)],
)
def test_both_versions(tmp_path, quota, expected):
    assert cores(tmp_path / "2", "0::/\n", V2, {"sys/fs/cgroup/cpu.max": f"{quota} 50000\n"}) == expected
    groups = "5:cpuset:/other\n4:cpu,cpuacct:/job\n0::/\n"
    assert cores(tmp_path / "1", groups, V1.format(shown="/"), in_version_1("job", quota)) == expected


@pytest.mark.parametrize(("outer", "inner", "expected"), [(2, 8, 2), (8, 3, 3), (2, "max", 2), ("max", 5, 5)])
def test_the_least_of_nested_groups_holds(tmp_path, outer, inner, expected):
    limits = {"pod": outer, "pod/job": inner, "pod/other": 1, "pod/job/child": 1}
    files = {f"sys/fs/cgroup/{name}/cpu.max": f"{limit} 1\n" for name, limit in limits.items()}
    assert cores(tmp_path, "0::/pod/job\n", V2, files) == expected


def test_a_container_that_sees_only_its_own_part(tmp_path):
    files = in_version_1("", 400_000) | in_version_1("job", 100_000)
    for group, expected in (("/docker/abc", 8), ("/docker/abc/job", 2)):
        assert cores(tmp_path, f"4:cpu,cpuacct:{group}\n", V1.format(shown="/docker/abc"), files) == expected


def test_unusual_mounts(tmp_path):
    mounts = "30 20 0:26 / /my\\040groups rw - cgroup2 none rw\n"
    assert cores(tmp_path / "moved", "0::/a:b\n", mounts, {"my groups/a:b/cpu.max": "3 1\n"}) == 3
    assert cores(tmp_path / "unlisted", "", "", {"sys/fs/cgroup/cpu.max": "3 1\n"}) == 3
    assert cores(tmp_path / "outside", "0::/../other\n", V2, {"sys/fs/cgroup/cpu.max": "3 1\n"}) is None
    assert cores_in_quota(tmp_path / "nothing") is None
