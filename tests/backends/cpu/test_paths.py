"""Choosing a path, and Arm's paths under emulation.

Those need Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
"""

import io
import os
import platform
import subprocess
from pathlib import Path

import pytest

from tokenmill.backends.cpu import build, paths

TOLERANCES = {"int16": 6e-4, "int8": 2.5e-2, "fp8": 1e-5}
# The oldest that QEMU has with each path's instructions, and the newest instruction that it uses.
ARM = {
    "portable": ("cortex-a72", "smull"),
    "arm-dotprod": ("neoverse-n1", "sdot"),
    "arm-i8mm": ("max", "smmla"),
}


@pytest.mark.parametrize(
    ("machine", "line", "best"),
    [
        ("x86_64", "flags\t\t: sse2 avx", "portable"),
        ("x86_64", "flags\t\t: avx2 fma f16c", "avx2"),
        ("x86_64", "flags\t\t: avx2 fma f16c avx_vnni", "avx-vnni"),
        ("x86_64", "flags\t\t: avx2 fma f16c avx512f avx512bw avx512dq avx512vl", "avx512"),
        ("aarch64", "Features\t: fp asimd", "portable"),
        ("aarch64", "Features\t: fp asimd asimddp", "arm-dotprod"),
        ("aarch64", "Features\t: fp asimd asimddp sve i8mm bf16", "arm-i8mm"),
    ],
)
def test_the_best_path_is_first_and_portable_last(monkeypatch, machine, line, best):
    with monkeypatch.context() as patch:
        patch.setattr("platform.machine", lambda: machine)
        patch.setattr(Path, "open", lambda _: io.StringIO(f"processor\t: 0\n{line}\n"))
        found = paths.runnable_paths.__wrapped__()
    assert (found[0].name, found[-1].name) == (best, "portable")


@pytest.mark.only_if(platform.machine() == "x86_64")
@pytest.mark.parametrize(
    "path", [each for each in paths.PATHS if "avx2" in each.features], ids=lambda path: path.name
)
def test_each_x86_path_builds_even_where_it_cannot_run(path):
    assert hasattr(build.load_library(path), "tokenmill_pack")


@pytest.mark.only_if(os.environ.get("SLOW"))
def test_arm_paths_are_right_and_give_the_same_bits(tmp_path):
    sources = [Path(__file__).with_name("products.c"), *build.SOURCES.glob("*.c")]
    outputs = set()
    for path in (each for each in paths.PATHS if each.name in ARM):
        program, (cpu, instruction) = tmp_path / path.name, ARM[path.name]
        flags = [*build.FLAGS, *path.compiler_flags, f"-I{build.SOURCES}", "-static"]
        subprocess.check_call(["aarch64-linux-gnu-gcc", *flags, *sources, "-lm", "-o", program])
        listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", program], text=True)
        assert f"\t{instruction}\t" in listing
        outputs.add(subprocess.check_output(["qemu-aarch64", "-cpu", cpu, program], text=True))
    (output,) = outputs
    assert len(output.splitlines()) == 12
    for name, error, num_changed, _ in map(str.split, output.splitlines()):
        assert float(error) < TOLERANCES.get(name, 6.5e-3), name
        assert num_changed == "0", name
