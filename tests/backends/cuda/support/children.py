"""Runs tests in a child process under Triton's interpreter, and reports each as one of ours.

The child loads this module as a plugin, and sends each phase's outcome through a pipe.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

ROOT = Path(__file__).parents[4]
_WANTED, _PIPE = "INTERPRETED_TESTS", "INTERPRETED_OUTCOMES"


def bare_environment(folder):
    """For a child that must do without what a machine that is rented for its card lacks."""
    for name in ("cog", "pydantic", "llguidance"):
        Path(folder, f"{name}.py").write_text("raise ModuleNotFoundError(__name__)")
    paths = os.pathsep.join([str(folder), str(ROOT / "src")])
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return own | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}


class InterpretedTest(pytest.Item):
    """Takes the place of a test, with its name and marks."""

    @classmethod
    def in_place_of(cls, test, interpreter):
        item = cls.from_parent(test.parent, name=test.name)
        item.own_markers, item.interpreter = test.own_markers, interpreter
        # pytest-xdist may add to a node's id later.
        item.test_id = test.nodeid
        return item

    def runtest(self):
        for outcome, text in self.interpreter.outcomes_of(self):
            if outcome == "failed":
                pytest.fail(text, pytrace=False)
            if outcome == "skipped":
                pytest.skip(text)

    def reportinfo(self):
        return self.path, 0, self.name


class Interpreter:
    """One child runs all of a session's tests. If it dies, the next test starts another."""

    def __init__(self):
        self._child = None
        self._outcomes = {}

    def outcomes_of(self, item):
        if self._child is None:
            later = item.session.items[item.session.items.index(item) :]
            self._start([each for each in later if isinstance(each, InterpretedTest)], item.config)
        while "teardown" not in self._outcomes.get(item.test_id, {}):
            if not (line := self._pipe.readline()):
                reason = f"The child ended with {self._child.wait()}.\n{self._log.read_text()}"
                self.close()
                return [("failed", reason)]
            test_id, phase, *outcome = json.loads(line)
            self._outcomes.setdefault(test_id, {})[phase] = outcome
        return self._outcomes.pop(item.test_id).values()

    def close(self):
        if self._child:
            self._child.kill()
            self._child.wait()
            self._pipe.close()
            self._folder.cleanup()
            self._child = None

    def _start(self, items, config):
        self._folder = TemporaryDirectory()
        folder, (ours, theirs) = Path(self._folder.name), os.pipe()
        (folder / "wanted").write_text(json.dumps([item.test_id for item in items]))
        variables = {"TRITON_INTERPRET": "1", _WANTED: str(folder / "wanted"), _PIPE: str(theirs)}
        options = ["-q", "-p", __name__, "-p", "no:cacheprovider", f"--basetemp={folder / 'tmp'}"]
        options.append(f"--rootdir={config.rootpath}")
        if (timeout := config.getoption("timeout")) is not None:
            options.append(f"--timeout={timeout}")
        self._log, self._pipe = folder / "log", os.fdopen(ours)
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "pytest", *options, *dict.fromkeys(e.path for e in items)],
                cwd=ROOT,
                env=bare_environment(folder) | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs],
            )
        os.close(theirs)


def pytest_collection_modifyitems(items):
    wanted = set(json.loads(Path(os.environ[_WANTED]).read_text()))
    items[:] = [item for item in items if item.nodeid in wanted]


def pytest_runtest_logreport(report):
    line = json.dumps([report.nodeid, report.when, report.outcome, report.longreprtext])
    with open(int(os.environ[_PIPE]), "w", closefd=False) as pipe:
        print(line, file=pipe)
