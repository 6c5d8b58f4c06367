"""The pages of the manual, and the examples on them."""

import json
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [README, *sorted(DOCS.glob("*.md"))]


def parsed(page):
    """`page` is a name in docs/, or a whole path."""
    return MarkdownIt().enable("table").parse((DOCS / page).read_text("utf-8"))


def code_blocks(page, language):
    return [each.content for each in parsed(page) if (each.type, each.info) == ("fence", language)]


def doc_examples(page):
    """The inputs of each request on the page, in order: the blocks that are {"input": {...}}."""
    blocks = map(json.loads, code_blocks(page, "json"))
    return [block["input"] for block in blocks if isinstance(block, dict) and "input" in block]


def shell_examples(page, program):
    """Each call of `program` in a shell block, as its environment variables and its arguments."""
    for line in "".join(code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        words, variables = shlex.split(line, comments=True), {}
        while words and "=" in words[0]:
            name, _, variables[name] = words.pop(0).partition("=")
        if words and Path(words[0]).name == program:
            yield variables, words[1:]
