"""Checks and times Tokenmill on a GPU, with random weights, in the order of the facts' worth.

Needs torch, triton, transformers and pytest: no network, no Cog and no installed Tokenmill. Run it
again to go on where it stopped. It exits with 1 if a job of ours failed, or 3 if some are left.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from benchmarks.gpu import figures, table
from benchmarks.gpu.plan import FULL, PEERS, ROOT, TOY, Job
from benchmarks.gpu.report import Report

_WITH_LIFELINE = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-'
"""Kills the job's whole process group once its input closes, which it does however we end."""
_SHARED_JOB_BYTES = 11 << 30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", default=["*"], help="such as check, time/8B or '*/FP8'; all by default")
    add("--list", action="store_true", help="print the selected jobs' names, and run none")
    add("--figures", type=Path, default=Path("gpu-figures.jsonl"), help="with a .log beside it")
    add("--seconds", type=float, default=540, help="stop after this long; 0 only reports")
    add("--job-seconds", type=float, default=240, help="after which a job fails")
    add("--again", action="store_true", help="also run the jobs that have already ended")
    add("--toy", action="store_true", help="on the CPU, to try the command itself")
    add(
        "--rewrite",
        nargs="?",
        const=table.TABLE,
        type=Path,
        metavar="TABLE",
        help="put what the tune jobs that passed have found into the table of choices",
    )
    add(
        "--vllm-python",
        default=sys.executable if find_spec("vllm") else None,
        help="the Python of an environment that has vLLM, if this one has not",
    )
    arguments = parser.parse_args()
    if arguments.toy and arguments.rewrite == table.TABLE:
        parser.error("The interpreter's timings mean nothing. Give --rewrite a copy of the table.")
    plan = TOY if arguments.toy else FULL
    jobs = [job for job in plan.jobs.values() if job.contender != "vLLM" or arguments.vllm_python]
    for pattern in arguments.jobs:
        if not any(_matches(job, pattern) for job in jobs):
            parser.error(f"No job is named {pattern}. --list names them all.")
    arguments.jobs = [job for job in jobs if any(_matches(job, each) for each in arguments.jobs)]
    return arguments


def _matches(job: Job, pattern: str) -> bool:
    """A timing brings the judge of its tokens along."""
    names = {job.name, job.name.replace("judge/", "time/")}
    return any(fnmatchcase(f"{name}/", f"{pattern}/*") for name in names)


def run(job: Job, arguments: argparse.Namespace, card: str, deadline: float) -> None:
    """A job that the deadline cuts short gets no status, and so starts again next time."""
    path, started = arguments.figures.absolute(), time.monotonic()
    if started >= deadline:
        return
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), os.environ.get("PYTHONPATH", ".")]),
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": "1" if arguments.toy else "0",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # The worker has used CUDA before vLLM starts its engine's process.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if arguments.toy:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    is_vllm = (job.kind, job.contender) == ("time", "vLLM")
    worker = [arguments.vllm_python if is_vllm else sys.executable, "-m", "benchmarks.gpu.worker"]
    figures.append(path, {"job": job.name, "started_on": card})
    with path.with_suffix(".log").open("a") as log:
        print(f"== {job.name}", file=log, flush=True)
        child = subprocess.Popen(
            ["sh", "-c", _WITH_LIFELINE, "sh", *worker, path, job.name, str(int(arguments.toy))],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    # Leaving closes the lifeline and waits.
    with child:
        try:
            code = child.wait(min(arguments.job_seconds, deadline - started))
            status = f"failed with exit status {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            if time.monotonic() >= deadline:
                return
            status = f"failed to end in {arguments.job_seconds:g} s"
    took = time.monotonic() - started
    figures.append(path, {"job": job.name, "status": status, "took": took})
    print(f"{job.name} {status} ({took:.0f} s)", flush=True)


def _find_card(is_toy: bool) -> tuple[str | None, int]:
    """Its name, and how many jobs that time nothing may run on it at once."""
    num_cores = len(os.sched_getaffinity(0))
    if is_toy:
        return "Triton's interpreter", num_cores
    import torch

    if not torch.cuda.is_available():
        return None, 0
    card = torch.cuda.get_device_properties(0)
    return card.name, max(1, min(num_cores // 2, card.total_memory // _SHARED_JOB_BYTES))


def main() -> int:
    arguments = parse_arguments()
    if arguments.list:
        print(*(job.name for job in arguments.jobs), sep="\n")
        return 0
    # The lifelines end the jobs, so Ctrl-C need wait for nothing.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    deadline, known = time.monotonic() + arguments.seconds, figures.read(arguments.figures)

    def status(job: Job) -> str | None:
        return figures.find(known.get(job.name, []), "status")

    if arguments.seconds > 0:
        card, at_once = _find_card(arguments.toy)
        if not card:
            print("torch sees no GPU. --toy tries the command on the CPU.", file=sys.stderr)
            return 2
        if others := {records[0]["started_on"] for records in known.values()} - {card}:
            print(f"{arguments.figures} is from {others.pop()}. Name another.", file=sys.stderr)
            return 2
        left = [job for job in arguments.jobs if arguments.again or not status(job)]
        for is_shared, jobs in groupby(left, lambda job: job.shares_the_card):
            with ThreadPoolExecutor(at_once if is_shared else 1) as pool:
                list(pool.map(lambda job: run(job, arguments, card, deadline), jobs))
        known = figures.read(arguments.figures)

    tuned = [job for job in arguments.jobs if job.kind == "tune" and status(job) == "passed"]
    if arguments.rewrite and tuned:
        records = [each for job in tuned for each in known[job.name]]
        table.rewrite(arguments.rewrite, records, records[0]["started_on"])

    print(f"\n{Report(TOY if arguments.toy else FULL, known)}")
    if left := [job.name for job in arguments.jobs if not status(job)]:
        print(f"Left for the next run: {' '.join(left)}")
    ours = [job for job in arguments.jobs if job.contender not in PEERS]
    return 1 if any(status(job) not in (None, "passed") for job in ours) else 3 if left else 0


if __name__ == "__main__":
    sys.exit(main())
