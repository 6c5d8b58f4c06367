"""`tokenmill inspect`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace

from tokenmill.errors import SetupError
from tokenmill.hub.adapters import choose_base, is_adapter
from tokenmill.hub.files import ADAPTER_CONFIG
from tokenmill.hub.locate import model_without_weights
from tokenmill.models.inspection import Inspection, inspect_model
from tokenmill.models.memory import size_text
from tokenmill.runtime.model_files import adapter_in
from tokenmill.runtime.service import model_options
from tokenmill.runtime.settings import read_settings


def run(model: str | None, as_json: bool) -> None:
    settings, notes = read_settings(model=model), []
    with ExitStack() as stack:
        path = stack.enter_context(model_without_weights(settings.model))
        try:
            # The adapter beside a Hub model's weights is not fetched for this.
            adapter = adapter_in(path, settings) if (path / ADAPTER_CONFIG).exists() else None
        except SetupError as error:
            adapter, found = None, Inspection("refused", str(error))
        else:
            if is_adapter(path):
                base = str(choose_base(path, settings.base_model))
                path = stack.enter_context(model_without_weights(base))
                notes.append(f"The model is a LoRA adapter, and this describes its base, {base}.")
            found = inspect_model(path, model_options(settings))
    if adapter and found.served in ("batched", "single"):
        found = Inspection("refused", f"LoRA adapters need a tuned family. {found.reason}")
    found = replace(found, notes=(*notes, *found.notes))
    print(json.dumps(asdict(found)) if as_json else "\n".join(_lines(found)))


def _lines(found: Inspection) -> Iterator[str]:
    yield f"Served    {found.served}: {found.reason}"
    if found.served != "refused":
        weights, per_sequence, free = (
            size_text(each or 0)
            for each in (found.weight_bytes, found.kv_bytes_per_sequence, found.free_bytes)
        )
        yield f"Weights   {found.weight_format}, which take {weights}"
        yield f"Context   {found.context_length:,} tokens"
        if found.kv_bytes_per_sequence:
            yield (
                f"Cache     {(found.kv_bytes_per_token or 0) / 1e3:,.1f} kB for a token, "
                f"and {per_sequence} for a full context"
            )
        yield f"Fits      {'yes' if found.fits else 'no'}: {free} is free on {found.device}"
    yield from (f"Note      {note}" for note in found.notes)
