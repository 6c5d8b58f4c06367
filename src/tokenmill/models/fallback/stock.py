"""Loads a checkpoint into transformers' own model. Quantized weights are widened to floats."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tokenmill.errors import SetupError
from tokenmill.models.loading.source import refuse_unread
from tokenmill.weights.checkpoint import SafetensorsCheckpoint
from tokenmill.weights.protocol import Checkpoint

_GGUF_EXPERTS = re.compile(r"(.*\.experts)\.(\w+_proj\.weight)")
_IN_LAYER = re.compile(r"(.*?)\.(\d+)\..*(?:weight|proj\.bias)$")
_DRAFT_LAYERS = re.compile("nextn|mtp")
_CONV1D_FAMILIES = ("gpt2", "openai-gpt")


def load_stock(
    auto_class: Any, path: Path, config: Any, checkpoint: Checkpoint, dtype: torch.dtype
) -> Any:
    source: dict[str, Any] = {}
    # Given the folder, transformers would apply an adapter there that may be merged already.
    is_plain = not is_widened(checkpoint) and not (path / "adapter_config.json").exists()
    if getattr(checkpoint, "has_own_names", False):
        path, source = path.parent, {"gguf_file": path.name}
    elif isinstance(checkpoint, SafetensorsCheckpoint) and is_plain:
        # They are tried in turn, so a prefix must come before the shorter ones that it starts with.
        prefixes = sorted(checkpoint.wrapped_prefixes.items(), reverse=True)
        renamings = {f"^{re.escape(old)}": new for old, new in prefixes}
        source = {"key_mapping": renamings or None, "use_safetensors": True}
    else:
        source = {"state_dict": _widened(checkpoint, dtype)}
        auto_class = auto_class._model_mapping[type(config)]
        if auto_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
    with _no_progress_bars():
        module, report = auto_class.from_pretrained(
            None if "state_dict" in source else path,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
            **source,
        )
    # transformers fills these with random numbers, and only warns.
    if missing := sorted(report["missing_keys"]):
        raise SetupError(
            f"The checkpoint lacks {len(missing)} of the tensors that its config.json calls for, "
            f"such as {missing[0]}. Download it again, and check that it is made to generate text."
        )
    refuse_unread(_left_out(module, report["unexpected_keys"]), checkpoint)
    return module.eval()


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


def is_widened(checkpoint: Checkpoint) -> bool:
    return any(info.format for info in checkpoint.tensors.values())


@dataclass(frozen=True, slots=True)
class _Unread:
    """Stands in for a slice of a safetensors file, so that only the model holds the floats."""

    checkpoint: Checkpoint
    name: str
    dtype: torch.dtype
    is_transposed: bool = False
    expert: int | None = None

    def __getitem__(self, index: Any) -> Tensor:
        if self.expert is not None:
            return self.checkpoint.load(self.name, self.expert).dequantize().to(self.dtype)[index]
        values = self.checkpoint.read(
            self.name, self.checkpoint.tensors[self.name].shape, self.dtype
        )
        return (values.mT.contiguous() if self.is_transposed else values)[index]


def _widened(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, _Unread]:
    tensors = {}
    has_conv1d = checkpoint.config.get("model_type") in _CONV1D_FAMILIES
    for name, info in checkpoint.tensors.items():
        if (stack := _GGUF_EXPERTS.fullmatch(name)) and len(info.shape) == 3:
            for expert in range(info.shape[0]):
                each = _Unread(checkpoint, name, dtype, expert=expert)
                tensors[f"{stack[1]}.{expert}.{stack[2]}"] = each
        else:
            is_conv1d = has_conv1d and info.format is not None and ".c_" in name
            tensors[name] = _Unread(checkpoint, name, dtype, info.is_transposed or is_conv1d)
    return tensors
