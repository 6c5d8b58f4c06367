"""Inputs long enough to be parsed in steps."""

import _thread
import json
import queue

from tokenmill.entrypoints.cog import image_inputs
from tokenmill.inputs.json_steps import LONG_TEXT


def test_they_arrive_whole(server):
    message = {"role": "user", "content": 'é🦩\n"\\', "ignored": "a\n" * LONG_TEXT}
    result = server.predict(messages=[message], dry_run=True)
    assert message["content"] in result.metrics["rendered_prompt"]


def test_only_a_call_with_no_python_caller_is_parsed_in_steps(monkeypatch):
    stepped, text = queue.Queue(), "1" + " " * LONG_TEXT
    monkeypatch.setattr(json, "loads", json.loads)
    monkeypatch.setattr(image_inputs, "parse_in_steps", stepped.put)
    image_inputs.parse_long_ones_in_steps()
    assert json.loads(text) == 1
    assert stepped.empty()
    _thread.start_new_thread(json.loads, (text,))
    assert stepped.get(timeout=30) is text
