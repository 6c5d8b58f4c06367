"""Tiny embedders and rerankers with random weights, and what transformers makes of them."""

import json
import string

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.tiny_models import randomize
from tokenmill.models.protocol import Text

_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
_WORDS = [*_SPECIAL, *string.ascii_letters, *(f"##{each}" for each in string.ascii_lowercase)]
_SIZES = {
    "vocab_size": len(_WORDS),
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 640,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_DECODER = {"num_key_value_heads": 1}
ENCODERS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {},
    "modernbert": {"local_attention": 12, "cls_token_id": 0, "sep_token_id": 2},
}
DECODERS = {
    "qwen3": _DECODER | {"head_dim": 32},
    "qwen2": _DECODER,
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 20},
}


def save_tiny_embedder(folder, name="bert", pooling="mean", files=None, **changes):
    """It normalizes. `files` are further JSON files, or those that it has with other content."""
    _save(folder, transformers.AutoModel, name, changes)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    usual = {
        "modules.json": modules(kinds),
        "1_Pooling/config.json": {"pooling_mode": pooling},
    }
    for file, content in (usual | (files or {})).items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    return folder


def save_tiny_reranker(folder, name="bert", **changes):
    kind = transformers.AutoModelForSequenceClassification
    return _save(folder, kind, name, {"num_labels": 1} | changes)


def modules(kinds):
    return [{"path": at, "type": f"sentence_transformers.models.{e}"} for at, e in kinds.items()]


def _save(folder, kind, name, changes):
    config = transformers.AutoConfig.for_model(
        name, **_SIZES | (ENCODERS | DECODERS)[name] | changes
    )
    randomize(kind.from_config(config), 0).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(_WORDS)}
    pipeline = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    pipeline.normalizer = normalizers.NFC()
    pipeline.pre_tokenizer = pre_tokenizers.Whitespace()
    pipeline.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=pipeline, cls_token="[CLS]", sep_token="[SEP]", pad_token="[PAD]"
    ).save_pretrained(folder)
    return folder


def random_texts(*lengths, seed=0):
    """Of any tokens, the padding token too. The second type begins a third of the way in."""
    random = np.random.default_rng(seed)
    return [Text(random.integers(len(_WORDS), size=n, dtype=np.int32), n // 3) for n in lengths]


@torch.no_grad()
def oracle_outputs(folder, texts, kind=transformers.AutoModel):
    """Each text's hidden states, or else its logits."""
    model = kind.from_pretrained(folder, attn_implementation="eager").eval()
    for text in texts:
        ids = torch.tensor(text.token_ids[None], dtype=torch.long)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = (torch.arange(ids.numel())[None] >= text.second_start).long()
        yield model(**inputs)[0][0].numpy()


def relative_errors(actual, expected):
    expected = np.asarray(expected)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
