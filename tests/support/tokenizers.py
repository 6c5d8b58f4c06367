"""Small tokenizers of each kind that checkpoints come with, saved as checkpoints save them."""

import io
import json
from functools import cache

import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CORPUS = [
    "one two three four five, and so we go to the END!",
    "The quick brown fox jumps over the lazy dog. What does it mean?",
    'Reply as {"name": "weather", "arguments": {"city": "Paris", "days": 12345}} or true, false',
    "user assistant system [INST] <a> </b> café naïve",
] * 20

AWKWARD_TEXTS = [
    "Hello, world!",
    "  two spaces before, two after  ",
    "a\n\n1.  23 and\t4,567.89\r\n",
    "🦩鱻 \ufffd cafe\u0301 \x00 العربية",
    "\nends like a tag <",
]


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


@cache
def _sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=460,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def save_sentencepiece_model(folder, model_type="llama", **settings):
    """Only tokenizer.model, as Llama 2 was first published."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model())
    write_json(folder / "config.json", {"model_type": model_type})
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    defaults = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **tokens}
    write_json(folder / "tokenizer_config.json", defaults | settings)
    return folder


def save_sentencepiece(folder, model_type="llama", special=(), added=(), **settings):
    """A tokenizer.json in the form of Llama 2's and Mistral's: a normalizer adds the spaces."""
    from transformers import AutoTokenizer

    save_sentencepiece_model(folder, "llama", **settings)
    pipeline = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    pipeline.pre_tokenizer = None
    pipeline.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    pipeline.add_special_tokens(list(special))
    pipeline.add_tokens(list(added))
    pipeline.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer.model").unlink()
    write_json(folder / "config.json", {"model_type": model_type})
    return folder


def save_pipeline(folder, pipeline, model_type="llama", **settings):
    folder.mkdir(exist_ok=True)
    pipeline.save(str(folder / "tokenizer.json"))
    write_json(folder / "config.json", {"model_type": model_type})
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    write_json(folder / "tokenizer_config.json", defaults | settings)
    return folder


def byte_level_pipeline(special=(), added=()):
    pipeline = Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator(CORPUS, trainer)
    pipeline.add_special_tokens(["<|end|>", *special])
    pipeline.add_tokens(list(added))
    return pipeline


def word_piece_pipeline():
    pipeline = Tokenizer(models.WordPiece())
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    special = ["[UNK]", "<|end|>"]
    trainer = trainers.WordPieceTrainer(vocab_size=150, special_tokens=special, show_progress=False)
    pipeline.train_from_iterator(CORPUS, trainer)
    return pipeline


def unigram_pipeline():
    """Its special tokens are ordinary entries of the vocabulary too, as in T5's and XGLM's."""
    pipeline = Tokenizer(models.Unigram())
    pipeline.normalizer = normalizers.NFKC()
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace()
    pipeline.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer(
        special_tokens=["<unk>", "<|end|>"],
        unk_token="<unk>",
        initial_alphabet=["|"],
        show_progress=False,
    )
    pipeline.train_from_iterator(CORPUS, trainer)
    return pipeline
