"""Gives a config's rotary settings one meaning. transformers drops some of them in silence."""

import math
from collections.abc import Mapping
from typing import Any

from tokenmill.errors import SetupError

_FULL = "full_attention"


def settle_rope(config: Mapping[str, Any], reads_outer: bool = False) -> dict[str, Any]:
    """The config as its author meant it. Raises `SetupError` where that cannot be told.

    `reads_outer` is for a wrapper that has rotary positions of its own, beside its text's.
    """
    if text := _table(config, "text_config"):
        text = settle_rope(text)
        for key in () if reads_outer else ("rope_theta", "factor"):
            if stray := _stated(config, key) - _stated(text, key):
                raise SetupError(
                    f"config.json has a rotary {key} of {stray.pop()} outside text_config, where "
                    "it is not read. Move that setting into text_config, or delete it."
                )
        return {**config, "text_config": text}
    settled, scaling = dict(config), _table(config, "rope_scaling")
    if scaling and (parameters := _table(config, "rope_parameters")):
        settled["rope_parameters"] = _merged(parameters, scaling)
        del settled["rope_scaling"]
    for key in ("rope_scaling", "rope_parameters"):
        if table := _table(settled, key):
            settled[key] = _with_attn_factor(table)
    theta, inner = config.get("rope_theta"), _stated(settled | {"rope_theta": None}, "rope_theta")
    if isinstance(theta, int | float) and inner and theta not in inner:
        raise _conflict("rope_theta", theta, inner.pop())
    return settled


def _merged(parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    """Model cards say to add `rope_scaling`, and transformers 5 saves `rope_parameters`."""
    if _FULL in parameters:  # A scaling is for the layers that see the whole text.
        by_kind = scaling if _FULL in scaling else {_FULL: scaling}
        merged = {
            kind: _merged(_table(parameters, kind), _table(by_kind, kind)) for kind in by_kind
        }
        return parameters | merged
    old, new = (e.get("rope_type") or e.get("type") or "default" for e in (parameters, scaling))
    if old != new and "default" not in (old, new):
        raise _conflict("rope_type", old, new)
    thetas = parameters.get("rope_theta"), scaling.get("rope_theta")
    if None not in thetas and thetas[0] != thetas[1]:
        raise _conflict("rope_theta", *thetas)
    merged = parameters | {key: value for key, value in scaling.items() if value is not None}
    merged.pop("type", None)
    return merged | {"rope_type": old if new == "default" else new}


def _with_attn_factor(rope: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM and llama.cpp, it multiplies YaRN's own gain."""
    rope = {key: _with_attn_factor(e) if isinstance(e, dict) else e for key, e in rope.items()}
    multiplier, factor = rope.pop("attn_factor", None), rope.get("factor")
    is_yarn = (rope.get("rope_type") or rope.get("type")) == "yarn"
    if multiplier in (None, 1) or rope.get("attention_factor") is not None:
        return rope
    are_numbers = isinstance(multiplier, int | float) and isinstance(factor, int | float)
    if not (is_yarn and are_numbers) or rope.get("mscale_all_dim"):
        raise SetupError(
            "config.json has an attn_factor with no plain YaRN factor to multiply. Put the whole "
            "gain in attention_factor, and delete attn_factor."
        )
    return rope | {"attention_factor": multiplier * (1 + 0.1 * math.log(max(rope["factor"], 1)))}


def _stated(config: Mapping[str, Any], key: str) -> set[float]:
    """Every number that any spelling gives for `key`."""
    tables = [_table(config, "rope_scaling"), _table(config, "rope_parameters")]
    tables += [_table(table, kind) for table in tables for kind in table]
    values = [each.get(key) for each in ([config, *tables] if key == "rope_theta" else tables)]
    return {value for value in values if isinstance(value, int | float)}


def _conflict(key: str, first: object, second: object) -> SetupError:
    return SetupError(
        f"config.json gives {key} twice, as {first!r} and as {second!r}. Keep the one that the "
        "model was trained with."
    )


def _table(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key)
    return value if isinstance(value, dict) else {}
