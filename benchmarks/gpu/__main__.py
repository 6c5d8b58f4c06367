"""Runs the GPU tests, then times Tokenmill beside transformers on random weights.

Needs torch, triton, transformers and pytest: no network, no Cog and no installed Tokenmill.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.plan import FULL, TOY
from benchmarks.gpu.report import Report

_ROOT = Path(__file__).resolve().parents[2]
_TESTS = _ROOT / "tests" / "backends" / "cuda" / "on_device"
_DEADLINES = {"tests": 170, "tokenmill": 350, "peers": 470}
"""Seconds from the start. Time that one part leaves over goes to the next."""


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--toy", action="store_true", help="on the CPU, to try the command itself")
    parser.add_argument("--json", type=Path, help="also keep every measurement in this file")
    arguments = parser.parse_args()
    started = time.monotonic()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(_ROOT / "src"), *_inherited_paths()]),
        "TRITON_INTERPRET": "1" if arguments.toy else "0",
        "HF_HUB_OFFLINE": "1",
    }
    if arguments.toy:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif not _has_gpu():
        print("torch sees no GPU. --toy tries the command on the CPU.", file=sys.stderr)
        return 2

    def run(part: str, commands: list[list[str]]) -> bool:
        print(f"[{time.monotonic() - started:3.0f} s] {part}", flush=True)
        children = [
            subprocess.Popen([sys.executable, "-m", *command], cwd=_ROOT, env=environment)
            for command in commands
        ]
        try:
            deadline = started + _DEADLINES[part]
            return {child.wait(deadline - time.monotonic()) for child in children} == {0}
        except subprocess.TimeoutExpired:
            print(f"Stopped '{part}' at its time limit.", flush=True)
            return False
        finally:
            for child in children:
                child.kill()
                child.wait()

    # Most of the tests' time is compiling, so each file gets a process.
    pytest = ["pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    if arguments.toy:
        tests = [[*pytest, str(_TESTS / "test_layers.py"), "-k", "residual"]]
    else:
        tests = [[*pytest, str(file), "-m", "gpu"] for file in sorted(_TESTS.glob("test_*.py"))]
    have_passed = run("tests", tests)

    with tempfile.NamedTemporaryFile("r") as file:
        for part in ("tokenmill", "peers"):
            size = "toy" if arguments.toy else "full"
            run(part, [["benchmarks.gpu.worker", file.name, size, part]])
        records = [json.loads(line) for line in file]
    if arguments.json:
        arguments.json.write_text(json.dumps(records, indent=1))
    report = Report(TOY if arguments.toy else FULL, records)
    print(f"\n{report}\nThe tests {'passed' if have_passed else 'FAILED'}.")
    print(f"All this took {time.monotonic() - started:.0f} s.")
    return 0 if have_passed and report.is_complete else 1


def _inherited_paths() -> list[str]:
    return [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


if __name__ == "__main__":
    sys.exit(main())
