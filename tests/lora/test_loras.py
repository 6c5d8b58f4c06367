"""Which adapter a name gives, when it is read, and how long it is kept."""

import shutil
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event

import pytest

from tests.lora.samples import NBYTES, refusal, save
from tests.support.adapters import WEIGHTS
from tests.support.waiting import wait_until
from tokenmill.errors import RequestError


def test_an_adapter_is_added_replaced_and_removed_while_serving(open_loras, tmp_path):
    loras = open_loras()
    assert "nor is any other" in refusal(loras, "a", "E1601")
    folder = save(tmp_path / "loras" / "a")
    first = loras.get("a")
    assert loras.get("a") is first and loras.names() == ["a"]
    assert "'b' is not installed. This server has a." in refusal(loras, "b", "E1601")

    other = save(tmp_path / "other", seed=1) / WEIGHTS
    shutil.copystat(folder / WEIGHTS, other)
    shutil.copy2(other, folder / WEIGHTS)  # the same size, date and inode
    assert loras.get("a").digest != first.digest
    first = weakref.ref(first)
    wait_until(lambda: first() is None)

    shutil.rmtree(folder)
    refusal(loras, "a", "E1601")


def test_no_name_reaches_outside_the_folder(open_loras, tmp_path):
    for place in ("", "outside", "loras", "loras/.hidden", "loras/a", "loras/a/inner"):
        save(tmp_path / place)
    loras = open_loras()
    names = [".", "..", "../outside", str(tmp_path / "outside"), "a/inner", "a/", ".hidden"]
    for name in [*names, "a\0", "a" * 5000]:
        assert len(refusal(loras, name, "E1601")) < 400
    assert loras.names() == ["a"]


def test_files_that_change_during_a_read_are_read_again(open_loras, tmp_path):
    read = []

    def replace_once(adapter):
        if not read:
            save(tmp_path / "loras" / "a", lora_alpha=16)
        read.append(adapter.digest)

    save(tmp_path / "loras" / "a")
    assert open_loras(prepare=replace_once).get("a").digest == read[1] != read[0]


def test_callers_share_one_load_and_a_slow_one_holds_up_no_other(open_loras, tmp_path):
    prepared, go_on = [], Event()

    def prepare(adapter):
        prepared.append(adapter)
        assert len(prepared) > 1 or go_on.wait(30)

    for name in "ab":
        save(tmp_path / "loras" / name)
    loras = open_loras(prepare=prepare)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(loras.get, "a") for _ in range(3)]
        wait_until(lambda: prepared)
        with pytest.raises(CancelledError):
            loras.get("a", lambda: True)
        loras.get("b")
        go_on.set()
    assert len({id(each.result()) for each in waiting}) == 1 and len(prepared) == 2


@pytest.mark.parametrize(("max_bytes", "num_kept"), [(3 * NBYTES, 3), (1, 2), (None, 8)])
def test_idle_adapters_give_way(open_loras, tmp_path, max_bytes, num_kept):
    loras = open_loras(slots=2, max_bytes=max_bytes)
    loaded = [weakref.ref(loras.get(save(tmp_path / "loras" / str(i)).name)) for i in range(10)]
    assert [bool(each()) for each in loaded] == [i >= 10 - num_kept for i in range(10)]


def test_adapters_in_use_cannot_outgrow_their_memory(open_loras, tmp_path):
    read = []
    loras = open_loras(max_bytes=3 * NBYTES, prepare=read.append)
    names = [save(tmp_path / "loras" / name).name for name in "abcd"]
    held = [loras.get(name) for name in names[:3]]
    for _ in range(3):
        refusal(loras, "d", "E2001")
    assert loras.get("a") is held[0] and len(read) == 4
    del held[1]
    assert loras.get("d")


def test_a_model_without_slots_says_why(open_loras, tmp_path):
    save(tmp_path / "loras" / "a")
    loras, reason = open_loras(slots=0), "exists at its start"
    assert reason in refusal(loras, "a", "E1602") and reason in loras.description


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("chat_template.jinja", "\ufeffa\r\nb", {"default": "a\nb"}),
        ("chat_template.json", '{"chat_template": "own"}', {"default": "own"}),
        ("tokenizer_config.json", '{"chat_template": "own"}', {"default": "own"}),
        (
            "tokenizer_config.json",
            '{"chat_template": [{"name": "tool_use", "template": "t"}]}',
            {"tool_use": "t"},
        ),
        ("tokenizer_config.json", "{}", {}),
    ],
)
def test_an_adapter_brings_its_chat_template(open_loras, tmp_path, name, content, expected):
    folder, loras = save(tmp_path / "loras" / "a"), open_loras()
    assert loras.get("a").chat_templates == {}
    (folder / name).write_bytes(content.encode())
    assert loras.get("a").chat_templates == expected
    assert open_loras(own_templates=False).get("a").chat_templates == {}


@pytest.mark.parametrize("content", ["{", '{"chat_template": 3}', '{"chat_template": [{}]}'])
def test_an_adapter_with_a_damaged_template_is_refused(open_loras, tmp_path, content):
    (save(tmp_path / "loras" / "a") / "tokenizer_config.json").write_text(content)
    with pytest.raises(RequestError, match=r"chat template.*cannot be read"):
        open_loras().get("a")


def test_a_huge_table_of_tensors_is_not_parsed(open_loras, tmp_path):
    header = b"{" + b" " * 9 * 2**20 + b"}"
    (save(tmp_path / "loras" / "a") / WEIGHTS).write_bytes(
        len(header).to_bytes(8, "little") + header
    )
    assert "far more tensors" in refusal(open_loras(), "a", "E1602")
