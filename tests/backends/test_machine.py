"""A container's limits, read from made-up cgroup trees."""

import pytest

from tokenmill.backends import machine

GIB = 1 << 30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """16 cores of two threads each, with 64 GiB available."""
    for name in ("_CGROUP_ROOT", "_OWN_CGROUPS", "_MEMINFO", "_CPUS"):
        monkeypatch.setattr(machine, name, tmp_path / name.strip("_").lower())
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(32)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({"meminfo": f"MemTotal: 1 kB\nMemAvailable: {64 * GIB // 1024} kB"})
    write(
        {f"cpus/cpu{n}/topology/thread_siblings_list": f"{n % 16},{n % 16 + 16}" for n in range(32)}
    )
    return write


def test_without_limits_the_host_counts(host):
    host(
        {
            "own_cgroups": "0::/",
            "cgroup_root/cpu.max": "max 100000",
            "cgroup_root/memory.max": "max",
        }
    )
    assert (machine.available_threads(), machine.free_host_bytes()) == (16, 64 * GIB)


def test_a_version_2_limit_on_an_ancestor_binds(host):
    host(
        {
            "own_cgroups": "0::/pod/box",
            "cgroup_root/pod/box/cpu.max": "max 100000",
            "cgroup_root/pod/cpu.max": "350000 100000",
            "cgroup_root/pod/memory.max": 8 * GIB,
            "cgroup_root/pod/memory.current": 5 * GIB,
            "cgroup_root/pod/memory.stat": f"anon {3 * GIB}\ninactive_file {2 * GIB}",
        }
    )
    assert (machine.available_threads(), machine.free_host_bytes()) == (3, 5 * GIB)


def test_version_1_limits_bind_when_only_the_own_group_is_mounted(host):
    host(
        {
            "own_cgroups": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
            "cgroup_root/cpu/cpu.cfs_quota_us": 50000,
            "cgroup_root/cpu/cpu.cfs_period_us": 100000,
            "cgroup_root/memory/memory.limit_in_bytes": 2 * GIB,
            "cgroup_root/memory/memory.usage_in_bytes": GIB,
        }
    )
    assert (machine.available_threads(), machine.free_host_bytes()) == (1, GIB)


@pytest.mark.parametrize(("most", "high"), [("max", 3 * GIB), (8 * GIB, 3 * GIB), (3 * GIB, "max")])
def test_the_lower_of_the_hard_and_the_throttling_limit_binds(host, most, high):
    files = {"max": most, "high": high, "current": GIB}
    host({"own_cgroups": "0::/"} | {f"cgroup_root/memory.{k}": v for k, v in files.items()})
    assert machine.free_host_bytes() == 2 * GIB
