"""PEFT's adapter_config.json: each projection's scale, and the variants that are refused."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MAX_CONFIG_BYTES = 2**20

MERGE = "Merge it into its base model with peft's `merge_and_unload`, and serve the result."

_MAX_PATTERNS = 2048
_MAX_PATTERN_CHARS = 400
_MAX_PATTERN_SECONDS = 2
"""A class of Unicode takes tens of kilobytes to compile, and the GIL is held meanwhile."""
_UNSUPPORTED = {
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "routing between adapters",
    "kasa_config": "KaSA",
}
"""Keys that change the answer when they are set, and what each asks for."""
_CHANGES_THE_BASE = re.compile(r"pissa|corda|astra|olora|loftq|lora_ga", re.IGNORECASE)
"""With these, peft rewrites the base model's weights when it loads the adapter."""

_Ids = list[Annotated[int, Field(ge=0, lt=2**31)]]


class LoraError(Exception):
    """Why an adapter cannot be used. The text follows its name, as in "... uses DoRA"."""


class LoraConfig(BaseModel):
    """The keys that decide what an adapter's tensors mean, with peft's defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = Field(default_factory=dict, max_length=_MAX_PATTERNS)
    alpha_pattern: dict[str, float] = Field(default_factory=dict, max_length=_MAX_PATTERNS)
    use_dora: bool = False
    modules_to_save: list[str] = Field(default_factory=list, max_length=_MAX_PATTERNS)
    target_parameters: list[str] = Field(default_factory=list, max_length=_MAX_PATTERNS)
    trainable_token_indices: _Ids | Annotated[dict[str, _Ids], Field(max_length=16)] = []
    base_model_name_or_path: str = ""
    peft_version: str = ""

    @property
    def trained_on(self) -> str:
        """Names the adapter's base model, but not its path, which would tell callers too much."""
        base = self.base_model_name_or_path
        name = base if base.count("/") == 1 and base[0].isalnum() else Path(base).name
        return f" It was trained on {quoted(name)}." if name else ""

    def stranger(self, verb: str, name: str) -> LoraError:
        return LoraError(
            f"{verb} {quoted(name)}, which this model does not have in that form."
            f"{self.trained_on} If that is this model: {MERGE}"
        )

    def misfit(self, name: str, expected: object, received: object) -> LoraError:
        return LoraError(
            f"does not fit this model. For {quoted(name)}, expected {expected}, but received "
            f"{received}.{self.trained_on}"
        )

    @property
    def swaps_stacks(self) -> bool:
        """See `Stack.is_swapped`."""
        return [*map(int, re.findall(r"\d{1,9}", self.peft_version)[:3])] < [0, 19, 1]

    def token_ids(self, module: str) -> tuple[int, ...]:
        """The tokens whose rows were trained. A tied head has none of its own."""
        if isinstance(listed := self.trainable_token_indices, dict):
            return next((tuple(ids) for end, ids in listed.items() if module.endswith(end)), ())
        return tuple(listed)

    def pattern_key(self, module: str) -> str:
        """Patterns are matched against a module's name, but for a router against its weight's."""
        return f"{module}.weight" if f".{module}.weight".endswith(self._endings) else module

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        return tuple(f".{each}" for each in self.target_parameters)

    def ranks_and_scales(
        self, modules: Iterable[str], check_wanted: Callable[[], None]
    ) -> dict[str, tuple[int, float]]:
        """`modules` are named as in the model that was trained, since the patterns are too."""
        ranks = dict.fromkeys(modules, self.r)
        alphas = dict.fromkeys(ranks, self.lora_alpha)
        _apply(self.rank_pattern, ranks, check_wanted)
        _apply(self.alpha_pattern, alphas, check_wanted)
        return {
            module: (rank, alphas[module] / (math.sqrt(rank) if self.use_rslora else rank))
            for module, rank in ranks.items()
        }


def read_config(content: bytes) -> LoraConfig:
    try:
        # A null stands for the default, but a scale that was guessed would change every answer.
        listed = json.loads(content).items()
        given = {key: value for key, value in listed if value is not None or key == "lora_alpha"}
    except (ValueError, AttributeError, RecursionError) as error:
        cause = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        raise LoraError(f"has an {CONFIG} that is not a JSON object{cause}.") from None
    if given.get("peft_type") == "TRAINABLE_TOKENS":  # It is LoRA's option of that name, alone.
        given |= {"peft_type": "LORA", "trainable_token_indices": given.get("token_indices")}
    _refuse_variants(given)
    try:
        return LoraConfig.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise LoraError(
            f"has a bad value for {fault['loc'][0]} in its {CONFIG}. {fault['msg']}."
        ) from None


def quoted(text: object) -> str:
    """Makes a name from a file short and printable, for a message."""
    return ascii(str(text)[:200])


def _refuse_variants(given: dict[str, Any]) -> None:
    if (kind := given.get("peft_type")) is None:
        raise LoraError(f"has no peft_type in its {CONFIG}. Only PEFT's format is read.")
    if str(kind).upper() != "LORA":
        raise LoraError(f"has the peft_type {quoted(kind)}, and only LORA is supported. {MERGE}")
    if (task := given.get("task_type") or "CAUSAL_LM") != "CAUSAL_LM":
        raise LoraError(f"has the task_type {quoted(task)}, and only CAUSAL_LM generates text.")
    for key, meaning in _UNSUPPORTED.items():
        if value := given.get(key):
            listed = f": {quoted(', '.join(map(str, value)))}" if isinstance(value, list) else ""
            raise LoraError(f"sets {key} ({meaning}{listed}), which is not supported. {MERGE}")
    if _CHANGES_THE_BASE.match(start := str(given.get("init_lora_weights"))):
        raise LoraError(
            f"has init_lora_weights {quoted(start)}, which changes the base model's weights too. "
            f"Save it with peft's `path_initial_model_for_weight_conversion`. Or: {MERGE}"
        )


def _apply(
    patterns: dict[str, Any], values: dict[str, Any], check_wanted: Callable[[], None]
) -> None:
    """As in peft, a pattern matches a name's end from a dot on, and the first that does wins."""
    deadline = time.thread_time() + _MAX_PATTERN_SECONDS
    for pattern, value in reversed(patterns.items()):
        check_wanted()
        if len(pattern) > _MAX_PATTERN_CHARS or time.thread_time() > deadline:
            raise LoraError(
                f"has patterns in its {CONFIG} that are too long or too slow to match. "
                "List the modules by name."
            )
        try:
            # Rust's engine takes linear time, whatever pattern a caller's adapter brings.
            matcher = SchemaValidator(core_schema.str_schema(pattern=rf"^(.*\.)?({pattern})$"))
        except (SchemaError, ValueError):
            raise LoraError(
                f"has the pattern {quoted(pattern)} in its {CONFIG}, which is not a regular "
                "expression, or looks around. List the modules by name."
            ) from None
        values |= {module: value for module in values if matcher.isinstance_python(module)}
