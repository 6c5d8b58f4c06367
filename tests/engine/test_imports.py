import subprocess
import sys


def test_the_engine_imports_no_torch():
    code = "import sys, tokenmill.engine.engine; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
