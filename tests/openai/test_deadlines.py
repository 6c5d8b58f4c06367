"""A client that stalls loses its connection, and one that waits for its answer does not."""

import asyncio
import socket
import time
from contextlib import closing, suppress
from threading import Event

import pytest
from starlette.responses import Response, StreamingResponse

from tokenmill.entrypoints.http import server
from tokenmill.entrypoints.http.guard import Guard
from tokenmill.entrypoints.http.sockets import listen
from tokenmill.runtime.settings import Settings

PATIENCE = 0.2
HEAD = b"POST /echo HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture
def has_ended():
    return Event()


@pytest.fixture
def connection(monkeypatch, has_ended):
    async def echo(request):
        body = await request.body()
        await asyncio.sleep(8 * PATIENCE if body == b"wait" else 0)
        return Response(body[:4])

    async def pieces():
        try:
            while True:
                yield b"a" * 2**16
                await asyncio.sleep(0)
        finally:
            has_ended.set()

    async def endless(request):
        return StreamingResponse(pieces())

    monkeypatch.setattr(server, "PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(server, "_KEEP_ALIVE_SECONDS", 20 * PATIENCE)
    app = Guard(Settings()).application([("POST", "/echo", echo), ("GET", "/endless", endless)])
    with (
        closing(server.HttpServer(listen("127.0.0.1", 0, "the test"), app)) as running,
        socket.create_connection(("127.0.0.1", running.port), timeout=60) as connection,
    ):
        yield connection


def until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(4096):
            received += piece
    return received


@pytest.mark.parametrize(
    "sent", [b"", HEAD[:20], HEAD % 9, HEAD % 2**20 + b"a" * (2**20 - 1)], ids=len
)
def test_a_request_that_stops_midway_is_cut_off(connection, sent):
    connection.sendall(sent)
    assert until_closed(connection) == b""


@pytest.mark.parametrize("start", [HEAD[:-6], HEAD % 2**20, HEAD % 0 + HEAD[:-6]], ids=len)
def test_a_trickle_is_cut_off(connection, start):
    connection.sendall(start)
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"1")
            time.sleep(PATIENCE / 10)


def test_a_slow_answer_arrives_and_the_idle_connection_is_closed(connection):
    connection.sendall(HEAD % 4 + b"wait")
    assert until_closed(connection).endswith(b"wait")


def test_a_reply_that_nobody_reads_is_ended(connection, has_ended):
    connection.sendall(b"GET /endless HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert has_ended.wait(60)
