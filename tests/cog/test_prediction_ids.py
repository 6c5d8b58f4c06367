"""Cog attaches a stream by the prediction's id, so two with one id would share an answer."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import TIMEOUT, as_in_an_image, running_server
from tests.support.waiting import wait_until
from tokenmill.entrypoints.cog.schema import predictor_file

CLIENTS, ROUNDS, PIPELINED = 8, 100, 100
# Cog logs the id with the unknown input, and then refuses the other one at no cost.
BODY = json.dumps({"input": {"misspelt": 1, "max_tokens": "many"}})
REQUEST = (
    "POST /predictions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    f"Content-Length: {len(BODY)}\r\n\r\n{BODY}"
).encode()


def send_many(port):
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as connection:
        for _ in range(ROUNDS):
            connection.sendall(REQUEST * PIPELINED)
            answers = b""
            while answers.count(b"HTTP/1.1 422") < PIPELINED:
                more = connection.recv(2**20)
                assert more, "The server closed the connection."
                answers += more


def test_requests_that_arrive_together_in_an_image_get_different_ids(tiny_model, tmp_path):
    start = as_in_an_image(tmp_path, predictor_file())
    start["env"]["TOKIO_WORKER_THREADS"] = "8"
    with running_server(tiny_model, **start) as server, ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(send_many, [server.port] * CLIENTS))
        total = CLIENTS * ROUNDS * PIPELINED
        wait_until(lambda: server.log().count("pred_") >= total, "every id in the log")
        assert len(set(re.findall(r"pred_[0-9a-f]+", server.log()))) == total
