"""Tables of tensors that are damaged or untruthful."""

import json
import random

import pytest
import safetensors.torch
import torch

from tokenmill.errors import SetupError
from tokenmill.weights.safetensors import DTYPES, list_tensors

TENSORS = {"a": torch.ones(2, 3), "b": torch.ones(0, 2), "c": torch.arange(4, dtype=torch.uint8)}
ODD_VALUES = [
    0,
    1,
    2,
    4,
    24,
    28,
    -1,
    1.5,
    2**40,
    2**63,
    10**30,
    True,
    None,
    "8",
    "F16",
    "Q",
    [],
    {},
]


def write(folder, table):
    text = json.dumps(table).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(28))
    return folder


def whole_table():
    content = safetensors.torch.save(TENSORS)
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("c", {"data_offsets": [20, 24]}),
        ("c", {"dtype": "Q", "data_offsets": [28, 24]}),
        ("b", {"shape": [0, 2**62, 2**62]}),
        ("a", {"shape": [2.5, 3]}),
    ],
)
def test_an_impossible_entry_is_refused(tmp_path, name, changes):
    table = whole_table()
    assert list_tensors(write(tmp_path, table)).keys() == TENSORS.keys()
    table[name] |= changes
    with pytest.raises(SetupError, match="is damaged"):
        list_tensors(write(tmp_path, table))


def test_a_damaged_table_gives_tensors_or_a_setup_error(tmp_path):
    chance, num_refused = random.Random(0), 0
    for _ in range(1000):
        table = whole_table()
        entry = table[chance.choice("abc")]
        key = chance.choice(sorted(entry))
        if key != "dtype" and chance.random() < 0.8:
            entry[key][chance.randrange(len(entry[key]))] = chance.choice(ODD_VALUES)
        else:
            entry[key] = chance.choice(ODD_VALUES)
        try:
            tensors = list_tensors(write(tmp_path, table))
        except SetupError:
            num_refused += 1
            continue
        assert all(t.map().shape == t.shape for t in tensors.values() if t.dtype in DTYPES)
    assert 500 < num_refused < 1000
