"""predict.py with faults that a prompt sets off."""

import json
import logging
import re
import runpy
import time
from concurrent.futures import CancelledError
from pathlib import Path

from tokenmill.engine.core import EngineCore
from tokenmill.entrypoints.cog import image_inputs
from tokenmill.entrypoints.cog.schema import predictor_file
from tokenmill.errors import Code, DeviceLostError, RequestError
from tokenmill.output import processor
from tokenmill.processing.processor import InputProcessor
from tokenmill.runtime import telemetry

Predictor = runpy.run_path(str(predictor_file()))["Predictor"]

validate, logprobs_entry, loads = InputProcessor.validate, processor.logprobs_entry, json.loads


def slow_loads(text, **options):
    """coglet parses the inputs with this before it calls `predict`."""
    if isinstance(text, str) and (gate := re.search('"wait for (.*?)"', text)):
        logging.getLogger("tokenmill").info("coglet waits for %s", gate[1])
        while not Path(gate[1]).exists():
            time.sleep(0.01)
    return loads(text, **options)


def faulty_validate(self, inputs, cancelled, *others):
    prompt = inputs.get("prompt", "")
    if prompt.startswith("crash"):
        raise KeyError(prompt)
    if prompt.startswith("quote"):
        raise RequestError(Code.INVALID_ARGUMENT, f"{prompt} is no good.")
    if prompt == "hang":
        logging.getLogger("tokenmill").info("validation hangs")
        while not cancelled():
            time.sleep(0.01)
        logging.getLogger("tokenmill").info("validation let go")
        raise CancelledError
    if prompt == "lose the device":
        EngineCore.step = lose_device
    return validate(self, inputs, cancelled, *others)


def lose_device(self):
    raise DeviceLostError("The device is gone.")


def faulty_logprobs_entry(token, *arguments):
    entry = logprobs_entry(token, *arguments)
    if len(entry["top"]) == 13:
        raise ZeroDivisionError
    if len(entry["top"]) == 7:
        entry["padding"] = "x" * 2**20
    return entry


image_inputs._loads = slow_loads
InputProcessor.validate = faulty_validate
processor.logprobs_entry = faulty_logprobs_entry
telemetry.STATS_SECONDS = 0.2
