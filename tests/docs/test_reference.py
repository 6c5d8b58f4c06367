"""The reference has every public name in the source, with the default that the source gives it."""

import json
import re
from types import SimpleNamespace

import typer

from tests.support.doc_examples import DOCS, PAGES, ROOT
from tokenmill.entrypoints.cli.main import app
from tokenmill.entrypoints.http.app import create_app
from tokenmill.entrypoints.openai.spellings import IGNORED, RENAMED
from tokenmill.errors import Code
from tokenmill.inputs.schema import Inputs
from tokenmill.runtime.settings import PREFIX, Settings


def text_of(page):
    return (DOCS / page).read_text("utf-8")


def listed_defaults(*pages):
    """From the rows whose first cell is a name, to their second cell."""
    rows = re.findall(r"^\| `(\w+)` \| (.*?) ?\|", "".join(map(text_of, pages)), re.MULTILINE)
    return {name: cell.strip("`") for name, cell in reversed(rows)}


def test_every_setting_is_listed_with_its_default(monkeypatch):
    listed = {k: v for k, v in listed_defaults("operations.md").items() if k.startswith(PREFIX)}
    assert listed.keys() == {PREFIX + name.upper() for name in Settings.model_fields}
    for variable in listed:
        monkeypatch.delenv(variable, raising=False)
    plain = {k: v for k, v in listed.items() if " " not in v and v != "none"}
    assert len(plain) > 10
    given = Settings(**{k.removeprefix(PREFIX).lower(): v for k, v in plain.items()})
    assert given.model_dump() == Settings().model_dump()


def test_no_page_names_a_setting_that_does_not_exist():
    named = {name for page in PAGES for name in re.findall(rf"{PREFIX}([A-Z_]+)", text_of(page))}
    assert named == {name.upper() for name in Settings.model_fields}


def test_every_input_is_listed_with_its_default():
    assert not [name for name in Inputs.model_fields if f"`{name}`" not in text_of("api.md")]
    listed = listed_defaults("api.md")
    for name, default in Inputs().model_dump().items():
        if name in listed and isinstance(default, int | float):
            assert json.loads(listed[name]) == default, name
        elif name in listed and isinstance(default, str):
            assert listed[name] == default, name


def test_every_error_is_listed():
    listed = re.findall(r"^\| `(E\d{4} \w+)`", text_of("errors.md"), re.MULTILINE)
    assert listed == [f"{code} {code.label}" for code in Code]


def test_every_command_is_listed_with_its_options():
    rows = dict(re.findall(r"^\| `(\w+) (.*?)` \|", text_of("serve.md"), re.MULTILINE))
    for name, command in typer.main.get_command(app).commands.items():
        own = [each for each in command.params if not each.rich_help_panel]
        options = {each.opts[0] for each in own if each.opts[0][0] == "-"}
        assert options == set(re.findall(r"\[(--?[a-z-]+)", rows[name])), name


def test_every_route_and_ignored_field_of_the_openai_api_is_listed():
    page = text_of("openai.md")
    routes = create_app(SimpleNamespace(), Settings()).routes
    served = {f"{min(route.methods)} {re.sub('{.*}', 'NAME', route.path)}" for route in routes}
    assert served == set(re.findall(r"^\| `((?:GET|POST|DELETE) .*?)`", page, re.MULTILINE))
    assert set(re.findall(r"`([\w.]+)`", re.search(r"^\| Ignored.*", page, re.M)[0])) == IGNORED
    assert not [name for name in RENAMED if f"`{name}`" not in page]


def test_every_make_target_is_listed():
    targets = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    pages = text_of("testing.md") + text_of("deploy.md")
    assert set(targets.split()) <= set(re.findall(r"\bmake ([\w-]+)", pages))
