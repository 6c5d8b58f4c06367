"""The instruction sets that the kernels are built for, and which of them this machine runs."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True, slots=True)
class KernelPath:
    name: str
    features: tuple[str, ...]
    """As /proc/cpuinfo spells them."""
    free_rows: int
    """See `StepLimits`."""

    @property
    def has_bf16(self) -> bool:
        return "avx512_bf16" in self.features

    @property
    def compiler_flags(self) -> list[str]:
        if "asimddp" in self.features:
            return ["-march=armv8.2-a+dotprod" + "+i8mm" * ("i8mm" in self.features)]
        return [f"-m{feature.replace('_', '')}" for feature in self.features]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

PATHS = (
    KernelPath("avx512-bf16", (*_AVX512, "avx512_vnni", "avx512_bf16"), free_rows=16),
    KernelPath("avx512-vnni", (*_AVX512, "avx512_vnni"), free_rows=12),
    KernelPath("avx512", _AVX512, free_rows=8),
    KernelPath("avx-vnni", (*_AVX2, "avx_vnni"), free_rows=6),
    KernelPath("avx2", _AVX2, free_rows=6),
    KernelPath("arm-i8mm", ("asimddp", "i8mm"), free_rows=3),
    KernelPath("arm-dotprod", ("asimddp",), free_rows=3),
    KernelPath("portable", (), free_rows=3),
)


@cache
def runnable_paths() -> tuple[KernelPath, ...]:
    """Best first."""
    features = _cpu_features()
    return tuple(path for path in PATHS if features.issuperset(path.features))


def _cpu_features() -> set[str]:
    if platform.machine() not in ("x86_64", "aarch64"):
        return set()
    try:
        with Path("/proc/cpuinfo").open() as lines:
            found = (line for line in lines if line.startswith(("flags", "Features")))
            return set(next(found, "").split())
    except OSError:
        return set()
