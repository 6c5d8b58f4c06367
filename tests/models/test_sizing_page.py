"""The table in docs/sizing.md follows from the models' configs."""

from pathlib import Path

import pytest

from tokenmill.models.architecture import read_architecture

PAGE = Path(__file__).parents[2] / "docs" / "sizing.md"

KEYS = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
KEYS += ("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings")
MODELS = {
    "SmolLM2 360M": ("llama", 49152, 960, 2560, 32, 15, 5, 64, True),
    "Llama 3.1 8B": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
    "Gemma 3 27B": ("gemma3_text", 262208, 5376, 21504, 62, 32, 16, 128, True),
    "Qwen3 32B": ("qwen3", 151936, 5120, 25600, 64, 64, 8, 128, False),
    "Llama 3.1 70B": ("llama", 128256, 8192, 28672, 80, 64, 8, 128, False),
}


def table_row(name):
    model = read_architecture(dict(zip(KEYS, MODELS[name], strict=True)))
    per_token = 2 * model.sizes.cached_per_token
    sizes = [2 * model.num_weights, model.num_weights, 4096 * per_token, 32768 * per_token]
    cells = [name, *(f"{size / 1e9:.1f}" for size in sizes), f"{per_token / 1e3:.0f}"]
    return f"| {' | '.join(cells)} |"


@pytest.mark.parametrize("name", MODELS)
def test_a_row_of_the_table(name):
    assert table_row(name) in PAGE.read_text().splitlines()
