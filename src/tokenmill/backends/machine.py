"""What this process may use of the machine: a container's limits count, not the host's size."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tokenmill.errors import DeviceLostError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")
_CPUS = Path("/sys/devices/system/cpu")

_HOST_CACHE_SHARE = 0.5
"""The rest is for images, requests and the machine's other programs."""


def available_threads() -> int:
    """One for each physical core that we may run on, within the CPU quota."""
    cores = _physical_cores()
    quotas = list(_cpu_quotas())
    # A share of a core is rounded down: a busy thread too many gets all of them throttled.
    return max(1, min([cores, *map(math.floor, quotas)]))


def free_host_bytes() -> int:
    available = _table(_MEMINFO).get("MemAvailable:")
    if available is None:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    else:
        free = available * 1024
    return max(0, min([free, *_memory_headrooms()]))


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed: over 100 MB for each one that has decoded a photo."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def file_in_memory(name: str) -> Path:
    """Code can be loaded from it on any mount. conda's Python has no `os.memfd_create`."""
    close_on_exec = 1
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), name)
    return Path(f"/proc/self/fd/{descriptor}")


def free_device_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes()
    held_idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held_idle


def half_dtype(capability: int) -> torch.dtype:
    """Cards before sm_80 have no bfloat16."""
    return torch.bfloat16 if capability >= 80 else torch.float16


def compute_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The type in which torch is to multiply weights that are stored as `stored`."""
    if device.type == "cpu":
        return torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    return half_dtype(10 * major) if stored == torch.bfloat16 else stored


@contextmanager
def device_errors() -> Iterator[None]:
    """Gives torch's errors the types that the engine acts on."""
    try:
        yield
    except torch.AcceleratorError as error:
        raise DeviceLostError("The CUDA context is lost.") from error
    except RuntimeError as error:
        # The CPU's allocator has no exception type of its own.
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise MemoryError from error
        raise


def host_cache_bytes() -> int:
    return int(free_host_bytes() * _HOST_CACHE_SHARE)


def _physical_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return len(
        {
            _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
            for cpu in os.sched_getaffinity(0)
        }
    )


def _cpu_quotas() -> Iterator[float]:
    for folder in _cgroup_folders("cpu"):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            yield int(words[0]) / int(words[1])


def _memory_headrooms() -> Iterator[int]:
    for folder in _cgroup_folders("memory"):
        # Past `memory.high` the kernel throttles the group almost to a halt.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [int(text) for name in names if (text := _read(folder / name)).isdigit()]
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limits and used.isdigit():
            # Cached files, such as the checkpoint just read, are given back on demand.
            stat = _table(folder / "memory.stat")
            cached = sum(
                stat.get(f"total_{name}", stat.get(name, 0))
                for name in ("inactive_file", "active_file")
            )
            yield min(limits) - int(used) + cached


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Our own group and its ancestors, in version 1 or 2: a limit on any of them binds."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
