"""Building and caching the kernels, their threads, and the kernels under the sanitizers."""

import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.probes import cpu_backend, randn, sampler_of
from tests.support.waiting import wait_until
from tokenmill.backends.cpu import build
from tokenmill.backends.cpu.paths import PATHS, runnable_paths
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.selection import open_backend
from tokenmill.errors import SetupError

PORTABLE = PATHS[-1]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and a source so small that compiling it takes no time."""
    (tmp_path / "answer.c").write_text(
        '__attribute__((visibility("default"))) int answer() { return 42; }'
    )
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokenmill" / "kernels"


def answer():
    return build.load_library(PORTABLE).answer()


def test_a_build_is_private_and_is_kept_until_the_source_changes(cache):
    assert answer() == 42
    (library,) = cache.iterdir()
    built = library.stat().st_ino
    assert answer() == 42
    assert library.stat().st_ino == built
    assert stat.S_IMODE(cache.stat().st_mode) == stat.S_IMODE(cache.parent.stat().st_mode) == 0o700
    source = build.SOURCES / "answer.c"
    source.write_text(source.read_text().replace("42", "43"))
    assert answer() == 43


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: bytes(len(data))])
def test_a_damaged_library_is_rebuilt(cache, tmp_path, monkeypatch, damage):
    answer()
    # In a copy, since this process has the first one mapped.
    copy = shutil.copytree(cache.parents[1], tmp_path / "copy")
    (library,) = copy.rglob("*.so")
    library.write_bytes(damage(library.read_bytes()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(copy))
    assert answer() == 42


def test_a_prebuilt_library_needs_no_compiler_until_the_source_changes(cache, monkeypatch):
    build.prebuild(PORTABLE)
    monkeypatch.setenv("CC", "no-such-cc")
    assert answer() == 42
    assert not cache.exists()
    (build.SOURCES / "answer.c").write_text("")
    with pytest.raises(SetupError, match="No C compiler"):
        answer()


def test_libraries_on_a_noexec_mount_run_from_memory(cache, monkeypatch):
    monkeypatch.setattr("os.statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    monkeypatch.delattr("os.memfd_create", raising=False)  # As in conda's Python.
    assert answer() == 42
    source = build.SOURCES / "answer.c"
    source.write_text(source.read_text().replace("42", "43"))
    assert answer() == 43
    assert str(cache) not in Path("/proc/self/maps").read_text()


def test_an_unwritable_cache_is_done_without(cache, caplog):
    cache.parents[1].write_text("a file, in which nobody can make a folder")
    assert answer() == 42
    assert "cache is not usable" in caplog.text


def test_a_cache_that_others_can_write_to_is_not_used(cache, caplog):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    assert answer() == 42
    assert not list(cache.iterdir())
    assert "other users can write" in caplog.text


def test_processes_that_start_at_once_all_get_a_library(cache):
    code = (
        "import pathlib, sys; from tokenmill.backends.cpu import build, paths;"
        "build.SOURCES = pathlib.Path(sys.argv[1]);"
        "print(build.load_library(paths.PATHS[-1]).answer())"
    )
    command = [sys.executable, "-c", code, build.SOURCES]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(subprocess.check_output, [command] * 4)) == [b"42\n"] * 4
    assert {file.suffix for file in cache.iterdir()} == {".so"}


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "No C compiler"), ("false", "could not compile")]
)
def test_without_a_compiler_auto_falls_back_and_says_so(
    cache, monkeypatch, caplog, compiler, cause
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    backend = open_backend(BackendOptions())
    assert backend.name == "reference"
    assert cause in caplog.text
    assert cause in backend.description
    with pytest.raises(SetupError, match=cause):
        open_backend(BackendOptions("cpu"))


def test_idle_threads_sleep_and_closing_ends_them():
    tasks = Path("/proc/self/task")
    logits = randn(8, 100)
    before = set(tasks.iterdir())
    backend = cpu_backend(runnable_paths()[0], threads=4)
    workers = set(tasks.iterdir()) - before
    assert len(workers) == 3
    sample = sampler_of(backend, 100)
    sample(logits)
    wait_until(lambda: all("(sleeping)" in (task / "status").read_text() for task in workers))
    switches = [(task / "status").read_text().splitlines()[-2:] for task in workers]
    time.sleep(0.2)
    assert [(task / "status").read_text().splitlines()[-2:] for task in workers] == switches
    assert all("(sleeping)" in (task / "status").read_text() for task in workers)
    backend.close()
    wait_until(lambda: not workers & set(tasks.iterdir()))
    with pytest.raises(RuntimeError, match="closed"):
        sample(logits)
