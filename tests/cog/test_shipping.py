"""The image's build rules, and the product away from its checkout: as an image and as a package."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
import requests
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.server import (
    TIMEOUT,
    as_in_an_image,
    free_port,
    is_alive,
    run_tokenmill,
    running_server,
)
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
CONFIGS = {name: yaml.safe_load((ROOT / name).read_text()) for name in ("cog.yaml", "cog.cpu.yaml")}
BUILD_KEYS = {"gpu", "cuda", "python_version", "python_requirements", "sdk_version"}
BUILD_KEYS |= {"system_packages", "run"}
RESERVED = r"PATH|PYTHONPATH|LD_LIBRARY_PATH|HF_ENDPOINT|(CUDA|NVIDIA|NV|R8|REPLICATE)_.*"
SECRET = r".*(_TOKEN|SECRET|PASSWORD|_KEY)"
SOURCES = ["src/tokenmill", "predict.py", "setup.py", "MANIFEST.in", "pyproject.toml", "LICENSE"]
SOURCES += ["README.md", "cog.yaml", "cog.cpu.yaml", "requirements.txt"]
ENDLESS = {"prompt": "Hello", "min_tokens": 60000, "max_tokens": 60000}
PREDICT = ["predict", "-i", "prompt=Hello", "-i", "max_tokens=2", "-i", "min_tokens=2"]


def enters_image(path):
    """Docker's rule: the last pattern that matches the path or one of its folders decides."""
    enters = True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line and not line.startswith("#"):
            pattern = re.escape(line.removeprefix("!"))
            pattern = pattern.replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
            if re.fullmatch(f"{pattern}(/.*)?", path):
                enters = line.startswith("!")
    return enters


def copy_sources(target):
    target.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=lambda *_: ["__pycache__"])
        else:
            shutil.copy(ROOT / name, target / name)
    return target


@pytest.fixture
def python(tmp_path):
    """A new environment that sees our dependencies and not Tokenmill."""
    venv.create(tmp_path / "env", symlinks=True)
    libraries = tmp_path / "libraries"
    libraries.mkdir()
    for folder in (entry for entry in sys.path if entry.endswith("site-packages")):
        for entry in Path(folder).glob("*"):
            if "tokenmill" not in entry.name and not (libraries / entry.name).exists():
                (libraries / entry.name).symlink_to(entry)
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("ours.pth").write_text(str(libraries))
    python = tmp_path / "env/bin/python"
    probe = subprocess.run(
        [python, "-E", "-c", "import tokenmill"], cwd=tmp_path, capture_output=True
    )
    assert b"ModuleNotFoundError" in probe.stderr
    return python


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def install(python, source):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(python, "-m", "pip", "install", *offline, source, cwd=python.parent)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_keeps_cogs_build_rules(name):
    config, build = CONFIGS[name], CONFIGS[name]["build"]
    assert set(config) <= {"build", "run", "image", "environment"}
    assert set(build) <= BUILD_KEYS
    assert config["run"] == "predict.py:Predictor"
    assert build["gpu"] == (name == "cog.yaml") == ("cuda" in build)
    assert "build-essential" in build["system_packages"]
    assert build["sdk_version"] == version("cog")
    assert any(step.endswith(f" coglet=={version('coglet')}") for step in build["run"])
    for variable in config.get("environment", []):
        assert not re.fullmatch(f"{SECRET}|{RESERVED}", variable.partition("=")[0])


def test_the_requirements_pin_every_dependency_and_need_no_source():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    assert all(re.fullmatch(r"[\w-]+", name) for name in pins)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"]):
        if needed.name not in ("cog", "coglet"):
            assert needed.specifier.contains(pins[canonicalize_name(needed.name)])
    # Cog's table of CUDA builds ends here.
    assert (pins["torch"], CONFIGS["cog.yaml"]["build"]["cuda"]) == ("2.11.0", "12.8")


@pytest.mark.parametrize(
    "path",
    [
        ".env",
        ".git/config",
        ".venv/bin/python",
        "hf_token.txt",
        "src/tokenmill/.env.local",
        "weights/.git/config",
        "weights/.cache/huggingface/token",
        "weights/.partial/model.safetensors",
        "weights/draft/.partial/model.safetensors",
    ],
)
def test_secrets_and_clutter_stay_out_of_the_image(path):
    assert not enters_image(path)


def test_a_cut_off_download_is_visible_in_the_image():
    assert enters_image("weights/.partial")


def test_the_images_files_boot_with_no_network_and_nothing_installed(tiny_model, python, tmp_path):
    checkout, image = copy_sources(tmp_path / "checkout"), tmp_path / "image"
    shutil.copytree(tiny_model, checkout / "weights")

    def ignored(folder, names):
        files = [Path(folder, name) for name in names if Path(folder, name).is_file()]
        return [file.name for file in files if not enters_image(str(file.relative_to(checkout)))]

    shutil.copytree(checkout, image, ignore=ignored)
    assert not (image / "pyproject.toml").exists()
    # The build step that hooks the server, with this image's folder for /src.
    [step] = {s for c in CONFIGS.values() for s in c["build"]["run"] if "tokenmill.pth" in s}
    path = f"PATH={python.parent}:$PATH"
    run("sh", "-c", f"{path}; {step.replace('/src/src', str(image / 'src'))}", cwd=tmp_path)
    start = as_in_an_image(image, python=python)
    start["env"] |= {"PYTHONPATH": "", "TOKENMILL_OPENAI_HOST": "127.0.0.1"}
    dead_end = f"http://127.0.0.1:{free_port()}"
    start["env"] |= {"HF_ENDPOINT": dead_end, "HF_HOME": str(tmp_path / "hf")}
    start["env"] |= {"http_proxy": dead_end, "https_proxy": dead_end}
    port = free_port()
    with running_server(None, openai_port=port, **start) as server:
        assert server.stream(prompt="Hello", max_tokens=2, min_tokens=2).finish().text
        assert f"Loading {image / 'weights'}" in server.log()
        assert not re.search("WARN|deprecated", server.log())
        assert all(json.loads(line)["target"] for line in server.log().splitlines())

        for _ in range(20):
            server.stream(**ENDLESS).close()
        wait_until(lambda: server.metric("predictions_total", outcome="canceled") == 20)

        # A container ends with Cog's server, which must therefore outlast the OpenAI API's callers.
        body = ENDLESS | {"model": "any", "stream": True, "time_limit": 2}
        url, worker = f"http://127.0.0.1:{port}/v1/completions", server.worker()
        with requests.post(url, json=body, stream=True, timeout=TIMEOUT) as response:
            lines = response.iter_lines()
            assert next(lines)
            server.process.terminate()
            *_, last, done = filter(None, lines)
        assert (b'"finish_reason":"length"' in last, done) == (True, b"data: [DONE]")
        assert server.process.wait(TIMEOUT) == 0
        wait_until(lambda: not is_alive(worker), "the worker to end")


def test_make_push_gives_cog_only_what_enters_the_image(tmp_path):
    """Cog takes every large file that it finds for a weight, and Docker must then have it."""
    checkout = copy_sources(tmp_path / "checkout")
    for name in ("Makefile", ".dockerignore"):
        shutil.copy(ROOT / name, checkout)
    for name in (".venv/lib/libtorch.so", ".mypy_cache/cache.db", "weights/model.safetensors"):
        (checkout / name).parent.mkdir(parents=True)
        (checkout / name).touch()
    (cog := tmp_path / "cog").write_text(f'echo "$@" >> {tmp_path}/calls; cp -RT . {tmp_path}/seen')
    run("make", "push", "IMAGE=r8.im/owner/name", f"COG=sh {cog}", cwd=checkout)

    def files_in(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    prebuild, push = (tmp_path / "calls").read_text().splitlines()
    assert prebuild.endswith("prebuild cog.yaml")
    assert push == "push r8.im/owner/name --separate-weights --use-cuda-base-image=false"
    entering = set(filter(enters_image, files_in(checkout))) - {"cog.cpu.yaml"}
    assert files_in(tmp_path / "seen") == {".dockerignore", *entering}
    assert not (checkout / ".cog/push").exists()


def test_make_test_image_has_the_images_python():
    [python] = {config["build"]["python_version"] for config in CONFIGS.values()}
    assert f"IMAGE_PYTHON ?= python{python}\n" in (ROOT / "Makefile").read_text()


def test_the_commands_work_from_a_wheel(tiny_model, python, tmp_path):
    checkout = copy_sources(tmp_path / "checkout")
    # By way of the source distribution, which must carry predict.py too.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=checkout)
    shutil.rmtree(checkout)
    install(python, next(tmp_path.glob("*.whl")))
    shutil.copytree(tiny_model, tmp_path / "weights")
    command = ["/bin/sh", "-c", f'exec {python.with_name("tokenmill")} serve --port "$PORT"']
    with running_server(None, command=command, cwd=tmp_path, env={"PATH": os.defpath}) as server:
        assert server.stream(prompt="Hello", max_tokens=2, min_tokens=2).finish().text
        assert "WARNING" not in server.log()


def test_the_commands_work_from_a_git_url(tiny_model, python, tmp_path):
    checkout = copy_sources(tmp_path / "checkout")
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *arguments, cwd=checkout)
    install(python, f"git+{checkout.as_uri()}")
    shutil.rmtree(checkout)
    command = [python.with_name("tokenmill")]
    result = run_tokenmill(*PREDICT, command=command, cwd=tmp_path, model=tiny_model)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.strip()
