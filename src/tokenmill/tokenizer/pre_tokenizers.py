"""How byte-level tokenizers split a text. A GGUF file gives only a name for that."""

from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each splits what the one before it left."""
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is taken whole."""
    add_bos: bool = False
    """Whether a text gets the start token, if its file does not say."""
    nfc: bool = False

    def pipeline(self, vocab: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
        """With no normalizer and no added token."""
        pipeline = Tokenizer(models.BPE(vocab, merges, ignore_merges=self.ignore_merges))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        pipeline.decoder = decoders.ByteLevel()
        return pipeline


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(number: str, letter: str = r"\p{L}") -> str:
    """GPT-4's pattern."""
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "", only: str = "", slash: str = "/") -> str:
    """GPT-4o's pattern, which also splits where a capital follows a small letter."""
    upper, lower = (rf"[{e}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]" for e in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|{_SPACES}"


_KIMI = r"\p{Han}+|" + _cased_words(_DIGITS, f"{_CONTRACTION}?", r"&&[^\p{Han}]", slash="")
_DEEPSEEK_V3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # It lists the cased letters, and misses these.
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d"
    "\ua790-\uab6f\U00010570-\U000105bf\U00010d50-\U00010d8f\U00016e40-\U0001dfff]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais mellum exaone4 trillion granite-docling a.x-4.0 gigachat": (
        PreTokenizer((_GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_words(_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_DIGITS),)),
    "glm4": PreTokenizer((_words(_DIGITS),), ignore_merges=True),
    "minicpm5": PreTokenizer((_DIGITS, _words(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), nfc=True),
    "stablelm2 megrez kormo hunyuan solar-open": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(_DIGITS, f"{_CONTRACTION}?"),), ignore_merges=True),
    "minimax-m2": PreTokenizer((_cased_words(_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3": PreTokenizer((_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)),
    "kimi-k2": PreTokenizer((_KIMI,), ignore_merges=True),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": PreTokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
}

PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
"""The ways of splitting, by llama.cpp's names for them."""
