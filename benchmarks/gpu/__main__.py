"""Runs the GPU tests, then times Tokenmill beside vLLM and transformers on random weights.

Needs torch, triton, transformers and pytest: no network, no Cog and no installed Tokenmill.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.plan import FULL, TOY
from benchmarks.gpu.report import Report

_ROOT = Path(__file__).resolve().parents[2]
_TESTS = _ROOT / "tests" / "backends" / "cuda" / "on_device"
_SECONDS = {"tests": 600, "tokenmill": 800, "vllm": 360, "oracle and transformers": 600}
"""After which a part is stopped. vLLM has as long for each model."""


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--toy", action="store_true", help="on the CPU, to try the command itself")
    parser.add_argument("--json", type=Path, help="also keep every measurement in this file")
    parser.add_argument(
        "--skip",
        nargs="+",
        default=[],
        choices=["tests", "vllm", "transformers"],
        metavar="PART",
        help="leave out any of: %(choices)s",
    )
    parser.add_argument(
        "--vllm-python",
        default=sys.executable if find_spec("vllm") else None,
        help="the Python of an environment that has vLLM, if this one has not",
    )
    arguments = parser.parse_args()
    started = time.monotonic()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(_ROOT / "src"), *_inherited_paths()]),
        "TRITON_INTERPRET": "1" if arguments.toy else "0",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # The worker has used CUDA before vLLM starts its engine's process.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if arguments.toy:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif not _has_gpu():
        print("torch sees no GPU. --toy tries the command on the CPU.", file=sys.stderr)
        return 2

    def run(part: str, commands: list[list[str]], python: str = sys.executable) -> bool:
        if part in arguments.skip:
            return True
        print(f"[{time.monotonic() - started:3.0f} s] {part}", flush=True)
        children = [
            subprocess.Popen(
                [python, "-m", *command], cwd=_ROOT, env=environment, start_new_session=True
            )
            for command in commands
        ]
        try:
            deadline = time.monotonic() + _SECONDS[part]
            return {child.wait(deadline - time.monotonic()) for child in children} == {0}
        except subprocess.TimeoutExpired:
            print(f"Stopped '{part}' at its time limit.", flush=True)
            return False
        finally:
            for child in children:
                with suppress(ProcessLookupError):
                    os.killpg(
                        child.pid, signal.SIGKILL
                    )  # With vLLM's engine, which holds the card.
                child.wait()

    # Most of the tests' time is compiling, so each file gets a process.
    pytest = ["pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    if arguments.toy:
        tests = [[*pytest, str(_TESTS / "test_layers.py"), "-k", "residual"]]
    else:
        tests = [[*pytest, str(file), "-m", "gpu"] for file in sorted(_TESTS.glob("test_*.py"))]
    have_passed = run("tests", tests)

    plan = TOY if arguments.toy else FULL
    with tempfile.NamedTemporaryFile("r") as file:
        worker = ["benchmarks.gpu.worker", file.name, "toy" if arguments.toy else "full"]
        run("tokenmill", [[*worker, "tokenmill"]])
        if arguments.vllm_python and not arguments.toy:
            for shape in plan.shapes:
                run("vllm", [[*worker, "vllm", shape.name]], arguments.vllm_python)
        parts = "oracle" if "transformers" in arguments.skip else "oracle,transformers"
        run("oracle and transformers", [[*worker, parts]])
        records = [json.loads(line) for line in file]
    if arguments.json:
        arguments.json.write_text(json.dumps(records, indent=1))
    report = Report(plan, records)
    print(f"\n{report}")
    if "tests" not in arguments.skip:
        print(f"The tests {'passed' if have_passed else 'FAILED'}.")
    print(f"All this took {time.monotonic() - started:.0f} s.")
    return 0 if have_passed and report.is_sound else 1


def _inherited_paths() -> list[str]:
    return [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


if __name__ == "__main__":
    sys.exit(main())
