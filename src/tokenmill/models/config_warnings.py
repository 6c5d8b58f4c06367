"""Warns of what a model's folder holds that looks as if it had an effect, and has none."""

import logging
import math
from pathlib import Path

from tokenmill.models.architecture import Config
from tokenmill.models.options import ModelOptions
from tokenmill.weights.protocol import Checkpoint

logger = logging.getLogger(__name__)


def log_notes(checkpoint: Checkpoint, options: ModelOptions) -> None:
    for note in checkpoint.notes:
        logger.warning("%s", note)
    if options.quantize and any(info.format for info in checkpoint.tensors.values()):
        logger.warning(
            "The checkpoint is quantized already. TOKENMILL_QUANTIZE=%s applies only to the "
            "matrices that it left in floats.",
            options.quantize,
        )


def warn_of_unread(names: list[str]) -> None:
    """No refusal, because transformers also loads such a checkpoint."""
    if names:
        logger.warning(
            "config.json has no place for %d of the checkpoint's tensors, such as %s. They are "
            "not used. Check that config.json was saved with these weights, and that any adapter "
            "was merged first.",
            len(names),
            names[0],
        )


def warn_of_adapter(folder: Path, is_applied: bool = False) -> None:
    """No refusal, because some trainers leave the file behind after merging."""
    if not (folder / "adapter_config.json").exists():
        return
    if is_applied:
        logger.warning(
            "%s holds adapter_config.json, and transformers applies that adapter because peft is "
            "installed. If it is merged already, delete that file.",
            folder,
        )
        return
    logger.warning(
        "%s holds adapter_config.json, and the adapter is not applied: the weights are served as "
        "they are. If it is merged already, delete that file. If not, move the adapter's files to "
        "a folder of their own and serve that, with TOKENMILL_BASE_MODEL set to this one. Or "
        "merge it with peft: `AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload()"
        ".save_pretrained(merged)`, with the tokenizer's files beside it.",
        folder,
    )


def warn_of_rope_settings(config: Config) -> None:
    """These are read as transformers reads them, which is seldom what their author meant."""
    text = _table(config, "text_config") or config
    scaling, parameters = _table(text, "rope_scaling"), _table(text, "rope_parameters")
    if scaling and parameters and scaling != parameters:
        logger.warning(
            "config.json has both rope_scaling and rope_parameters. As in transformers, "
            "rope_scaling wins, so the rope_theta in rope_parameters may be lost, and long prompts "
            "suffer. Move the keys of rope_scaling into rope_parameters, and delete rope_scaling."
        )
    rope = scaling or parameters
    theta = rope.get("rope_theta")
    if theta and text.get("rope_theta") not in (None, theta):
        logger.warning(
            "config.json has a rope_theta of %s beside the %s in %s, and only the latter is read.",
            text["rope_theta"],
            theta,
            "rope_scaling" if scaling else "rope_parameters",
        )
    # Some wrappers repeat their language model's keys at the top, for older readers.
    if text is not config and "num_hidden_layers" not in config:
        for key in ("rope_scaling", "rope_parameters", "rope_theta"):
            if config.get(key) not in (None, rope, theta, text.get(key)):
                logger.warning("config.json has %s outside text_config, where it is not read.", key)
    multiplier, factor = rope.get("attn_factor", 1), rope.get("factor", 1)
    are_numbers = isinstance(multiplier, int | float) and isinstance(factor, int | float)
    if are_numbers and multiplier != 1 and rope.get("attention_factor") is None:
        logger.warning(
            "As in transformers, the attn_factor in config.json is not read. To apply it as a "
            'multiplier of YaRN\'s own factor, add "attention_factor": %.6g beside it.',
            multiplier * (1 + 0.1 * math.log(max(factor, 1))),
        )


def _table(config: Config, key: str) -> Config:
    value = config.get(key)
    return value if isinstance(value, dict) else {}
