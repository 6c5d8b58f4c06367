import base64
import gzip
import logging
import shutil
import socket
import ssl
import subprocess
import threading
import time
import traceback
import tracemalloc
from concurrent.futures import CancelledError
from unittest import mock

import pytest

from tests.media.pictures import never
from tests.media.refusals import refused
from tests.media.web import drip, redirect, reply, tunnel
from tests.support.waiting import wait_until
from tokenmill.media import transport
from tokenmill.media.fetching import MAX_REDIRECTS
from tokenmill.media.limits import MIB, MediaOptions
from tokenmill.media.sources import Sources

CAP = 1000
FILE = bytes(range(250)) * 4
HEAD = b"HTTP/1.1 200 OK\r\n"


def get(url, cancelled=never, **options):
    defaults = {"max_image_bytes": CAP, "allow_private_urls": True}
    return Sources(MediaOptions(**defaults | options), cancelled).read(url).read()


def get_guarded(url):
    return Sources(MediaOptions(), never).read(url).read()


def no_fetch_is_running():
    return all(thread.name != "tokenmill-fetch" for thread in threading.enumerate())


@pytest.fixture
def site(web):
    return web.site()


@pytest.fixture
def inner_site(web, monkeypatch):
    """Makes 127.0.0.1 stand for the internet, and gives a private site on 127.0.0.2."""
    monkeypatch.setattr(transport, "is_public", lambda address: address == "127.0.0.1")
    return web.site("127.0.0.2")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-keyout key.pem -out cert.pem -subj /CN=img.test -addext subjectAltName=DNS:img.test"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


@pytest.fixture
def tls_site(web, certificate, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("key.pem"))
    web.names["img.test"] = ["127.0.0.1"]
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    return web.site(tls=context)


@pytest.mark.parametrize(
    "respond",
    [
        reply(FILE),
        reply(FILE, Content_Type="text/html"),
        reply(FILE, has_length=False),
        reply(gzip.compress(FILE), Content_Encoding="gzip"),
        reply(b"3e8\r\n" + FILE + b"\r\n0\r\n\r\n", has_length=False, Transfer_Encoding="chunked"),
    ],
    ids=["plain", "wrong-type", "no-length", "gzip", "chunked"],
)
def test_a_file_of_exactly_the_cap_arrives(site, respond):
    assert get(site.url(respond)) == FILE


def test_urls_work_as_people_paste_them(site):
    url = site.url(FILE, path="/my%20caf%C3%A9.png").replace("%20", " ").replace("%C3%A9", "é")
    assert get(f" {url.replace('http', 'HTTP')}#top\r\n") == FILE


def test_a_declared_length_over_the_cap_is_refused_before_the_body(site):
    with refused("E1301", "5000 bytes", "limit is 1000"):
        get(site.url(reply(b"", Content_Length=5000, stalls=True)))


def test_one_byte_over_the_cap_is_refused_without_waiting_for_the_end(site):
    with refused("E1301", "at least 1001 bytes", "limit is 1000"):
        get(site.url(reply(FILE + b"x", has_length=False, stalls=True)))


@pytest.mark.parametrize("layers", [1, 2])
def test_the_cap_counts_decoded_bytes_and_never_holds_them_all(site, layers):
    body = bytes(32 * MIB)
    for _ in range(layers):
        body = gzip.compress(body, 1)
    url = site.url(reply(body, Content_Encoding=", ".join(["gzip"] * layers)))
    tracemalloc.start()
    try:
        with refused("E1301"):
            get(url, max_image_bytes=MIB // 2)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "beginning", [b"HTTP/1.1 ", HEAD + b"Slow: ", HEAD + b"\r\n"], ids=["status", "header", "body"]
)
def test_a_dripping_server_is_cut_off_at_the_deadline(site, beginning):
    started = time.monotonic()
    with refused("E1303", "within 0.5 seconds"):
        get(site.url(drip(beginning)), fetch_seconds=0.5)
    assert 0.5 <= time.monotonic() - started < 10
    wait_until(no_fetch_is_running)


def test_the_deadline_covers_a_lookup_and_no_connection_follows_it(web, site):
    answer = threading.Event()
    web.names["slow.test"] = lambda: answer.wait() and ["127.0.0.1"]
    with refused("E1303", "within 0.1 seconds"):
        get(site.url(FILE, "slow.test"), fetch_seconds=0.1)
    answer.set()
    wait_until(no_fetch_is_running)
    assert web.connections == []


def test_the_images_of_a_request_share_one_deadline(site):
    with mock.patch("tokenmill.media.sources.time") as clock:
        clock.monotonic.return_value = time.monotonic() - 60
        sources = Sources(MediaOptions(allow_private_urls=True, fetch_seconds=60), never)

    def slow(handler):
        if not handler.server.closing.wait(30):
            reply(FILE)(handler)

    with refused("E1303", "within 60 seconds"):
        sources.read(site.url(slow))


def test_a_cancel_hangs_up(site):
    with pytest.raises(CancelledError):
        get(site.url(drip(HEAD + b"\r\n")), cancelled=lambda: bool(site.requests))
    assert site.answered.wait(10)


def test_redirects_are_followed_up_to_the_limit_and_their_bodies_are_not_read(site):
    url = site.url(FILE)
    for _ in range(MAX_REDIRECTS):
        url = site.url(redirect("/" + url.rpartition("/")[2], has_length=False, stalls=True))
    assert get(url) == FILE
    with refused("E1303", f"more than {MAX_REDIRECTS} times"):
        get(site.url(redirect(url)))


def test_only_http_and_data_urls_are_read(site, tmp_path):
    path = tmp_path / "own.png"
    path.write_bytes(FILE)
    for url in (str(path), path.as_uri(), "own.png", "ftp://img.test/a", "", "iVBORw0KGgo="):
        with refused("E1303", "not an http(s) or data: URL"):
            get(url)
    for target in (path.as_uri(), "data:,abc"):
        with refused("E1303", "redirects to something other"):
            get(site.url(redirect(target)))


@pytest.mark.parametrize(
    ("respond", "cause"),
    [
        (reply(b"gone", 404), "HTTP status 404"),
        (reply(FILE[:10], Content_Length=500), "broke off"),
        (reply(FILE, Content_Encoding="gzip"), "Content-Encoding"),
        (lambda handler: handler.wfile.write(b"hello\r\n"), "did not answer in HTTP"),
        (lambda handler: None, "broke off"),
        (redirect("http://[bad/"), "malformed"),
    ],
)
def test_a_servers_fault_is_named(site, respond, cause):
    with refused("E1303", cause):
        get(site.url(respond))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://", "malformed"),
        ("http://img.test:99999/", "malformed"),
        ("http://a..test/", "could not be fetched"),
        ("http://\ud800.test/", "malformed"),
        ("http://nowhere.test/", "does not resolve"),
        ("http://img.test/" + "a" * 20_000, "limit is 16384"),
    ],
    ids=range(6),
)
def test_a_urls_fault_is_named(web, url, cause):
    with refused("E1303", cause):
        get(url)


def test_a_hosts_next_address_is_tried(web, site):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", site.server_port))
        web.own(deaf)
        web.names.update({"dead.test": ["127.0.0.2"], "two.test": ["127.0.0.2", "127.0.0.1"]})
        assert get(site.url(FILE, "two.test")) == FILE
        with refused("E1303", "cannot be reached", "refused"):
            get(site.url(FILE, "dead.test"))


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "img.test", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "a@127.0.0.1"]
)
def test_loopback_is_refused_by_default_before_any_connection(web, site, host):
    web.names["img.test"] = ["127.0.0.1"]
    with refused("E1303", "private", "TOKENMILL_ALLOW_PRIVATE_URLS"):
        get_guarded(site.url(FILE, host))
    assert web.connections == []


def test_a_redirect_is_checked_too(web, site, inner_site):
    assert get_guarded(site.url(FILE)) == FILE
    with refused("E1303", "private"):
        get_guarded(site.url(redirect(inner_site.url(FILE))))
    assert inner_site.server_address not in web.connections


@pytest.mark.parametrize(
    "answers", [[["127.0.0.1"], ["127.0.0.2"]], [["127.0.0.2", "127.0.0.1"]]], ids=["turn", "mix"]
)
def test_only_a_checked_address_is_connected_to(web, site, inner_site, answers):
    web.names["img.test"] = iter(answers).__next__
    assert get_guarded(site.url(FILE, "img.test")) == FILE
    assert web.connections == [site.server_address]


def test_proxies_and_netrc_in_the_environment_are_ignored(web, site, monkeypatch, tmp_path):
    proxy = web.site()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, proxy.url(b"", path="/"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "netrc").write_text("default login server password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert get(site.url(FILE)) == FILE
    assert web.connections == [site.server_address]
    assert "Authorization" not in site.requests[0].headers


def test_credentials_go_to_their_own_host_alone(web, site):
    other = web.site()
    assert get(site.url(redirect(other.url(FILE)), "ann:s%40me@127.0.0.1")) == FILE
    assert site.requests[0].headers["Authorization"].split()[1] == str(
        base64.b64encode(b"ann:s@me"), "ascii"
    )
    assert "Authorization" not in other.requests[0].headers


def test_credentials_and_queries_stay_out_of_errors_and_logs(site, caplog):
    caplog.set_level(logging.DEBUG)
    secret = "".join(["ses", "ame"])
    bad_headers = HEAD + b"no colon\r\n\r\n" + FILE * 2
    cases = [
        (reply(b"", 403), "127.0.0.1"),
        (lambda handler: handler.wfile.write(bad_headers), "127.0.0.1"),
        (redirect(f"http://[bad/?key={secret}"), "127.0.0.1"),
        (FILE, "nowhere.test"),
        (FILE, "[bad"),
    ]
    for respond, host in cases:
        with refused("E130") as caught:
            get(site.url(respond, f"ann:{secret}@{host}") + f"?key={secret}")
        assert secret not in "".join(traceback.format_exception(caught.value))
    assert secret not in caplog.text


@pytest.mark.only_if(shutil.which("openssl"))
def test_https_checks_the_certificate_against_the_name(tls_site, monkeypatch):
    assert get(tls_site.url(FILE, "img.test")) == FILE
    with refused("E1303", "certificate"):
        get(tls_site.url(FILE))
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    with refused("E1303", "certificate"):
        get(tls_site.url(FILE, "img.test"))


@pytest.mark.only_if(shutil.which("openssl"))
def test_https_has_the_guard_and_the_deadline(tls_site):
    with refused("E1303", "private"):
        get_guarded(tls_site.url(FILE, "img.test"))
    with refused("E1303", "within 0.5 seconds"):
        get(tls_site.url(drip(HEAD + b"Slow: "), "img.test"), fetch_seconds=0.5)
    wait_until(no_fetch_is_running)


@pytest.fixture
def proxy(web):
    return web.site()


def get_through(proxy, url, **options):
    address = f"http://ann:s%40me@127.0.0.1:{proxy.server_port}"
    return get(url, **{"proxy": address, "allow_private_urls": False} | options)


def test_a_proxy_gets_the_url_and_its_own_credentials(web, proxy):
    proxy.routes["http://img.test/a"] = reply(FILE)
    assert get_through(proxy, "http://img.test/a") == FILE
    assert web.connections == [proxy.server_address]
    headers = proxy.requests[0].headers
    assert base64.b64decode(headers["Proxy-Authorization"].split()[1]) == b"ann:s@me"


@pytest.mark.only_if(shutil.which("openssl"))
def test_https_is_tunnelled_and_its_certificate_checked(web, proxy, tls_site):
    del web.names["img.test"]
    for host in ("img.test", "other.test"):
        proxy.routes[f"{host}:{tls_site.server_port}"] = tunnel(tls_site)
    assert get_through(proxy, tls_site.url(FILE, "img.test")) == FILE
    assert "Proxy-Authorization" not in tls_site.requests[0].headers
    with refused("E1303", "certificate"):
        get_through(proxy, tls_site.url(FILE, "other.test"))


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "127.0.0.1.", "0x7f.1", "[::ffff:127.0.0.1]", "own.test", "own", "a.localhost"],
)
def test_a_private_host_is_not_passed_to_the_proxy(web, proxy, site, host):
    web.names["own.test"] = ["127.0.0.1"]
    url = site.url(FILE, host)
    proxy.routes["http://img.test/a"] = redirect(url)
    for start in (url, "http://img.test/a"):
        with refused("E1303", "private"):
            get_through(proxy, start)
    assert [request.path for request in proxy.requests] == ["http://img.test/a"]


def test_private_hosts_can_be_allowed_through_a_proxy(proxy, site):
    url = site.url(b"not through the proxy")
    proxy.routes[url] = reply(FILE)
    assert get_through(proxy, url, allow_private_urls=True) == FILE


def test_a_proxys_faults_are_named_and_the_deadline_holds(proxy):
    proxy.routes["img.test:443"] = reply(b"", 407)
    proxy.routes["slow.test:443"] = drip(HEAD + b"Slow: ")
    with refused("E1303", "the proxy refused"):
        get_through(proxy, "https://img.test/a")
    with refused("E1303", "the proxy's host name does not resolve"):
        get("http://img.test/a", proxy="http://nowhere.test")
    with refused("E1303", "within 0.2 seconds"):
        get_through(proxy, "https://slow.test/a", fetch_seconds=0.2)
    wait_until(no_fetch_is_running)
