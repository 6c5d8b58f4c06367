"""A made-up model's projections, and adapters for it."""

import pytest

from tests.support.adapters import random_factors, write_adapter
from tokenmill.errors import RequestError
from tokenmill.lora.base import Base
from tokenmill.lora.fit import Fit
from tokenmill.lora.reader import read_adapter
from tokenmill.lora.saved import SavedAdapter

Q, V = "layers.0.self_attn.q_proj", "layers.1.self_attn.v_proj"
SHAPES = {Q: (12, 10), V: (6, 10)}
PREFIX = "base_model.model.model."
NBYTES = 4 * 4 * (12 + 10 + 6 + 10)


def save(folder, seed=0, **config):
    return write_adapter(folder, random_factors(SHAPES, seed=seed), **config)


def read(folder, max_rank=8):
    fit = Fit(SavedAdapter(folder), Base(SHAPES), max_rank)
    return read_adapter(fit.saved, fit.changes, fit.base)


def refusal(loras, name, code):
    with pytest.raises(RequestError) as raised:
        loras.get(name)
    assert raised.value.code == code, raised.value
    return raised.value.detail
