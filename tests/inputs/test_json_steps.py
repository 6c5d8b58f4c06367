"""Long JSON text gives what `json.loads` gives."""

import json
import random

import pytest

from tokenmill.inputs.json_steps import LONG_TEXT, parse_in_steps
from tokenmill.inputs.json_values import read_json


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_no_step_ends_inside_an_escape_or_a_pair(ensure_ascii):
    draw = random.Random(0)
    texts = ["".join(draw.choices('🦩é\n"\\u/a', k=size)) for size in (0, 1, 2048, 30_000)]
    texts.append("a" * LONG_TEXT + '"')
    value = [{"🦩": text, "n": [1, -2.5e3, None, True]} for text in [*texts, "🦩" * 5000]]
    assert parse_in_steps(json.dumps(value, ensure_ascii=ensure_ascii)) == value


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ('"a', "not valid JSON"),
        ('"a\\', "not valid JSON"),
        ('"\\q"]', "not valid JSON"),
        ('"\n"]', "not valid JSON"),
        ("1] 2", "not valid JSON"),
        ("NaN]", "not finite"),
        ('"\\ud83d"]', "half of a surrogate pair"),
        pytest.param("[" * 5000, "levels deep", id="deep"),
    ],
)
def test_long_text_is_held_to_the_same_rules(end, words):
    with pytest.raises(ValueError, match=words):
        read_json(f'["{"a" * LONG_TEXT}", {end}')
