"""Web servers on loopback, with made-up host names. Nothing else can be resolved or reached."""

import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        with suppress(OSError):
            self.server.routes[self.path.partition("?")[0]](self)
        self.server.answered.set()

    do_CONNECT = do_GET

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address, tls):
        super().__init__((address, 0), _Handler)
        self.scheme = "https" if tls else "http"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.routes = {}
        self.requests = []
        self.answered = threading.Event()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, respond, host=None, path=None):
        """`respond` is a file's content, or a function of the request's handler."""
        path = path or f"/{len(self.routes)}"
        self.routes[path] = reply(respond) if isinstance(respond, bytes) else respond
        return f"{self.scheme}://{host or self.server_address[0]}:{self.server_port}{path}"

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Web:
    def __init__(self, monkeypatch):
        self.names = {}
        """Host name to addresses, or to a function that gives them."""
        self.connections = []
        self._sites = []
        self._own = set()
        resolve, connect = socket.getaddrinfo, socket.socket.connect

        def resolve_made_up(host, port, **options):
            answer = self.names.get(host, [host])
            return [
                route
                for address in (answer() if callable(answer) else answer)
                for route in resolve(address, port, **options, flags=socket.AI_NUMERICHOST)
            ]

        def connect_to_own(connection, address):
            self.connections.append(address)
            assert address in self._own, f"{address} is no server of this test"
            connect(connection, address)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_made_up)
        monkeypatch.setattr(socket, "getfqdn", lambda name: name)
        monkeypatch.setattr(socket.socket, "connect", connect_to_own)

    def site(self, address="127.0.0.1", tls=None):
        site = Site(address, tls)
        self._sites.append(site)
        self.own(site.socket)
        return site

    def own(self, bound):
        self._own.add(bound.getsockname())

    def close(self):
        for site in self._sites:
            site.close()


def reply(body, status=200, *, has_length=True, stalls=False, **headers):
    def respond(handler):
        handler.send_response(status)
        lengths = {"Content_Length": len(body)} if has_length else {}
        for name, value in (lengths | headers).items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(body)
        if stalls:
            handler.server.closing.wait()

    return respond


def redirect(target, **options):
    return reply(b"", 302, Location=target, **options)


def drip(beginning):
    """Sends `beginning`, and then a byte now and then for as long as anyone listens."""

    def respond(handler):
        handler.wfile.write(beginning)
        while not handler.server.closing.wait(0.02):
            handler.wfile.write(b"x")

    return respond


def tunnel(site):
    """A proxy's answer to CONNECT: it passes bytes to and from `site`."""

    def respond(handler):
        with socket.socket() as far:
            far.connect(site.server_address)
            handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: handler.connection, handler.connection: far}
            while piece := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[ready].sendall(piece)

    return respond
