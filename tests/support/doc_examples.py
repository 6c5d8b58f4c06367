"""The requests shown in the docs: every ```json block of the form {"input": {...}}."""

import json
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"

_BLOCK = re.compile(r"^```json\n(.*?)^```", re.MULTILINE | re.DOTALL)


def doc_examples(page):
    """The inputs of each request on the page, in order."""
    blocks = map(json.loads, _BLOCK.findall((DOCS / page).read_text("utf-8")))
    return [block["input"] for block in blocks if isinstance(block, dict) and "input" in block]
