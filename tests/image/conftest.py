"""`make test-cog`: the real `cog` command and Docker, on copies of this checkout."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.docker import docker, inspect, run
from tests.support.hub import SMALLEST
from tests.support.server import TOKENMILL

ROOT = Path(__file__).parents[2]
FILES = [".dockerignore", "LICENSE", "Makefile", "cog.yaml", "cog.cpu.yaml", "predict.py"]
FILES += ["requirements.txt"]


@pytest.fixture(scope="session", autouse=True)
def tools():
    lacking = [
        f"`{name}` is not on the path" for name in ("cog", "docker") if not shutil.which(name)
    ]
    if not lacking:
        engine = run("docker", "version", "--format", "{{.Server.Version}}", check=False)
        if engine.returncode:
            lacking.append(f"no Docker engine answers ({engine.stderr.strip()})")
        elif int(engine.stdout.split(".")[0]) < 23:
            lacking.append(f"Cog needs Docker 23 or later, and this is {engine.stdout.strip()}")
    if lacking:
        pytest.exit(
            f"`make test-cog` cannot run: {', and '.join(lacking)}. See docs/testing.md.", 1
        )
    print(f"\n{run('cog', '--version').stdout.strip()}, Docker {engine.stdout.strip()}")


@pytest.fixture(scope="session")
def new_checkout(tmp_path_factory):
    """Gives a function that copies the project, and downloads a model into its weights/."""
    folders = []

    def make(model=None):
        # Cog names its image after the folder, so every run reuses one image.
        folders.append(folder := tmp_path_factory.mktemp("checkout") / "tokenmill-test")
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "src/tokenmill", folder / "src/tokenmill", ignore=ignore)
        (folder / "weights").mkdir()
        for name in FILES:
            shutil.copy(ROOT / name, folder)
        if model:
            run(*TOKENMILL, "download", model, cwd=folder)
        return folder

    yield make
    # What containers wrote there belongs to root.
    for folder in folders:
        remove = ["rm", "-rf", "/src/.cache", "/src/src", "/src/__pycache__"]
        docker("run", "--rm", "--volume", f"{folder}:/src", "python:3.12-slim", *remove)


@pytest.fixture(scope="session")
def checkout(new_checkout):
    return new_checkout(SMALLEST)


@pytest.fixture(scope="session")
def registry():
    """One on loopback. A lasting one in TEST_REGISTRY spares later runs the upload of torch."""
    if address := os.environ.get("TEST_REGISTRY"):
        yield address
        return
    name = docker("run", "--detach", "--publish", "127.0.0.1::5000", "registry:2")
    yield f"localhost:{inspect(name)['NetworkSettings']['Ports']['5000/tcp'][0]['HostPort']}"
    docker("rm", "--force", "--volumes", name)
