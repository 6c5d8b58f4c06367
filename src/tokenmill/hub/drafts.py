"""Which draft model goes with the served one."""

import json
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.hub.adapters import is_adapter
from tokenmill.hub.files import DRAFT, RECEIPT
from tokenmill.hub.locate import find_model, folder_or_hub_id

NO_DRAFT = "none"
"""As the setting, it leaves a downloaded one unused."""


def find_draft(model: Path, setting: str | None) -> Path | None:
    """The one that was downloaded with `model`, unless the setting names another."""
    # A GGUF file lies in the download's folder, or in a subfolder if it is split.
    for folder in [model] if model.is_dir() else model.parents[:2]:
        receipt = folder / DRAFT / RECEIPT
        if receipt.exists() and setting in (None, json.loads(receipt.read_bytes())["model"]):
            setting = str(folder / DRAFT)
    if not setting:
        return None
    draft = find_model(str(folder_or_hub_id(setting, "It")))
    if is_adapter(draft):
        raise SetupError(f"{setting} is a LoRA adapter. Give a whole model.")
    return draft
