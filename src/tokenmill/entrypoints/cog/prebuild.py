"""Compiles what a container would at its start. `make push` runs it in the image's environment."""

import compileall
import logging
import os
import sys
from pathlib import Path
from py_compile import PycInvalidationMode

import yaml

from tokenmill.backends.cpu import build
from tokenmill.backends.cpu.paths import PATHS
from tokenmill.errors import SetupError
from tokenmill.hub.locate import choose_model
from tokenmill.models.options import ModelOptions
from tokenmill.runtime.draft import draft_options, with_draft_head
from tokenmill.runtime.logs import configure_logging
from tokenmill.runtime.model_files import ModelFiles, downloaded_extras, drafts_by_default
from tokenmill.runtime.options import model_options
from tokenmill.runtime.settings import read_settings

log = logging.getLogger("tokenmill.prebuild")


def prebuild(config: Path) -> None:
    for path in PATHS:
        # Cog builds for x86-64 alone, and nothing in service there lacks AVX2.
        if "avx2" in path.features:
            build.prebuild(path)
    for model, options in gpu_models(config):
        # The CPU image has no Triton.
        from tokenmill.models import gpu_kernels

        gpu_kernels.prebuild(model, options)
    # By hash, so that the bytecode holds whatever times Docker gives the files.
    mode = PycInvalidationMode.CHECKED_HASH
    compileall.compile_dir("src", force=True, quiet=1, invalidation_mode=mode)
    compileall.compile_file("predict.py", force=True, quiet=1, invalidation_mode=mode)


def gpu_models(config: Path) -> list[tuple[Path, ModelOptions]]:
    """What the image would load onto a card, with the settings in its config."""
    image = yaml.safe_load(config.read_bytes())
    if not image["build"].get("gpu"):
        return []
    os.environ.update(each.split("=", 1) for each in image.get("environment") or [])
    try:
        settings = read_settings()
        if settings.backend in ("cpu", "reference"):
            return []
        if not isinstance(model := choose_model(settings.model), Path):
            raise SetupError(f"{model} is not in weights/.")
        files = ModelFiles.find(model, settings)
        on_gpu = settings.model_copy(update={"backend": "cuda"})
        options, _ = files.plan(model_options(on_gpu, files.adapter))
        extras = downloaded_extras(model).values()
    except SetupError as error:
        # A setting may name a file that only the running container has.
        log.warning("Each start on a GPU will compile its kernels. %s", error)
        return []
    options = with_draft_head(options, files.draft, drafts_by_default(settings))
    drafts = (
        [] if options.draft_head or not files.draft else [(files.draft, draft_options(options))]
    )
    beside = [(each, ModelOptions(options.backend)) for each in extras]
    return [(files.weights, options), *drafts, *beside]


def _hand_back() -> None:
    """The container runs as root, and whoever ran `make push` must be able to delete its files."""
    owner = Path.cwd().stat()
    for path in (*Path().glob("__pycache__"), *Path("src").rglob("*")):
        os.chown(path, owner.st_uid, owner.st_gid)


if __name__ == "__main__":
    configure_logging(logging.INFO)
    try:
        prebuild(Path(sys.argv[1]))
    finally:
        _hand_back()
