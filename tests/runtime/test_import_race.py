"""transformers replaces its own module at the end of its import. A second thread that has begun to
import it by then is left with the first module, which is empty."""

import subprocess
import sys

from tests.support.hub import model_folder
from tests.support.server import TIMEOUT, clean_environment
from tests.support.tiny_models import save_tiny_model

SET_UP_IN_THE_WORST_ORDER = """
import importlib._bootstrap as machinery, pathlib, sys, threading

main_thread_waits, importers = threading.Event(), set()
wait_for_module = machinery._lock_unlock_module

def note_waiting(name):
    if name == "transformers" and threading.current_thread() is threading.main_thread():
        main_thread_waits.set()
    wait_for_module(name)

def stall(event, arguments):
    if event != "import" or arguments[0].partition(".")[0] not in ("torch", "transformers"):
        return
    importers.add(threading.current_thread())
    is_midway = arguments[0] == "transformers.dependency_versions_check"
    if is_midway and threading.current_thread() is not threading.main_thread():
        main_thread_waits.wait(60)

machinery._lock_unlock_module = note_waiting
sys.addaudithook(stall)

from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import read_settings

Service(pathlib.Path(sys.argv[1]), read_settings()).close()
assert "transformers" in sys.modules
assert importers == {threading.main_thread()}, importers
"""


def test_set_up_imports_transformers_and_torch_on_one_thread(tmp_path):
    # Neither this model nor its tokenizer can be read without transformers.
    save_tiny_model(tmp_path, "olmoe", tokenizer_from=model_folder())
    result = subprocess.run(
        [sys.executable, "-c", SET_UP_IN_THE_WORST_ORDER, tmp_path],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert result.returncode == 0, result.stderr
