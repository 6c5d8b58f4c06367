"""Reads a checkpoint's tokenizer files into the pipeline that transformers would build."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from tokenmill.errors import SetupError
from tokenmill.tokenizer.kimi import read_kimi
from tokenmill.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.weights.side_files import as_plain_utf8, read_json, read_text

Settings = dict[str, Any]

_ANY_CLASS = {"PreTrainedTokenizer", "TokenizersBackend"}
_CLASSES_READ_DIRECTLY = {
    "bert": {"BertTokenizer"},
    "gemma2": {"GemmaTokenizer"},
    "gemma3": {"GemmaTokenizer"},
    "gemma3_text": {"GemmaTokenizer"},
    "gpt2": {"GPT2Tokenizer"},
    "idefics3": {"GPT2Tokenizer"},
    # transformers lacks this type, and fails on its config.
    "kimi_k2": {"TikTokenTokenizer", *_ANY_CLASS},
    "llama": {"GPT2Tokenizer", "LlamaTokenizer", *_ANY_CLASS},
    "llava": {"LlamaTokenizer", *_ANY_CLASS},
    "mistral": {"LlamaTokenizer", *_ANY_CLASS},
    "phi3": {"LlamaTokenizer", *_ANY_CLASS},
    "qwen2": {"Qwen2Tokenizer"},
    "qwen3": {"Qwen2Tokenizer"},
}
"""These classes need no `AutoTokenizer`, which adds seconds and 100 MB to a start."""

_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_OTHERS_VOCABULARIES = (128_000, 151_643)
"""The sizes of Llama 3's and Qwen's, which some models put on Mistral's layers."""

_JINJA_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
TEMPLATE_FILES = [*_JINJA_FILES.values(), "chat_template.json", "tokenizer_config.json"]

_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")


@dataclass(frozen=True, slots=True)
class TokenizerFiles:
    pipeline: tokenizers.Tokenizer
    named_tokens: dict[str, str]
    """`bos_token`, `eos_token` and the like, which chat templates use as variables."""
    configured_end_ids: list[int]
    chat_templates: dict[str, str]
    """The template named `default`, and sometimes one named `tool_use`."""
    starts_chats: bool
    """Whether a chat gets the start token even if its template writes none. In transformers,
    processors add it and text tokenizers never do."""
    truncation_side: str = "right"


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    with as_plain_utf8(folder) as plain:
        try:
            return _read_files(plain)
        except SetupError as error:
            raise SetupError(str(error).replace(str(plain), str(folder))) from error


def _read_files(folder: Path) -> TokenizerFiles:
    config = _read_json(folder / "config.json")
    settings = _read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _read_json(folder / "special_tokens_map.json")
    templates = read_chat_templates(folder)  # First, since transformers would name no file.
    try:
        direct = _read_directly(folder, config.get("model_type", ""), settings)
        pipeline, named_tokens = direct or _read_through_transformers(folder)
    except Exception as error:  # The Rust library raises plain Exceptions.
        cure = (
            "It needs code from the checkpoint, which is never run; add a tokenizer.json."
            if "auto_map" in settings
            else "The folder needs a whole tokenizer.json or tokenizer.model; download it again."
        )
        raise SetupError(f"The tokenizer in {folder} cannot be read ({error}). {cure}") from error
    _mend_mistral_regex(pipeline, config)
    pipeline.no_padding()
    side = settings.get("truncation_side") or (pipeline.truncation or {}).get("direction", "right")
    pipeline.no_truncation()
    return TokenizerFiles(
        pipeline,
        named_tokens,
        _end_ids(_read_json(folder / "generation_config.json"), config),
        templates,
        any((folder / f"{kind}_config.json").is_file() for kind in ("processor", "preprocessor")),
        side,
    )


def _mend_mistral_regex(pipeline: tokenizers.Tokenizer, config: Settings) -> None:
    """Before version 5, transformers gave Mistral's Tekken vocabulary another model's pattern.

    This is its `fix_mistral_regex`, which the direct reading would miss.
    """
    size, steps = pipeline.get_vocab_size(with_added_tokens=False), pipeline.pre_tokenizer
    if (
        config.get("model_type") in _MISTRAL_TYPES
        and str(config.get("transformers_version") or "4.").startswith("4.")
        and size > 100_000
        and size not in _OTHERS_VOCABULARIES
        and isinstance(steps, pre_tokenizers.Sequence)
        and isinstance(steps[0], pre_tokenizers.Split)
    ):
        (pattern,) = PRE_TOKENIZERS["tekken"].patterns
        steps[0] = pre_tokenizers.Split(Regex(pattern), "isolated")


def _read_json(path: Path) -> Settings:
    return read_json(path) if path.is_file() else {}


def _read_directly(
    folder: Path, model_type: str, settings: Settings
) -> tuple[tokenizers.Tokenizer, dict[str, str]] | None:
    """Gives the pipeline and its named tokens, or None unless the files say everything."""
    if kimi := read_kimi(folder, settings):
        return kimi, _named_tokens(settings)
    default_class = "GPT2Tokenizer" if model_type == "gpt2" else ""
    class_name = (settings.get("tokenizer_class") or default_class).removesuffix("Fast")
    path = folder / "tokenizer.json"
    if class_name not in _CLASSES_READ_DIRECTLY.get(model_type, ()) or not path.is_file():
        return None
    pipeline = tokenizers.Tokenizer.from_file(str(path))
    named_tokens = _named_tokens((_GPT2_TOKENS if class_name == "GPT2Tokenizer" else {}) | settings)
    end = "sep_token" if class_name == "BertTokenizer" else "eos_token"
    if end not in named_tokens or not _holds_all(pipeline, settings, named_tokens):
        return None

    # These classes split text their own way, whatever the file says.
    is_byte_level = isinstance(pipeline.decoder, tokenizers.decoders.ByteLevel)
    if class_name == "BertTokenizer":
        pipeline.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    elif class_name == "GPT2Tokenizer":
        pipeline.normalizer = None
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    elif class_name == "LlamaTokenizer" and model_type == "llama" and not is_byte_level:
        scheme = "always" if settings.get("legacy") else "first"
        if settings.get("add_prefix_space") is False:
            scheme = "never"
        pipeline.normalizer = None
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return pipeline, named_tokens


def _named_tokens(settings: Settings) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    return {
        name: _spelling(token)
        for name, token in (settings | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _spelling(token: str | Settings) -> str:
    return token if isinstance(token, str) else token["content"]


def _holds_all(pipeline: tokenizers.Tokenizer, settings: Settings, named: dict[str, str]) -> bool:
    """Whether the pipeline has every token that the settings declare, as they declare it."""
    added = pipeline.get_added_tokens_decoder()
    for token_id, declared in settings.get("added_tokens_decoder", {}).items():
        token = added.get(int(token_id))
        if any(getattr(token, key, None) != value for key, value in declared.items()):
            return False
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    spellings = {*named.values(), *map(_spelling, listed if isinstance(listed, list) else ())}
    return spellings <= {token.content for token in added.values()}


def _read_through_transformers(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(
        folder,
        trust_remote_code=False,
        local_files_only=True,
        mistral_format=False,
        fix_mistral_regex=False,
    )
    pipeline = getattr(loaded, "backend_tokenizer", None)
    if pipeline is None:
        raise ValueError(f"{type(loaded).__name__} does not run on the tokenizers library")
    # With no files at all, transformers makes a tokenizer of nothing but special tokens.
    if pipeline.get_vocab_size() <= len(pipeline.get_added_tokens_decoder()):
        raise ValueError("it has no vocabulary")
    named_tokens = _named_tokens(loaded.special_tokens_map)
    if "bos_token" not in named_tokens and (folder / "tekken.json").is_file():
        # Mistral's own library starts every text with <s>, which that file does not say.
        named_tokens |= {"bos_token": "<s>", "eos_token": "</s>"}
        start = [("<s>", pipeline.token_to_id("<s>"))]
        pipeline.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return pipeline, named_tokens


def _end_ids(generation_config: Settings, config: Settings) -> list[int]:
    """As in transformers, the model's config counts only where the generation config is silent."""
    for source in (generation_config, config, config.get("text_config") or {}):
        if (ids := source.get("eos_token_id")) is not None:
            listed = ids if isinstance(ids, list) else [ids]
            if all(type(each) is int for each in listed):
                return listed
            raise SetupError(f"The model's eos_token_id is {ids!r}. Give a whole number or a list.")
    return []


def read_template(path: Path) -> str:
    if not (template := read_text(path)).strip():
        raise SetupError(f"{path} is empty. Put a chat template in it.")
    return template


def read_chat_templates(folder: Path) -> dict[str, str]:
    """Gives a folder's templates by name. Raises `SetupError`."""
    settings = _read_json(folder / "chat_template.json") or _read_json(
        folder / "tokenizer_config.json"
    )
    inline = settings.get("chat_template") or {}
    try:
        if isinstance(inline, list):
            inline = {entry["name"]: entry["template"] for entry in inline}
        inline = {"default": inline} if isinstance(inline, str) else inline
        "".join(inline.values())  # Fails unless each is a text.
    except (LookupError, TypeError, AttributeError):
        raise SetupError(f"The chat_template of the tokenizer in {folder} is no text.") from None
    paths = {name: folder / file for name, file in _JINJA_FILES.items()}
    return {name: read_template(path) for name, path in paths.items() if path.is_file()} or inline
