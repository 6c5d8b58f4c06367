"""As much of the Hugging Face Hub as a download needs, on loopback."""

import hashlib
import json
import math
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from tests.support.server import loopback_server

COMMIT = "c0" * 20


class FakeHub:
    def __init__(self, models):
        self.models = models
        """Model id to file name to content. Models of the owner `gated` refuse their files."""
        self.serve_bytes = None
        """No byte of a file past this position is sent."""
        self.honours_ranges = True
        self.damages = None
        """Files whose names end in this arrive backwards."""
        self.refusal = None
        """A status, and a test of the method and path that get it, with no code that says why."""
        self.num_refusals = math.inf
        self.cdn = None
        """Another hub, to which a request for the weights' bytes is redirected."""
        self.has_siblings = True
        self.commit_on_page = COMMIT
        self.tokens = set()
        self.sent = {}
        self.num_requests = 0

    @contextmanager
    def running(self):
        with loopback_server(type("Handler", (_Handler,), {"hub": self})) as self.url:
            yield self


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.hub.num_requests += 1
        self.hub.tokens.add(self.headers.get("Authorization"))
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        model, rest = "/".join(parts[:2]), parts[2:]
        files = self.hub.models.get(model)
        refusal = self.hub.num_refusals > 0 and self.hub.refusal
        if refusal and refusal[1](self.command, self.path):
            self.hub.num_refusals -= 1
            self._answer(refusal[0], b"No.")
        elif files is None:
            self._answer(404, headers={"X-Error-Code": "RepoNotFound"})
        elif rest[1:] and rest[1] not in ("main", "v1", "refs%2Fpr%2F1", COMMIT):
            self._answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif rest[:1] == ["tree"]:
            is_deep = "recursive=true" in self.path.lower()
            entries = [_entry(*file) for file in files.items() if is_deep or "/" not in file[0]]
            self._answer(200, json.dumps(entries).encode())
        elif rest[:1] != ["resolve"]:
            page = {"id": model, "sha": self.hub.commit_on_page}
            if self.hub.has_siblings:
                page["siblings"] = [{"rfilename": name} for name in files]
            self._answer(200, json.dumps(page).encode())
        elif model.startswith("gated/"):
            self._answer(401, headers={"X-Error-Code": "GatedRepo"})
        elif self.hub.cdn and self.command == "GET" and self.path.endswith(".safetensors"):
            self._answer(302, headers={"Location": self.hub.cdn.url + self.path})
        elif (name := "/".join(rest[2:])) in files:
            self._send_file(name, files[name])
        else:
            self._answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def _send_file(self, name, content):
        hub = self.hub
        wanted = self.headers.get("Range") if hub.honours_ranges else None
        first, last = (wanted or "0-").removeprefix("bytes=").split("-")
        start, stop = int(first), int(last) + 1 if last else len(content)
        is_damaged = hub.damages is not None and name.endswith(hub.damages)
        body = (content[::-1] if is_damaged else content)[:stop][start : hub.serve_bytes]
        entry = _entry(name, content)
        headers = {
            "X-Repo-Commit": COMMIT,
            "ETag": (entry.get("lfs") or entry)["oid"],
            "Content-Length": min(stop, len(content)) - start,
        }
        if self.command == "GET":
            hub.sent[name] = hub.sent.get(name, 0) + len(body)
        self._answer(206 if wanted else 200, body, headers)

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _entry(name, content):
    blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": blob}
    if name.endswith((".safetensors", ".gguf")):
        digest = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
    return entry
