"""Weights keep their format when they are sliced and joined, and one model may mix formats."""

import pytest
import torch

from tests.support.scoring import score
from tests.support.tiny_models import TUNED, random_tokens
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.selection import open_backend
from tokenmill.models.loader import build_model
from tokenmill.weights.weight import Weight, join_runs


def test_slices_copy_nothing_and_join_back_into_the_whole():
    whole = Weight(torch.arange(24.0).view(4, 6), "int8")
    top, bottom = whole.rows(range(1)), whole.rows(range(1, 4))
    corner = bottom.columns(range(4, 6)).transposed()
    assert corner.values.tolist() == [[10, 16, 22], [11, 17, 23]]
    assert corner.values.data_ptr() == whole.values[1, 4].data_ptr()
    (joined,) = join_runs([top, bottom])
    assert torch.equal(joined.values, whole.values)
    assert corner.format == joined.format == "int8"


def test_one_matmul_does_not_mix_formats():
    parts = [Weight(torch.ones(1, 2)), Weight(torch.ones(1, 2), "int8")]
    assert [run.format for run in join_runs(parts)] == ["float", "int8"]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_model_mixes_formats_by_layer(backend):
    def run(in_int8):
        generator = torch.Generator().manual_seed(0)

        def make_weight(name, shape):
            values = torch.randn(shape, generator=generator)
            values = values * shape[1] ** -0.5 if len(shape) == 2 else 1 + values / 5
            return Weight(values, "int8" if name.startswith(in_int8) else "float")

        model = build_model(TUNED["llama"], make_weight, open_backend(BackendOptions(backend)))
        model.open_cache(3)
        logprobs = score(model, random_tokens(40))
        model.close()
        return logprobs, model.formats

    (exact, _), (mixed, formats), (rounded, _) = map(run, ["nothing", "layers.1.mlp", ""])
    assert formats == {"float", "int8"}
    assert 0 < (mixed - exact).abs().mean() < (rounded - exact).abs().mean() < 0.05
