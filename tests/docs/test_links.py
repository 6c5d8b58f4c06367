"""What the pages point to exists: pages, headings, files, benchmarks and make targets."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.doc_examples import DOCS, PAGES, README, ROOT, parsed

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def inline(page):
    return [child for token in parsed(page) for child in token.children or []]


def local_links(page):
    """Each as the file that it names, and its anchor."""
    for token in inline(page):
        if target := token.attrGet("href") or token.attrGet("src"):
            url = urlsplit(target)
            if not url.scheme:
                file = (page.parent / unquote(url.path)).resolve() if url.path else page
                yield file, unquote(url.fragment)


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, seen = parsed(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


@each_page
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in local_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in local_links(README)}
    assert {page.resolve() for page in DOCS.glob("*.md")} <= linked


@pytest.fixture(scope="module")
def tree():
    folders = ("src", "tests", "benchmarks", "examples")
    paths = [*ROOT.glob("*"), *(path for each in folders for path in (ROOT / each).rglob("*"))]
    return [path.as_posix() for path in paths]


@each_page
def test_the_source_files_benchmarks_and_targets_that_a_page_names_exist(page, tree):
    spans = [token.content for token in inline(page) if token.type == "code_inline"]
    code = "\n".join([*spans, *(token.content for token in parsed(page) if token.type == "fence")])
    files = [span for span in spans if re.fullmatch(r"[\w/]+\.(py|c|h)|(src|tests)/[\w/]+", span)]
    missing = [name for name in files if not any(p.endswith(f"/{name.rstrip('/')}") for p in tree)]
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]*)", code):
        path = ROOT / module.replace(".", "/")
        if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
            missing.append(module)
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    missing += [name for name in re.findall(r"^make ([\w-]+)", code, re.M) if name not in targets]
    assert not missing
