"""What sentence-transformers' files say about making one vector, or one score, of a text."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenmill.errors import SetupError
from tokenmill.models.config import Config, positive
from tokenmill.models.families import ENCODERS
from tokenmill.weights.side_files import DOWNLOAD_AGAIN, read_json, read_json_list

Task = Literal["embed", "rerank"]

MODULES = "modules.json"
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""By the older keys, in the order in which several are joined."""
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh")
_UNFOLLOWED = (
    "query_length",
    "document_length",
    "query_expansion",
    "processing_kwargs",
    "tokenizer_name_or_path",
)
_SAFE_ARGUMENTS = {
    "attn_implementation",
    "dtype",
    "model_max_length",
    "padding_side",
    "torch_dtype",
    "trust_remote_code",
}
"""What the Transformer module may pass to transformers: it is followed, or changes no token."""


@dataclass(frozen=True, slots=True)
class DenseModule:
    folder: Path
    shape: tuple[int, int]
    has_bias: bool
    activation: str


@dataclass(frozen=True, slots=True)
class Recipe:
    task: Task
    modes: tuple[str, ...] = ("mean",)
    """An embedder's. A reranker's family knows how it pools."""
    includes_prompt: bool = True
    dense_modules: tuple[DenseModule, ...] = ()
    normalizes: bool = False
    dimensions: int | None = None
    """How many of a vector's first numbers are kept, after normalizing, unless a request says."""
    activation: str = "Identity"
    """Of a reranker's score."""
    max_tokens: int | None = None
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""

    @property
    def purpose(self) -> str:
        return "embeds texts" if self.task == "embed" else "ranks texts for a query"


def is_pooling(path: Path, config: Config) -> bool:
    """Whether the model embeds or reranks, and does not generate."""
    is_encoder = config.get("model_type") in ENCODERS and not config.get("is_decoder")
    return is_encoder or any(kind == "Pooling" for kind, _ in _modules(path))


def read_recipe(folder: Path, config: Config) -> Recipe:
    """With none of those files, it is their default: the mean, or a classifier's sigmoid."""
    try:
        general = _optional(folder / "config_sentence_transformers.json")
        own = _transformer_config(folder)
        limit = _optional(folder / "tokenizer_config.json").get("model_max_length")
        prompts = {name: str(text or "") for name, text in (general.get("prompts") or {}).items()}
        default, dimensions = general.get("default_prompt_name"), general.get("truncate_dim")
        limit = own.get("model_max_length") or own.get("max_seq_length") or limit
        return Recipe(
            **_head(folder, config, general),
            dimensions=dimensions and positive("truncate_dim", dimensions),
            max_tokens=limit and positive("max_seq_length", int(limit)),
            lowercases=bool(own.get("do_lower_case")),
            prompts=prompts,
            default_prompt=prompts[default] if default else "",
        )
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise SetupError(
            f"The sentence-transformers files in {folder} do not describe a working model "
            f"({type(error).__name__}: {error}). Correct them, or download the model again."
        ) from error


def _transformer_config(folder: Path) -> dict[str, Any]:
    """With its arguments for transformers at the top. Early versions named the file by family."""
    paths = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    config: dict[str, Any] = next(filter(None, map(_optional, paths)), {})
    groups = (each or {} for key, each in config.items() if key.endswith(("_args", "_kwargs")))
    arguments = {name: value for group in groups for name, value in group.items()}
    others = [*filter(config.get, _UNFOLLOWED), *sorted(arguments.keys() - _SAFE_ARGUMENTS)]
    if "message" in (config.get("modality_config") or ()):
        others.append("the modality message, which puts texts into a chat template")
    if others:
        raise SetupError(
            f"The sentence-transformers files in {folder} set {others[0]}. Tokenmill does not "
            "follow that, so its results would differ. Take it out to serve the model without it."
        )
    return config | arguments


def _head(folder: Path, config: Config, general: Config) -> dict[str, Any]:
    modules = _modules(folder)
    kinds = [kind for kind, _ in modules]
    if "Pooling" not in kinds and set(kinds) <= {"Transformer"}:
        return _by_class(config, general)
    dense = [place for kind, place in modules if kind == "Dense"]
    normalizes = kinds[-1] == "Normalize"
    expected = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]
    if kinds != expected or modules[0][1] != folder or general.get("model_type") == "CrossEncoder":
        raise SetupError(
            f"The model's {MODULES} lists {', '.join(kinds)}. Tokenmill serves embedders of a "
            "Transformer in the model's own folder, Pooling, any Dense, and then Normalize."
        )
    pooling = _module_config(modules[1][1])
    stated = pooling.get("pooling_mode") or [m for key, m in _MODES.items() if pooling.get(key)]
    modes = (stated,) if isinstance(stated, str) else tuple(stated) or ("mean",)
    if unknown := set(modes) - set(_MODES.values()):
        raise ValueError(f"there is no pooling mode {min(unknown)}")
    return {
        "task": "embed",
        "modes": modes,
        "includes_prompt": pooling.get("include_prompt", True),
        "dense_modules": tuple(map(_dense_module, dense)),
        "normalizes": normalizes,
    }


def _by_class(config: Config, general: Config) -> dict[str, Any]:
    name = (config.get("architectures") or [""])[0]
    if name.endswith(("ForTokenClassification", "ForQuestionAnswering")):
        raise SetupError(f"The model is a {name}, which neither embeds, reranks nor generates.")
    if not name.endswith("ForSequenceClassification"):
        return {"task": "embed"}
    if (count := len(config.get("id2label") or range(config.get("num_labels", 2)))) != 1:
        raise SetupError(f"The model is a classifier of {count} labels, and a reranker has one.")
    activation = (
        general.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return {"task": "rerank", "activation": _activation(activation or "Sigmoid")}


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """The name of each one's class, and its folder."""
    if not (path := folder / MODULES).is_file():
        return []
    return [
        (str(each.get("type")).rpartition(".")[2], folder / str(each.get("path") or ""))
        for each in read_json_list(path)
    ]


def _dense_module(folder: Path) -> DenseModule:
    config = _module_config(folder)
    if config.get("use_residual"):
        raise SetupError(f"The Dense module in {folder} has a residual, which is not supported.")
    shape = config["out_features"], config["in_features"]
    activation = _activation(config.get("activation_function", "Tanh"))
    return DenseModule(folder, shape, config.get("bias", True), activation)


def _activation(class_path: str) -> str:
    if (name := class_path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise SetupError(
            f"The model's head has the activation {name}. Tokenmill has {', '.join(_ACTIVATIONS)}."
        )
    return name


def _module_config(folder: Path) -> dict[str, Any]:
    if not (path := folder / "config.json").is_file():
        raise SetupError(f"{path} is missing, though {MODULES} lists it. {DOWNLOAD_AGAIN}")
    return read_json(path)


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
