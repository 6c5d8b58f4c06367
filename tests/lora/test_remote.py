"""Adapters by URL and by Hub id, from servers on loopback. Nothing else can be reached."""

import gzip
import io
import shutil
import ssl
import subprocess
import tarfile
import tempfile
import zipfile

import pytest
import torch
from huggingface_hub import constants

from tests.lora.samples import PREFIX, SHAPES, Q, read, refusal, save
from tests.media.web import Web, drip, redirect, reply
from tests.support.adapters import CONFIG, WEIGHTS, random_factors, write_adapter
from tokenmill.lora import archives
from tokenmill.lora import loras as loras_module
from tokenmill.media.limits import MediaOptions

pytestmark = pytest.mark.only_if(shutil.which("openssl"))

HOST = "lora.test"
SLACK = 50_000


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-keyout key.pem -out cert.pem -subj /CN={HOST} -addext subjectAltName=DNS:{HOST}"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


@pytest.fixture
def web(monkeypatch, tmp_path):
    """Also checks that no download leaves a file."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(loras_module, "_ARCHIVE_SLACK", SLACK)
    web = Web(monkeypatch)
    yield web
    web.close()
    assert not list(scratch.iterdir())


@pytest.fixture
def site(web, certificate, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("key.pem"))
    web.names[HOST] = ["127.0.0.1"]
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    site = web.site(tls=context)
    template = site.url(b"", HOST, "/") + "{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    return site


@pytest.fixture
def loras(open_loras):
    return open_loras(allow_remote=True, fetching=MediaOptions(allow_private_urls=True))


@pytest.fixture
def files(tmp_path):
    return {file.name: file.read_bytes() for file in save(tmp_path / "saved").iterdir()}


@pytest.fixture
def digest(files, tmp_path):
    return read(tmp_path / "saved").digest


def as_zip(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def as_tar(files):
    """A string stands for a link's target."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname = tarfile.SYMTYPE, data
                archive.addfile(member)
            else:
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def as_tar_gz(files):
    return gzip.compress(as_tar(files))


def inside(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def publish(site, folder, files):
    for name, data in files.items():
        site.url(data, path=f"{folder}/{name}")
    return site.url(b"", HOST, f"{folder}/")


@pytest.mark.parametrize("pack", [as_zip, as_tar, as_tar_gz])
def test_an_archive_as_a_trainer_leaves_it(site, loras, files, digest, pack):
    earlier = inside("./out/checkpoint-5", {CONFIG: b"{}", WEIGHTS: b""})
    url = site.url(pack(earlier | inside("./out", files | {"optimizer.pt": b"x"})), HOST)
    assert loras.get(url).digest == loras.get(url).digest == digest
    assert len(site.requests) == 1


def test_a_folder_a_file_and_a_hub_id(site, loras, files, digest, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the-operators")
    folder = publish(site, "/a", files)
    publish(site, "/owner/name/resolve/main", files)
    publish(site, "/owner/name/resolve/v2", files)
    for name in (folder, f"{folder}{WEIGHTS}?download=true", "owner/name", "owner/name@v2"):
        assert loras.get(name).digest == digest
    assert site.requests[-1].path == f"/owner/name/resolve/v2/{WEIGHTS}"
    assert not any("Authorization" in request.headers for request in site.requests)


def test_what_is_missing_is_named(site, loras, files):
    missing = reply(b"", 404)
    publish(site, "/owner/none/resolve/main", {CONFIG: missing})
    publish(site, "/owner/pickle/resolve/main", files | {WEIGHTS: missing})
    assert "HTTP status 404" in refusal(loras, "owner/none", "E1601")
    assert "only safetensors" in refusal(loras, "owner/pickle", "E1602")
    pickled = as_zip({CONFIG: files[CONFIG], "adapter_model.bin": b"x"})
    assert "only safetensors" in refusal(loras, site.url(pickled, HOST), "E1602")


def test_the_switch_and_the_address_guard(web, site, open_loras, files):
    url = publish(site, "/owner/name/resolve/main", files) + "?key=secret"
    for name in (url, "owner/name"):
        off = refusal(open_loras(), name, "E1601")
        guarded = refusal(open_loras(allow_remote=True), name, "E1601")
        assert "TOKENMILL_ALLOW_REMOTE_LORAS" in off and "TOKENMILL_ALLOW_PRIVATE_URLS" in guarded
        assert "secret" not in off + guarded
    assert not web.connections


def test_only_https(web, site, loras, files, tmp_path):
    plain = web.site()
    url = plain.url(as_zip(files))
    for name in (url, f"file://{tmp_path}/saved/", site.url(redirect(url), HOST)):
        assert "https" in refusal(loras, name, "E1601")
    assert not plain.requests


def test_a_slow_server_is_given_up(site, open_loras):
    options = MediaOptions(allow_private_urls=True, fetch_seconds=0.2)
    url = site.url(drip(b"HTTP/1.1 200 OK\r\n\r\n"), HOST)
    detail = refusal(open_loras(allow_remote=True, fetching=options), url, "E1601")
    assert "within 0.2 seconds" in detail


def test_the_size_is_limited_before_and_after_unpacking(site, loras, files):
    large = bytes(2 * SLACK)
    for respond in (
        reply(b"", Content_Length=10**12, stalls=True),
        reply(large, has_length=False, stalls=True),
        as_zip(files | {WEIGHTS: large}),
        as_tar_gz({"padding": large} | files),
    ):
        assert "is too large" in refusal(loras, site.url(respond, HOST), "E1602")


def test_a_small_file_cannot_cost_much(site, open_loras, tmp_path):
    """A slot pads each expert's rank to 16, and DoRA has all of the model read."""
    experts = {f"layers.0.experts.{index}.down_proj": (64, 64) for index in range(20)}
    fetching = MediaOptions(allow_private_urls=True)
    loras = open_loras(shapes=SHAPES | experts, allow_remote=True, fetching=fetching, max_rank=4)
    magnitudes = {f"{PREFIX}{Q}.lora_magnitude_vector": torch.ones(12)}
    for reason, tensors in {
        "once it is loaded": random_factors(experts, rank=1),
        "uses DoRA": random_factors({Q: SHAPES[Q]}) | magnitudes,
    }.items():
        folder = write_adapter(tmp_path / "a", tensors, use_dora="DoRA" in reason)
        url = site.url(as_tar({file.name: file.read_bytes() for file in folder.iterdir()}), HOST)
        assert reason in refusal(loras, url, "E1602")


def test_an_archives_list_of_files_is_limited(site, loras, files, monkeypatch):
    monkeypatch.setattr(archives, "_MAX_LISTING_BYTES", 20_000)
    many = {f"{index:050}": b"" for index in range(220)}
    for archive in (
        as_zip(files | many),
        as_tar(files | dict.fromkeys(map(str, range(45)), b"")),
        as_tar(files | {"1" * 9000: b""}),
    ):
        assert "list of files is too long" in refusal(loras, site.url(archive, HOST), "E1602")


def test_a_download_is_shared_only_within_a_scope(site, loras, files):
    url = site.url(as_zip(files), HOST)
    for scope in (b"a", b"a", b"b"):
        loras.get(url, scope=scope)
    assert len(site.requests) == 2


def test_no_archive_reaches_outside_its_folder(site, loras, files, tmp_path):
    for archive, complaint in (
        (as_tar(files | {"../escaped": b"x"}), "outside the archive"),
        (as_zip(files | {"..\\escaped": b"x"}), "outside the archive"),
        (as_zip(inside(tmp_path / "escaped", files)), "outside the archive"),
        (as_tar(files | {WEIGHTS: str(tmp_path / "saved" / WEIGHTS)}), "a link in place"),
        (as_tar(inside("a", files) | inside("b", files)), "several adapters"),
        (as_zip(files, zipfile.ZIP_LZMA), "deflate"),
        (as_zip(files)[:-30], "not a whole"),
        (as_tar_gz(files)[:-30], "not a whole"),
        (b"<html>", "not a whole"),
    ):
        detail = refusal(loras, site.url(archive, HOST) + "?key=secret", "E1602")
        assert complaint in detail and "secret" not in detail
    assert not list(tmp_path.rglob("*escaped"))
