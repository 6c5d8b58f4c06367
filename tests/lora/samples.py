"""A made-up model's projections, and adapters for it."""

import pytest

from tests.support.adapters import random_factors, write_adapter
from tokenmill.errors import RequestError

Q, V = "layers.0.self_attn.q_proj", "layers.1.self_attn.v_proj"
SHAPES = {Q: (12, 10), V: (6, 10)}
PREFIX = "base_model.model.model."
NBYTES = 4 * 4 * (12 + 10 + 6 + 10)


def save(folder, seed=0, **config):
    return write_adapter(folder, random_factors(SHAPES, seed=seed), **config)


def refusal(loras, name, code):
    with pytest.raises(RequestError) as raised:
        loras.get(name)
    assert raised.value.code == code, raised.value
    return raised.value.detail
