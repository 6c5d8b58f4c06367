import base64
import io
import json
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.media.payloads import payload_of, saved
from tests.media.refusals import refused
from tests.media.tiny_vision import HIDDEN_SIZE as H
from tokenmill.errors import RequestError
from tokenmill.media import embeds, torch_file

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LIMIT = 100
# Exact in every float type, and with zeros for the sparse layouts.
VALUES = torch.randint(-3, 4, (4, H), generator=torch.Generator().manual_seed(0)) / 4


@pytest.fixture
def text_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return tmp_path


@pytest.fixture
def read(open_media, text_model):
    media = open_media(text_model, enable_prompt_embeds=True)

    def read(value, limit=LIMIT):
        return media.read_embeds(value if isinstance(value, str) else payload_of(value), limit)

    return read


def repacked(content, changes, compression=zipfile.ZIP_STORED):
    """A torch.save file with the entries that `changes` names passed through its functions."""
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(file, "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, changes.get(name.partition("/")[2], bytes)(old.read(name)))
    return file.getvalue()


def with_one(value, dtype=torch.float32):
    tensor = VALUES.to(dtype, copy=True)
    tensor[2, 5] = value
    return tensor


def coo(indices, values, shape=(4, H)):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def csr(starts, columns):
    values = torch.ones(len(columns))
    return torch.sparse_csr_tensor(starts, columns, values, (4, H), check_invariants=False)


FORMS = {
    "float32": lambda: VALUES,
    "bfloat16": VALUES.bfloat16,
    "float16": VALUES.half,
    "float64": VALUES.double,
    "batch of one": lambda: VALUES[None],
    "slice": lambda: torch.cat([VALUES + 1, VALUES])[4:],
    "transposed": lambda: VALUES.T.contiguous().T,
    "with gradient": lambda: VALUES.clone().requires_grad_() * 1,
    "parameter": lambda: torch.nn.Parameter(VALUES),
    "protocol 4": lambda: saved(VALUES, pickle_protocol=4),
    "from a GPU": lambda: repacked(
        saved(VALUES), {"data.pkl": lambda old: old.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0")}
    ),
    "COO": VALUES.to_sparse,
    "COO of rows": lambda: VALUES.to_sparse(1),
    "CSR": VALUES.to_sparse_csr,
    "CSC": VALUES.to_sparse_csc,
    "safetensors": lambda: safetensors.torch.save({"any name": VALUES.bfloat16()}, {"a": "b"}),
    "line breaks": lambda: base64.encodebytes(saved(VALUES)).decode(),
    "data URL": lambda: "data:application/octet-stream;base64," + payload_of(VALUES),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_values_and_digest(read, form):
    span = read(FORMS[form]())
    assert (span.start, span.end, span.embeddings.dtype) == (0, 4, torch.float32)
    assert torch.equal(span.embeddings, VALUES)
    assert span.embeddings.is_contiguous()
    assert span.embeddings.untyped_storage().nbytes() == VALUES.nbytes
    assert span.digest == read(VALUES).digest != read(with_one(9.0)).digest


def test_it_is_off_unless_enabled(open_media, text_model):
    with refused("E1401", "TOKENMILL_ENABLE_PROMPT_EMBEDS"):
        open_media(text_model).read_embeds(payload_of(VALUES), LIMIT)


@pytest.mark.parametrize("pack", [saved, lambda tensor: safetensors.torch.save({"x": tensor})])
@pytest.mark.parametrize(
    ("tensor", "received", "expected"),
    [
        (torch.zeros(4, H - 1), f"[4, {H - 1}]", f"expected [tokens, {H}]"),
        (torch.zeros(0, H), f"[0, {H}]", "at least one token"),
        (torch.zeros(2, 4, H), f"[2, 4, {H}]", f"expected [tokens, {H}]"),
        (torch.zeros(H), f"shape [{H}]", f"expected [tokens, {H}]"),
        (torch.tensor(1.0), "shape []", f"expected [tokens, {H}]"),
        (VALUES.long(), "int64", "expected one of float32"),
        (VALUES.bool(), "bool", "expected one of float32"),
        (VALUES.to(torch.complex64), "complex64", "expected one of float32"),
        (VALUES.to(torch.float8_e4m3fn), "float", "expected"),
        (with_one(float("nan")), "nan in row 2", "expected finite"),
        (with_one(-float("inf"), torch.float16), "-inf in row 2", "expected finite"),
        (with_one(1e300, torch.float64), "1e+300 in row 2", "within ±65504"),
        (with_one(65536, torch.bfloat16), "65536 in row 2", "within ±65504"),
    ],
)
def test_a_wrong_tensor_gets_what_was_expected_and_received(read, pack, tensor, received, expected):
    with refused("E1401", received, expected):
        read(pack(tensor))


def test_length(read):
    assert read(VALUES, limit=4).end == 4
    with refused("E1002", "Prompt length (4) exceeds maximum input length (3)"):
        read(VALUES, limit=3)


@pytest.mark.parametrize(
    ("make", "number", "cause"),
    [
        (lambda: coo([[0], [0]], [1.0], (10**9, 10**9)), "E1401", "[1000000000, 1000000000]"),
        (lambda: coo([[0], [0]], [1.0], (10**12, H)), "E1002", "(1000000000000)"),
        (lambda: coo([[0], [0]], [1.0], (10**6, H)), "E1401", "values in only"),
        (lambda: torch.ones(1).expand(10**6, H), "E1401", "values in only"),
        (
            lambda: coo(torch.zeros(1, 1).long().expand(2, 10**10), torch.ones(1).expand(10**10)),
            "E1401",
            "more entries than it stores",
        ),
    ],
)
def test_a_tiny_file_of_a_huge_tensor_is_refused_before_any_allocation(
    read, monkeypatch, make, number, cause
):
    content = saved(make())
    assert len(content) < 3000
    monkeypatch.setattr(torch, "frombuffer", lambda *_, **__: pytest.fail("it was loaded"))
    with refused(number, cause):
        read(content, limit=10**6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: coo([[4], [0]], [1.0]),
        lambda: coo([[0], [-1]], [1.0]),
        lambda: coo([[0], [2**40]], [1.0]),
        lambda: csr([0, 1, 1, 1, 1], [H]),
        lambda: csr([0, 10**9, 1, 1, 1], [0]),
        lambda: csr([0, 1, 1, 1, 10**9], [0]),
    ],
)
def test_sparse_indices_are_checked(read, make):
    with refused("E1401", "indices do not fit"):
        read(make())


def test_nothing_that_a_file_names_is_called(read, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with refused("E1401", "other than one plain tensor"):
        read(Touch())
    with refused("E1401", "bare pickle"):
        read(pickle.dumps(Touch()))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    "pickled",
    [
        b"c__builtin__\nbytearray\nJ\0\0\0\x40\x85R.",
        b"ctorch\nTensor\nJ\0\0\0\x40\x85R.",
        b"ctorch\nFloatStorage\nJ\0\0\0\x40\x85R.",
        b"Nr\0\0\0\x08.",
        b"})" + b"q\0h\0\x86" * 60 + b"Ns.",
    ],
    ids=["bytearray", "tensor", "storage", "memo", "hash"],
)
def test_a_tiny_pickle_cannot_ask_for_memory_or_time(read, pickled):
    content = repacked(saved(VALUES), {"data.pkl": lambda _: pickled})
    tracemalloc.start()
    try:
        with refused("E1401", "other than one plain tensor"):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def _npy():
    file = io.BytesIO()
    np.save(file, VALUES.numpy())
    return file.getvalue()


def _many_entries():
    file = io.BytesIO(saved(VALUES))
    with zipfile.ZipFile(file, "a") as archive:
        for index in range(100):
            archive.writestr(f"archive/data/x{index}", b"")
    return file.getvalue()


def _entry_declaring_gigabytes():
    content = saved(VALUES)
    sizes = content.index(b"PK\1\2") + 20
    return content[:sizes] + b"\0\0\0\x7f" * 2 + content[sizes + 8 :]


def _safetensors_declaring_gigabytes():
    entry = {"dtype": "F32", "shape": [10**8, H], "data_offsets": [0, 4 * 10**8 * H]}
    header = json.dumps({"x": entry}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(16)


BAD_FILES = {
    "is empty": lambda: " ",
    "not valid base64": lambda: "[[0.1, 0.2]]",
    "neither a torch.save nor": lambda: VALUES.numpy().tobytes(),
    "NumPy": _npy,
    "before 1.6": lambda: saved(VALUES, _use_new_zipfile_serialization=False),
    "such as a dict": lambda: {"embeds": VALUES},
    "a list": lambda: [VALUES],
    "damaged torch.save": lambda: saved(VALUES)[:-100],
    "compressed": lambda: repacked(saved(VALUES), {}, zipfile.ZIP_DEFLATED),
    "more than 32 entries": _many_entries,
    "more bytes than it has": _entry_declaring_gigabytes,
    "big-endian": lambda: repacked(saved(VALUES), {"byteorder": lambda _: b"big"}),
    f"need {4 * H} values, and stores {4 * H - 1}": lambda: repacked(
        saved(VALUES), {"data/0": lambda old: old[:-4]}
    ),
    "negative": lambda: repacked(
        saved(VALUES), {"data.pkl": lambda old: old.replace(b"K\1\x86", b"J\xff\xff\xff\xff\x86")}
    ),
    "17 dimensions": lambda: torch.ones([1] * 17),
    "layout other than": lambda: VALUES.to_sparse_bsr((2, 2)),
    "holds 2 tensors": lambda: safetensors.torch.save({"a": VALUES, "b": VALUES + 1}),
    "damaged safetensors": _safetensors_declaring_gigabytes,
    "header that is too large": lambda: (2**40).to_bytes(8, "little") + b"{}",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named(read, cause):
    with refused("E1401", cause):
        read(BAD_FILES[cause]())


def test_a_sparse_tensor_has_a_limit_on_entries(read, monkeypatch):
    monkeypatch.setattr(torch_file, "_MAX_SPARSE_ENTRIES", 10)
    with refused("E1401", "more than 10 entries"):
        read(VALUES.to_sparse())


def test_a_broadcast_tensor_may_not_outgrow_its_file(read, monkeypatch):
    monkeypatch.setattr(embeds, "_FREE_VALUES", 0)
    stored = torch.zeros(20 * H, dtype=torch.float64)
    assert read(stored[:H].expand(20, H)).end == 20
    with refused("E1401", "values in only"):
        read(stored[:H].expand(80, H))


def test_the_payload_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(embeds, "MAX_PAYLOAD_CHARS", 1000)
    with refused("E1401", "limit is 1000"):
        read(VALUES)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["float32", "COO", "CSR", "safetensors"])
def test_random_damage_gives_a_span_or_a_callers_error(read, form):
    chance = random.Random(form)

    def damaged(content):
        content = bytearray(content)
        for _ in range(chance.randint(1, 3)):
            content[chance.randrange(len(content))] = chance.choice([0, 1, chance.randrange(256)])
        return bytes(content)

    original = FORMS[form]() if form == "safetensors" else saved(FORMS[form]())
    outcomes = set()
    for turn in range(400):
        # Damage to an entry has to be repacked, or its checksum is all that gets tested.
        is_inside = turn % 2 and form != "safetensors"
        entry = chance.choice(["data.pkl", "data.pkl", "data/0"])
        try:
            span = read(repacked(original, {entry: damaged}) if is_inside else damaged(original))
            outcomes.add(span.embeddings.shape[1])
        except RequestError as error:
            outcomes.add(error.__cause__ or error.code)
    assert outcomes - {"E1002"} == {H, "E1401"}
