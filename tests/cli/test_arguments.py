"""Inputs on the command line, and the files that they name."""

import base64
import codecs
import json

import pytest

from tokenmill.entrypoints.cli.arguments import inputs_from_flags, inputs_from_json
from tokenmill.entrypoints.cog.schema import read_signature
from tokenmill.errors import RequestError
from tokenmill.inputs.text_files import with_text_files_read

SCHEMAS = read_signature().inputs
TEXT = "Grüße, 世界\nمرحبا 🦩\u2028ending\n"
SAVED = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["prompt=a=b"], {"prompt": "a=b"}),
        (["prompt=12"], {"prompt": "12"}),
        (['prompt=["a"]'], {"prompt": '["a"]'}),
        (['prompt="quoted"'], {"prompt": "quoted"}),
        (["seed=9007199254740993", "top_p=0.5"], {"seed": 9007199254740993, "top_p": 0.5}),
        (["dry_run=True"], {"dry_run": True}),
        (["stop_sequences=7,8"], {"stop_sequences": "7,8"}),
        (['stop_sequences=[","]'], {"stop_sequences": [","]}),
        (["choices=yes", "choices=no"], {"choices": ["yes", "no"]}),
        (['json_schema={"type": "null"}'], {"json_schema": {"type": "null"}}),
    ],
)
def test_flags_take_the_type_of_their_input(flags, expected):
    assert inputs_from_flags(flags, SCHEMAS) == expected


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_are_read_however_they_were_saved(tmp_path, save):
    file = tmp_path / "ввод.txt"
    file.write_bytes(save(TEXT))
    assert inputs_from_flags([f"prompt=@{file}"], SCHEMAS) == {"prompt": TEXT}
    assert inputs_from_json(json.dumps({"prompt": f"@{file}"}), SCHEMAS) == {"prompt": TEXT}
    url = "data:text/plain;base64," + base64.b64encode(save(TEXT)).decode()
    assert with_text_files_read({"prompt": url, "image": url}) == {"prompt": TEXT, "image": url}

    file.write_bytes(save(json.dumps({"prompt": TEXT}, ensure_ascii=False, indent=1)))
    assert inputs_from_json(f"@{file}", SCHEMAS) == {"prompt": TEXT}
    file.write_bytes(save("[0-9]+\n"))
    assert inputs_from_flags([f"regex=@{file}"], SCHEMAS) == {"regex": "[0-9]+"}


def test_an_image_file_becomes_a_data_url(tmp_path):
    file = tmp_path / "a.png"
    file.write_bytes(b"\x89\r\n")
    url = "data:image/png;base64,iQ0K"
    assert inputs_from_flags([f"image=@{file}"] * 2, SCHEMAS) == {"image": [url, url]}
    assert inputs_from_json(json.dumps({"image": [f"@{file}"]}), SCHEMAS) == {"image": [url]}


def test_text_that_only_begins_like_a_file_stays_text():
    inputs = {"prompt": "data:text/plain;base64,SGk= means what?"}
    assert with_text_files_read(inputs) == inputs


def test_utf_16_is_known_without_its_mark(tmp_path):
    (tmp_path / "a.txt").write_bytes("Grüße".encode("utf-16-le"))
    assert inputs_from_flags([f"prompt=@{tmp_path}/a.txt"], SCHEMAS) == {"prompt": "Grüße"}


@pytest.mark.parametrize("content", ["Grüße".encode("cp1252"), "鱻 Hi".encode("utf-16-le")])
def test_an_encoding_that_would_be_a_guess_is_refused(tmp_path, content):
    (tmp_path / "old.txt").write_bytes(content)
    with pytest.raises(RequestError, match=r"E1100 .* for prompt .* Save it as UTF-8"):
        inputs_from_flags([f"prompt=@{tmp_path}/old.txt"], SCHEMAS)


@pytest.mark.parametrize(
    ("read", "argument", "complaint"),
    [
        (inputs_from_flags, ["Hello"], "name=value"),
        (inputs_from_flags, ["promt=Hi"], "Did you mean prompt"),
        (inputs_from_flags, ["top_p=0,5"], "top_p must be a number"),
        (inputs_from_flags, ["dry_run=perhaps"], "dry_run must be true or false"),
        (inputs_from_flags, ["prompt=@nobody hello"], "names a file"),
        (inputs_from_json, "{prompt: 1}", "not valid JSON"),
        (inputs_from_json, "[]", "takes an object"),
    ],
)
def test_a_bad_argument_is_explained(read, argument, complaint):
    with pytest.raises(RequestError, match=f"E1100 .*{complaint}"):
        read(argument, SCHEMAS)


def as_cog_sends(content):
    return "data:application/json;base64," + base64.b64encode(content).decode()


@pytest.mark.parametrize("content", [b"", b"\r\n", codecs.BOM_UTF8, "".encode("utf-16")])
@pytest.mark.parametrize("name", ["json_schema", "regex", "choices", "tools", "messages"])
def test_an_empty_file_is_an_error_that_names_it(tmp_path, monkeypatch, name, content):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.json").write_bytes(content)
    named = rf"E1100 .*'empty\.json' for {name} is empty"
    with pytest.raises(RequestError, match=named):
        inputs_from_flags([f"{name}=@empty.json"], SCHEMAS)
    with pytest.raises(RequestError, match=named):
        inputs_from_json(json.dumps({name: "@empty.json"}), SCHEMAS)
    with pytest.raises(RequestError, match=f"E1100 .*file for {name} is empty"):
        with_text_files_read({name: as_cog_sends(content)})


def test_a_blank_file_is_taken_where_it_means_something():
    files = {"system_prompt": b"", "regex": b" \n", "json_schema": b"{}"}
    read = with_text_files_read({name: as_cog_sends(content) for name, content in files.items()})
    assert read == {"system_prompt": "", "regex": " ", "json_schema": "{}"}


def test_the_files_of_a_repeated_flag_are_read():
    urls = [as_cog_sends(b"yes\n"), "no"]
    read = with_text_files_read({"choices": urls, "image": urls})
    assert read == {"choices": ["yes", "no"], "image": urls}
