"""Safetensors files give the tensors that were saved, or a refusal with the cause and the cure."""

import json

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

from tokenmill.errors import SetupError
from tokenmill.weights.checkpoint import SafetensorsCheckpoint

TENSORS = {f"{index}.weight": torch.arange(600.0).view(20, 30) + index for index in range(3)}


@pytest.fixture
def whole(tmp_path):
    save_torch_state_dict(TENSORS, tmp_path)
    return tmp_path


@pytest.fixture
def sharded(tmp_path):
    save_torch_state_dict(TENSORS, tmp_path, max_shard_size=3000)
    return tmp_path


def assert_refused(folder, *phrases):
    with pytest.raises(SetupError) as refusal:
        SafetensorsCheckpoint(folder)
    for phrase in phrases:
        assert phrase in str(refusal.value)


def write_by_hand(folder, dtype, shape, data, num_bytes):
    """With a header of odd length, as early files have."""
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, num_bytes]}})
    with (folder / "model.safetensors").open("wb") as file:
        file.write((101).to_bytes(8, "little") + header.ljust(101).encode() + data)
        file.truncate(8 + 101 + num_bytes)


def test_shards_give_what_was_saved(sharded):
    checkpoint = SafetensorsCheckpoint(sharded)
    assert len(list(sharded.glob("*.safetensors"))) == 3
    for name, tensor in TENSORS.items():
        assert torch.equal(checkpoint.read(name, (20, 30)), tensor)


def test_floats_are_found_among_tensors_of_every_width(tmp_path):
    values = torch.arange(35.0).view(5, 7)
    floats = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
    others = [torch.int64, torch.complex64, torch.int16, torch.float8_e4m3fn, torch.bool]
    tensors = {str(dtype): values.to(dtype) for dtype in floats + others}
    tensors["packed"] = values.to(torch.uint8).view(torch.float4_e2m1fn_x2)
    tensors |= {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2, dtype=torch.int8)}
    save_file(tensors, tmp_path / "model.safetensors")
    for dtype in floats:
        assert torch.equal(
            SafetensorsCheckpoint(tmp_path).read(str(dtype), (5, 7)), values.to(dtype)
        )


def test_wrappers_go_but_like_names_stay_and_a_plain_name_wins(tmp_path):
    kept = ["a.module.weight", "my_orig_mod.weight", "module_list.weight", "b", "_orig_mod.b"]
    names = [*kept, "_orig_mod.module.c._orig_mod.weight"]
    save_file({name: torch.ones(1) * len(name) for name in names}, tmp_path / "model.safetensors")
    checkpoint = SafetensorsCheckpoint(tmp_path)
    assert checkpoint.tensors.keys() == {*kept, "c.weight"}
    assert checkpoint.read("b", (1,)) == 1


def test_a_header_of_odd_length_still_gives_aligned_tensors(tmp_path):
    values = torch.arange(6.0)
    write_by_hand(tmp_path, "F32", [2, 3], values.numpy().tobytes(), 24)
    tensor = SafetensorsCheckpoint(tmp_path).read("x", (2, 3))
    assert tensor.data_ptr() % 4 == 0
    assert torch.equal(tensor.flatten(), values)


def test_bytes_after_the_last_tensor_are_ignored(whole):
    with (whole / "model.safetensors").open("ab") as file:
        file.write(b"\n" * 13)
    for name, tensor in TENSORS.items():
        assert torch.equal(SafetensorsCheckpoint(whole).read(name, (20, 30)), tensor)


def test_a_file_larger_than_memory_opens(tmp_path):
    write_by_hand(tmp_path, "BF16", [2**39], b"", 2**40)
    assert SafetensorsCheckpoint(tmp_path).num_weights == 2**39
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize("shape", [[2, 4], [-2, -3]])
def test_a_shape_that_disagrees_with_its_bytes(tmp_path, shape):
    write_by_hand(tmp_path, "F32", shape, b"", 24)
    assert_refused(tmp_path, "model.safetensors is damaged: the shape of x", "Download")


def second_shard(folder):
    return next(folder.glob("model-00002-*"))


def test_a_missing_shard(sharded):
    shard = second_shard(sharded)
    shard.unlink()
    assert_refused(sharded, "missing", shard.name, "Download the model again")


def test_a_missing_index(sharded):
    (sharded / "model.safetensors.index.json").unlink()
    assert_refused(sharded, "index.json is missing", "Download the model again")


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_shard(sharded, kept):
    shard = second_shard(sharded)
    content = shard.read_bytes()[:kept]
    shard.write_bytes(content)
    assert_refused(sharded, shard.name, "truncated", f"{len(content):,} bytes", "Download")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html>Please sign in</html>", "does not begin with a table of tensors"),
        (bytes(4096), "damaged"),
    ],
)
def test_a_file_that_is_not_safetensors(whole, content, phrase):
    (whole / "model.safetensors").write_bytes(content)
    assert_refused(whole, "model.safetensors", phrase)


def test_pickled_weights_only(whole):
    (whole / "model.safetensors").rename(whole / "pytorch_model.bin")
    assert_refused(whole, "pytorch_model.bin", "only safetensors and GGUF", "save_pretrained")


def test_no_weights(whole):
    (whole / "model.safetensors").unlink()
    assert_refused(whole, "model.safetensors is missing", "Download")
