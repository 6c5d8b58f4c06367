"""Which model to serve, and the folder that holds it."""

import logging
import os
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.hub.files import ADAPTER_CONFIG, CONFIG, refuse_bare_adapter

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WEIGHTS = Path("weights")
STAGING = ".partial"
"""The folder inside `weights/` that holds a download until all of it is there."""

log = logging.getLogger(__name__)


def choose_model(setting: str | None, cog_weights: str | None = None) -> Path | str:
    """Gives an absolute folder or a hub id, without using the network."""
    if setting:
        is_variable = setting == os.environ.get("TOKENMILL_MODEL")
        return _folder_or_hub_id(
            setting, "TOKENMILL_MODEL" if is_variable else "The model argument"
        )
    if cog_weights:
        return _folder_or_hub_id(cog_weights, "Cog's weights argument (COG_WEIGHTS)")
    # Serving the default model in place of a broken weights/ would hide the fault.
    if any(WEIGHTS.glob("[!.]*.safetensors")) or any(
        (WEIGHTS / name).exists() for name in (CONFIG, ADAPTER_CONFIG, STAGING)
    ):
        return _model_folder(WEIGHTS)
    return DEFAULT_MODEL


def find_model(setting: str | None, cog_weights: str | None = None) -> Path:
    """Gives the model's folder, and downloads a hub model that is not cached yet."""
    model = choose_model(setting, cog_weights)
    if isinstance(model, Path):
        return model
    # Slow to import, and a folder has no use for it.
    from tokenmill.hub.repository import cached_model

    return cached_model(model)


def _folder_or_hub_id(name: str, source: str) -> Path | str:
    if "://" in name:
        # The URL stays out of the message: it may be signed.
        raise SetupError(
            f"{source} is a URL. Give a Hugging Face model id such as {DEFAULT_MODEL}, or a folder."
        )
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown user)
    if path.is_dir():
        return _model_folder(path)
    if path.exists():
        raise SetupError(f"{source} names the file {path}. Give the folder that holds {CONFIG}.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise SetupError(f"{source} names the folder {path.absolute()}, which does not exist.")
    return name


def _model_folder(folder: Path) -> Path:
    folder = folder.absolute()
    refuse_bare_adapter([path.name for path in folder.glob("*")], folder)
    is_cut_off = (folder / STAGING).exists()
    if (folder / CONFIG).is_file():
        if is_cut_off:
            log.warning("A download into %s did not finish. Serving the earlier model.", folder)
        return folder
    if is_cut_off:
        raise SetupError(
            f"The download into {folder} did not finish. Run `tokenmill download` again, "
            f"and it resumes; or delete {folder / STAGING}."
        )
    raise SetupError(
        f"{folder} holds no model: it has no {CONFIG}. "
        "Give a folder in Hugging Face's format, or fill weights/ with `tokenmill download MODEL`."
    )
