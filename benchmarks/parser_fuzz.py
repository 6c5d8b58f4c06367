"""Fuzzes the parsers of thinking and of tool calls, in the format of each chat template.

    python -m benchmarks.parser_fuzz FOLDER... [--turns 100]

A seeded writer strings together pieces of the format's own markup, as far as the grammar lets it.
A turn must read the same however it is cut, and a call that the grammar has let end must be whole
and fit its schema. Last, long runs of one piece show whether time grows faster than length.
"""

import argparse
import random
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import jsonschema_rs
import numpy as np

from benchmarks.round_trip import MismatchError, Pieces, processor_of, tokenizer_for
from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update
from tokenmill.errors import RequestError
from tokenmill.output.call_format import ID
from tokenmill.output.processor import OutputOptions, OutputProcessor

_PROPERTIES = {"s": {"type": "string"}, "n": {"type": "number"}, "x": {}}
SCHEMA = {"type": "object", "properties": _PROPERTIES, "additionalProperties": {"type": "string"}}
_TOOLS = [{"name": "f", "parameters": SCHEMA}]
_SMALL = [*"\n\n \"'\\,:=()[]{}<>/é🦩fsnx7", "\\n", "True", "null", "1e999", "-0.5", "</b>", ", "]
_ENDS = ['"', '": "', '"}', "}"]
"""Without these, most turns would never leave their first string."""
_MAX_TOKENS = 300


def outcome(options: OutputOptions, pieces: list[bytes], reason: str) -> dict[str, Any]:
    """All that a caller gets for an output that comes in these pieces."""
    spelled: Any = Pieces(enumerate(pieces))
    options = replace(options, token_bytes=spelled, hidden_ids=frozenset())
    processor = OutputProcessor(options, Generation(lambda _: None))
    updates = [*(Update([Token(i)]) for i in spelled), Update([], reason)]  # type: ignore[arg-type]
    deltas = list(map(processor.process, updates))
    streamed: dict[int, str] = {}
    for call in (call for delta in deltas for call in delta.tool_calls):
        streamed[call.index] = streamed.get(call.index, "") + (call.name or "") + call.arguments
    fields = ("text", "reasoning", "content")
    texts = {field: "".join(getattr(delta, field) for delta in deltas) for field in fields}
    return texts | {"streamed": streamed, "calls": processor.tool_calls}


class Fuzzer:
    def __init__(self, source: str) -> None:
        self._tokenizer = tokenizer_for(source)
        processor = processor_of(self._tokenizer)
        asked = [{}, *({"tools": _TOOLS, "tool_choice": c} for c in ("auto", "required"))]
        self._requests = [processor.validate({"prompt": "Hi"} | inputs) for inputs in asked]
        output = self._requests[1].output
        assert output.calls
        assert output.reasoning
        self._format, self._thinking = output.calls.format, output.reasoning.format
        self.formats = (self._format, self._thinking)
        markup = (*self._format.spellings, *self._thinking.markers)
        self._markup = [text.replace(ID, "0") for text in markup if text]
        self._opening = (self._format.openers[0] + "f" + self._format.infixes[0]).replace(ID, "0")

    def turn(self, seed: int) -> int:
        """Returns the number of calls. Raises `MismatchError`."""
        draw = random.Random(seed)
        validated = draw.choice(self._requests)
        token_ids, reason = self._write(validated.request, draw)
        tokens = [validated.output.token_bytes[i] for i in token_ids]
        data = b"".join(tokens)
        cuts = sorted(draw.choices(range(len(data) + 1), k=8))
        singly = [data[i : i + 1] for i in range(len(data))]
        some = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
        whole, *others = (
            outcome(validated.output, p, reason) for p in ([data], tokens, singly, some)
        )
        if any(other != whole for other in others):
            raise MismatchError(f"seed {seed}: the reading depends on the cuts of {data!r}")
        if reason == "eos" and len(whole["streamed"]) != len(whole["calls"]):
            raise MismatchError(f"seed {seed}: a call is not whole in {data!r}")
        is_held = validated.request.new_matcher and not whole["reasoning"]
        for call in whole["calls"] if is_held else ():
            if not jsonschema_rs.is_valid(SCHEMA, call["arguments"]):
                raise MismatchError(f"seed {seed}: {call} breaks its schema, from {data!r}")
        return len(whole["calls"])

    def _write(self, request: Any, draw: random.Random) -> tuple[list[int], str]:
        matcher = request.new_matcher() if request.new_matcher else None
        token_ids: list[int] = []
        wanted: list[int] = []
        end = request.end_token_ids[0]
        while len(token_ids) < _MAX_TOKENS and not (matcher and matcher.is_complete()):
            mask = matcher.allowed() if matcher else None
            allowed = np.ones(self._tokenizer.vocab_size, bool)
            if mask is not None:
                allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").astype(bool)
            if allowed[end] and not wanted and draw.random() < 0.1:
                return token_ids, "eos"
            allowed[list(request.end_token_ids)] = False
            for _ in range(20):
                if wanted and allowed[wanted[0]]:
                    break
                wanted = self._tokenizer.encode(self._piece(draw))
            else:
                if not allowed.any():
                    return token_ids, "eos"
                wanted = [int(draw.choice(np.flatnonzero(allowed)))]
            token_ids.append(wanted.pop(0))
            if matcher:
                matcher.accept(token_ids[-1])
        return token_ids, "eos" if len(token_ids) < _MAX_TOKENS else "length"

    def _piece(self, draw: random.Random) -> str:
        kinds = [_SMALL, self._markup, _ENDS, [self._opening]]
        text = draw.choice(draw.choices(kinds, [4, 4, 1, 1])[0])
        return text[: draw.randint(1, len(text))] if draw.random() < 0.15 else text

    def growth(self, count: int) -> tuple[float, str]:
        """The most that CPU time grows for a run eight times as long, and that run's piece."""
        notation, output = self._format.notation, self._requests[1].output
        begun = self._thinking.end + self._opening + (notation.key_open if notation else '{"')
        value = (notation.value_open, notation.string_open + notation.quote) if notation else ()
        number, string = (
            f"{begun}{k}{v}" for k, v in zip("ns", value or ('": ', '": "'), strict=True)
        )
        runs = [(self._thinking.start + "a", text) for text in (" ", self._opening)]
        runs += [(begun, "key"), (number, "777"), (string, "a"), (string, "</")]

        def seconds(start: str, piece: str, times: int) -> float:
            began = time.process_time()
            outcome(output, [start.encode(), *[piece.encode()] * times], "eos")
            return time.process_time() - began

        return max((seconds(*run, 8 * count) / seconds(*run, count), run[1]) for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--turns", type=int, default=100, help="for each distinct format")
    parser.add_argument("--run", type=int, default=2000, help="pieces in the shorter run, or 0")
    options = parser.parse_args()
    seen = set()
    for path in sorted(path for folder in options.folders for path in folder.glob("*.jinja")):
        try:
            fuzzer = Fuzzer(path.read_text("utf-8"))
            if fuzzer.formats in seen:
                continue
            seen.add(fuzzer.formats)
            result = f"{sum(map(fuzzer.turn, range(options.turns)))} calls"
            if options.run:
                result += ", at most {:.0f} times the time for 8 times {!r}".format(
                    *fuzzer.growth(options.run)
                )
        except (MismatchError, RequestError) as error:
            result = f"FAILED: {error}"
        print(f"{path.stem}: {result}", flush=True)


if __name__ == "__main__":
    main()
