"""Reading the input and resuming the output, without a model."""

import gzip
import json
import os
import tracemalloc

import pytest

from tests.support.batches import openai_line, write_lines
from tokenmill.entrypoints.batch import formats, input_file
from tokenmill.entrypoints.batch.formats import read_request
from tokenmill.entrypoints.batch.input_file import InputFile
from tokenmill.entrypoints.batch.output_file import open_output
from tokenmill.errors import SetupError

TEXT = '{"id": "é", "prompt": "a\u2028b\x85c 鱻 🙂"}\n{"prompt": "x\\r\\ny"}\n'
LINES = [{"prompt": "a"}, "", {"id": "鱻", "prompt": "b"}, "{oops", openai_line("c", prompt="c")]


def requests_in(path):
    return [read_request(line) for line in InputFile.scan(path)]


def finish(source_path, path):
    """Gives the number of lines that it had to answer."""
    source = InputFile.scan(source_path)
    with open_output(path, source) as output:
        missing = [read_request(line) for line in source][output.num_lines :]
        for request in missing:
            if request.error:
                output.write(request.refusal(request.error))
            elif request.is_openai:
                output.write(request.response(200, {}))
            else:
                output.write(request.answer({"text": "\u2028é"}))
    assert (output.num_lines, output.num_errors) == (4, 1)
    return len(missing)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{TEXT}".encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \t\n\ufeff").encode(),
        TEXT.rstrip().encode(),
        f"{TEXT}\n \n".encode(),
    ],
    ids=["clean", "bom", "powershell", "big-endian", "cr", "joined", "unended", "blank-lines"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "in").write_bytes(content)
    requests = requests_in(tmp_path / "in")
    assert [(each.head["id"], each.fields) for each in requests] == [
        ("é", {"prompt": "a\u2028b\x85c 鱻 🙂"}),
        (2, {"prompt": "x\r\ny"}),
    ]
    assert [each.head for each in requests] == [r.head for r in requests_in(tmp_path / "clean")]


@pytest.mark.parametrize(
    ("content", "given_id", "complaint"),
    [
        (b'{"prompt": "a"', 2, "Line 2 is not valid JSON: Expecting ',' delimiter: column 15"),
        (b'"Hi"', 2, "Line 2 should be a JSON object"),
        (b"[" * 5000, 2, "Line 2 is nested more than 64 levels deep"),
        (b'{"id": NaN}', 2, "id should be a string or a number"),
        (b'{"id": 0, "prompt": "caf\xe9"}', 0, "Line 2 is not valid UTF-8 at column 25"),
        (b'{"prompt": "%s"}' % (b"a" * 30_000), 2, "Line 2 has more than 9999 characters"),
        (b'{"custom_id": "c", "url": "/v1/completions"}', "c", "body is missing"),
        (b'{"custom_id": "c", "prompt": "a"}', "c", "this one has 'prompt'"),
        (b'{"method": "GET", "url": "", "body": {}}', None, "method should be POST"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named_and_costs_its_neighbours_nothing(
    tmp_path, monkeypatch, content, given_id, complaint
):
    for module in (input_file, formats):
        monkeypatch.setattr(module, "MAX_LINE_CHARACTERS", 9999)
    (tmp_path / "in").write_bytes(b"{}\n%s\n\n{}" % content)
    first, bad, last = requests_in(tmp_path / "in")
    assert (first.error, last.error, last.head["id"]) == (None, None, 4)
    record = json.loads(bad.refusal(bad.error).text)
    assert record.get("custom_id", record["id"]) == given_id
    assert complaint in str(record["error"])


def test_an_unreadable_line_among_openais_gets_an_error_in_their_format(tmp_path):
    bad, _ = requests_in(write_lines(tmp_path / "in", ["{oops", openai_line("c")]))
    record = json.loads(bad.refusal(bad.error).text)
    assert (record["custom_id"], record["response"]) == (None, None)
    assert record["error"]["code"] == "E1100"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'[\n{"prompt": "a"}\n]', "is a JSON array"),
        (b'[{"prompt": "a"}]', "is a JSON array"),
        (gzip.compress(TEXT.encode(), mtime=0), "cannot be read as text"),
        (TEXT.encode("utf-16")[:-1], "cannot be read as text"),
    ],
    ids=range(4),
)
def test_a_file_of_another_kind_is_refused_whole(tmp_path, content, complaint):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(SetupError, match=complaint):
        InputFile.scan(tmp_path / "in")


def test_reading_holds_little_of_the_file(tmp_path):
    path = write_lines(tmp_path / "in", [{"prompt": "a" * 10_000}] * 1000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in InputFile.scan(path)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 20
    finally:
        tracemalloc.stop()


def test_an_output_cut_off_at_any_byte_is_finished_with_nothing_lost_or_doubled(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    source, out = write_lines(tmp_path / "in", LINES), tmp_path / "out"
    assert finish(source, out) == 4
    whole = out.read_bytes()
    for size in range(len(whole) + 1):
        for zeros in {b"", b"\0" * 9 * (size % 10 == 0 and size < len(whole))}:
            out.write_bytes(whole[:size] + zeros)
            assert finish(source, out) == 4 - whole[:size].count(b"\n")
            assert out.read_bytes() == whole


def test_lines_that_have_no_answer_yet_may_change(tmp_path):
    source, out = write_lines(tmp_path / "in", LINES), tmp_path / "out"
    finish(source, out)
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[:3]))
    assert finish(write_lines(source, [*LINES[:-1], {"prompt": "new"}]), out) == 1


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ([{"prompt": "other"}, *LINES[1:]], "its line 1 is not the answer to line 1 "),
        ([*LINES[:-1], openai_line("c", prompt="d")], "its line 4 is not the answer to line 5 "),
        (LINES[:-1], "it has more lines"),
    ],
)
def test_another_inputs_output_is_refused_and_left_as_it_is(tmp_path, lines, complaint):
    out = tmp_path / "out"
    finish(write_lines(tmp_path / "in", LINES), out)
    out.write_bytes(before := out.read_bytes()[:-3])
    with pytest.raises(SetupError, match=f"belongs to another input: {complaint}"):
        finish(write_lines(tmp_path / "in", lines), out)
    assert out.read_bytes() == before


@pytest.mark.parametrize("content", [b"My only copy", b'{"id": 1, "prompt": "a"}', b"\xff\n[]\n"])
def test_a_file_that_is_no_output_is_left_as_it_is(tmp_path, content):
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(SetupError, match="belongs to another input"):
        finish(write_lines(tmp_path / "in", LINES), tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == content


def test_paths_that_cannot_work_are_refused(tmp_path):
    source = write_lines(tmp_path / "in", LINES)
    (tmp_path / "link").hardlink_to(source)
    os.mkfifo(tmp_path / "pipe")
    for names, complaint in {
        ("in", "link"): "both the input and the output",
        ("none", "out"): "cannot be read: No such file",
        ("pipe", "out"): "input .* should be a file",
        ("in", "pipe"): "output .* should be a file",
        ("in", "none/out"): "cannot be written: No such file",
    }.items():
        with pytest.raises(SetupError, match=complaint):
            finish(*(tmp_path / name for name in names))
