"""`tokenmill inspect`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.hub.adapters import choose_base, is_adapter
from tokenmill.hub.locate import is_outline, model_without_weights
from tokenmill.lora.reader import LEAST_RANK, bytes_in_float32
from tokenmill.lora.served import ServedAdapter
from tokenmill.lora.tokens import why_not_batched
from tokenmill.models.inspection import Inspection, inspect_model
from tokenmill.models.memory import size_text
from tokenmill.runtime.model_files import NO_DRAFT, ModelFiles
from tokenmill.runtime.options import model_options
from tokenmill.runtime.settings import Settings, read_settings
from tokenmill.tokenizer.tokenizer import load_tokenizer


def run(model: str | None, as_json: bool) -> None:
    settings = read_settings(model=model)
    with ExitStack() as stack:
        path = stack.enter_context(model_without_weights(settings.model))
        try:
            found = _inspect(path, settings, stack)
        except SetupError as error:
            found = Inspection(
                "refused", str(error).replace(str(path), settings.model or str(path))
            )
    print(json.dumps(asdict(found)) if as_json else "\n".join(_lines(found)))


def _inspect(path: Path, settings: Settings, stack: ExitStack) -> Inspection:
    """Takes set-up's own steps, up to where that loads the weights."""

    def find_base(name: str, revision: str | None) -> Path:
        return stack.enter_context(model_without_weights(name, revision, headers=True))

    files = ModelFiles.find(path, settings.model_copy(update={"draft_model": NO_DRAFT}), find_base)
    has_values = not (is_outline(path) or is_outline(files.weights))
    options, adapter = files.plan(model_options(settings, files.adapter), has_values)
    found = inspect_model(files.weights, options)
    if not adapter or found.weight_bytes is None or found.free_bytes is None:
        return found
    base = choose_base(path, settings.base_model) if is_adapter(path) else "the weights beside it"
    in_slot = bytes_in_float32(adapter.in_slot, adapter.fit.base, LEAST_RANK) // 2
    notes = [
        f"The model is a LoRA adapter on {base}. Of the weights, {size_text(in_slot)} are its "
        "factors, which are not merged.",
        _how_it_is_served(adapter, files.weights),
    ]
    if not has_values:
        notes.append("No weight was fetched, so what depends on their values is assumed.")
    total = found.weight_bytes + in_slot
    fits = total <= found.free_bytes
    return replace(found, weight_bytes=total, fits=fits, notes=(*notes, *found.notes))


def _how_it_is_served(adapter: ServedAdapter, weights: Path) -> str:
    tokenizer, text = None, ""
    with suppress(SetupError):  # An outline has none.
        tokenizer = load_tokenizer(weights)
    if adapter.overlay:
        text = (
            f"It {adapter.obstacle}, so it changes {len(adapter.overlay.edits)} of the base's "
            "tensors as they are read, and requests cannot set lora or lora_scale. "
        )
    if reason := why_not_batched(adapter.fit, tokenizer):
        return f"{text}In TOKENMILL_LORA_DIR it would be refused, because it {reason}."
    return f"{text}In TOKENMILL_LORA_DIR it would share a batch with other adapters."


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
