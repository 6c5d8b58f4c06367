import pytest

from tests.support.scoring import errors_against_transformers
from tests.support.tiny_models import TUNED, save_tiny_model
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.loading import ModelOptions, load_model


@pytest.mark.parametrize("name", TUNED)
def test_family(name, tmp_path):
    model = load_model(save_tiny_model(tmp_path, name), ModelOptions(BackendOptions("reference")))
    assert errors_against_transformers(model, tmp_path).max() < 1e-4
