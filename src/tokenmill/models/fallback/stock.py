"""Has transformers make its own model of a checkpoint, with a stand-in for each weight."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from tokenmill.errors import SetupError
from tokenmill.models.fallback.stored import stand_ins
from tokenmill.models.loading.source import refuse_unread
from tokenmill.weights.protocol import Checkpoint

_IN_LAYER = re.compile(r"(.*?)\.(\d+)\..*(?:weight|proj\.bias)$")
_DRAFT_LAYERS = re.compile("nextn|mtp")


def load_stock(
    model_class: Any, config: Any, checkpoint: Checkpoint, dtype: torch.dtype, has_weights: bool
) -> Any:
    with _no_progress_bars():
        module, report = model_class.from_pretrained(
            None,
            config=config,
            dtype=dtype,
            state_dict=stand_ins(checkpoint, has_weights),
            output_loading_info=True,
        )
    # transformers fills these with random numbers, and only warns.
    if missing := sorted(report["missing_keys"]):
        raise SetupError(
            f"The checkpoint lacks {len(missing)} of the tensors that its config.json calls for, "
            f"such as {missing[0]}. Download it again, and check that it is made to generate text."
        )
    refuse_unread(_left_out(module, report["unexpected_keys"]), checkpoint)
    return module.requires_grad_(False)


def _left_out(module: Any, unexpected: Iterable[str]) -> list[str]:
    """The weights that are stored for the model's own list of layers, and not for drafting."""
    lists = {match[1] for name in module.state_dict() if (match := _IN_LAYER.match(name))}
    config = module.config.get_text_config(decoder=True)
    has_drafts = any(_DRAFT_LAYERS.search(key) and value for key, value in vars(config).items())
    return sorted(
        match[0]
        for match in filter(None, map(_IN_LAYER.match, unexpected))
        if match[1] in lists and not (has_drafts and int(match[2]) >= config.num_hidden_layers)
    )


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """`disable_progress_bar` would also turn off huggingface_hub's, for good."""
    set_hook = transformers.logging.set_tqdm_hook
    before = set_hook(lambda make, given, named: make(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        set_hook(before)
