import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import typer

from tests.support.batches import count_lines, mixed_lines, without_timings, write_lines
from tests.support.server import TOKENMILL, clean_environment, run_tokenmill
from tests.support.waiting import wait_until
from tokenmill.entrypoints.batch.input_file import InputFile
from tokenmill.entrypoints.batch.output_file import OutputFile
from tokenmill.entrypoints.batch.runner import answer_lines
from tokenmill.entrypoints.cli.batch import batch
from tokenmill.errors import SetupError


def test_a_job_that_is_killed_and_interrupted_ends_as_one_that_was_not(
    service, tiny_model, tmp_path
):
    source, out = write_lines(tmp_path / "in", mixed_lines(600, max_tokens=3)), tmp_path / "out"
    arguments = ["batch", source, out, "--model", tiny_model]

    @contextmanager
    def paused_after_progress():
        before, environment = count_lines(out), clean_environment(threads=1)
        with subprocess.Popen(
            [*TOKENMILL, *arguments], env=environment, stderr=subprocess.PIPE, text=True
        ) as job:
            try:
                wait_until(lambda: count_lines(out) > before, "an answer", 180)
                job.send_signal(signal.SIGSTOP)
                yield job
            finally:
                job.kill()

    with paused_after_progress(), pytest.raises(SetupError, match="Another run is writing"):
        batch(source, out)
    with paused_after_progress() as job:
        job.send_signal(signal.SIGINT)
        job.send_signal(signal.SIGCONT)
        last_words = job.communicate(timeout=60)[1].splitlines()[-1]
        assert job.returncode == 130
        assert last_words.startswith(f"Interrupted. {count_lines(out)} of 600 lines are done")
    kept = out.read_text()

    result = run_tokenmill(*arguments, cwd=tmp_path, threads=1)
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr == (
        f"{out} has {len(kept.splitlines())} of the answers already.\n"
        "600 of 600 lines are done, 60 with an error.\n"
    )
    expected = "".join(each.text for each in answer_lines(service, InputFile.scan(source)))
    assert out.read_text().startswith(kept)
    assert without_timings(out.read_text()) == without_timings(expected)


def test_an_interrupt_between_writing_a_line_and_counting_it_reports_that_line(
    tiny_model, tmp_path, monkeypatch, capsys
):
    def count_after_an_interrupt(*arguments, count=OutputFile._count):
        signal.raise_signal(signal.SIGINT)
        count(*arguments)

    monkeypatch.setattr(OutputFile, "_count", count_after_an_interrupt)
    source, out = write_lines(tmp_path / "in", mixed_lines(5, max_tokens=3)), tmp_path / "out"
    with pytest.raises(typer.Exit):
        batch(source, out, str(tiny_model))
    assert count_lines(out) == 1
    assert "Interrupted. 1 of 5 lines are done" in capsys.readouterr().err


def test_replicas_without_ray_name_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SetupError, match=r"pip install 'tokenmill\[ray\]'"):
        batch(write_lines(tmp_path / "in", mixed_lines(1)), tmp_path / "out", replicas=2)
