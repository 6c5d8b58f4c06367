"""The recipe in docs/architecture.md: its example adds a family with a new block, in one file."""

import re
from pathlib import Path

import pytest
from torch.nn.functional import linear, silu

from tests.models.checkpoints import FLOAT32_ROUNDING, edit_config, edit_tensors, load
from tests.models.ranks import TOKEN_IDS, on_ranks, scores_of
from tests.support.probes import randn
from tests.support.scoring import oracle_score
from tests.support.tiny_models import load_oracle, save_tiny_model
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.errors import SetupError
from tokenmill.models.architecture import read_architecture
from tokenmill.models.checkpoint import open_checkpoint, read_config
from tokenmill.models.families import FAMILIES
from tokenmill.models.loader import ModelOptions, load_model
from tokenmill.models.tuned import load_tuned

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
SIZE = 19


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A checkpoint of the page's family, and a Llama with the block hooked in."""
    (source,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(source, module := {})
    monkeypatch.setitem(FAMILIES, "toy", module["Toy"])

    oracle, added = load_oracle(save_tiny_model(tmp_path)), {}
    for index, layer in enumerate(oracle.model.layers):
        down, up = randn(SIZE, 72, seed=index) / 8, randn(72, SIZE, seed=index) / 4
        at = f"model.layers.{index}.bottleneck."
        added |= {at + "down.weight": down, at + "up.weight": up}
        layer.mlp.register_forward_hook(
            lambda _, x, y, down=down, up=up: y + linear(silu(linear(x[0], down)), up)
        )
    edit_tensors(tmp_path, lambda tensors: tensors | added)
    edit_config(tmp_path, model_type="toy", bottleneck_size=SIZE)
    return tmp_path, oracle


@pytest.mark.parametrize(("backend", "allowed"), [("reference", FLOAT32_ROUNDING), ("cpu", 0.01)])
def test_it_gives_the_right_logprobs(toy, backend, allowed):
    folder, oracle = toy
    model = load(folder, backend)
    scores = scores_of(model)
    model.close()
    assert scores == pytest.approx(oracle_score(oracle, TOKEN_IDS).tolist(), abs=allowed)


def test_it_splits_over_ranks(toy):
    folder, oracle = toy
    architecture = read_architecture(read_config(folder))

    def run(peers):
        checkpoint, backend = open_checkpoint(folder), ReferenceBackend()
        return scores_of(load_tuned(architecture, checkpoint, backend, ModelOptions(), peers))

    expected = oracle_score(oracle, TOKEN_IDS).tolist()
    assert on_ranks(3, run) == pytest.approx(expected, abs=FLOAT32_ROUNDING)


def test_its_block_is_counted_checked_and_open_to_adapters(toy):
    folder, oracle = toy
    config = read_config(folder)
    in_matrices = sum(each.numel() for each in oracle.parameters() if each.ndim == 2)
    assert read_architecture(config).num_weights == in_matrices + 2 * 2 * SIZE * 72
    with pytest.raises(SetupError, match="bottleneck_size is 0"):
        read_architecture(config | {"bottleneck_size": 0})
    with pytest.raises(SetupError, match="2 bottleneck channels"):
        read_architecture(config | {"bottleneck_size": 2}).check_split(3)
    info = load_model(folder, ModelOptions(BackendOptions("reference", max_loras=1))).info
    assert info.adapter_shapes["layers.1.bottleneck.up"] == (72, SIZE)
