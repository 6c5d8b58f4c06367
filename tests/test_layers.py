"""Imports point one way, and the engine runs where Cog and pydantic are not installed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "tokenmill"
LAYERS = ["serving", "intake", "output", "engine", "models", "backends", "errors"]
SERVER_ONLY = {"cog", "coglet", "llguidance", "prometheus_client", "pydantic", "rich", "typer"}


def imports_of(layer):
    files = list((PACKAGE / layer).rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:-1])
def test_a_layer_imports_none_above_it(layer):
    used = {name[1] for name in imports_of(layer) if name[0] == "tokenmill"}
    assert used <= set(LAYERS[LAYERS.index(layer) :])


@pytest.mark.parametrize("layer", ["engine", "models", "backends"])
def test_the_engine_and_below_need_no_server_library(layer):
    assert not {name[0] for name in imports_of(layer)} & SERVER_ONLY


def test_the_engine_imports_no_torch():
    code = "import sys, tokenmill.engine.engine; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
