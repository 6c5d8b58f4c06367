"""Requests that cost a server as much as its limits allow: named ones, and a seeded generator."""

import base64
import io
import json
import random
from dataclasses import dataclass, field, replace

from PIL import Image

from benchmarks.inputs import english

COG, CHAT, TEXT = "/predictions", "/v1/chat/completions", "/v1/completions"


def _text(rng, size):
    words = english() * (size // len(english()) + 2)
    start = rng.randrange(len(english()))
    return words[start : start + size]


def _chat(count, content):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i in range(count | 1)]


def _prompts(rng, count, length):
    return [[rng.randrange(100, 20_000) for _ in range(length)] for _ in range(count)]


def _images(rng, count, side):
    parts = []
    for _ in range(count):
        file = io.BytesIO()
        Image.new("RGB", (side, side), tuple(rng.randbytes(3))).save(file, "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return _chat(1, [*parts, {"type": "text", "text": "Compare these."}])


def random_schema(rng, size):
    kinds = [{"type": "string", "maxLength": 500}, {"type": "integer"}, {"pattern": "^[a-f]+-.*$"}]
    keys = {f"k{rng.getrandbits(32)}": rng.choice(kinds) for _ in range(size)}
    return {"type": "object", "properties": keys, "required": list(keys)[:5]}


def _tools(rng, count):
    functions = ({"name": f"f{i}", "parameters": random_schema(rng, 3)} for i in range(count))
    return [{"type": "function", "function": each} for each in functions]


def _stops(rng, count):
    return [" the" * 255 + str(rng.randrange(10_000)) for _ in range(count)]


# Each trait has its largest size, and makes fields of a size. A request has one prompt, at most
# one constraint, and any options.
PROMPTS = {
    "characters": (30_000_000, lambda r, k: {"messages": _chat(1, _text(r, k))}),
    "escapes": (2_000_000, lambda r, k: {"messages": _chat(1, "wörd\n" * k)}),
    "messages": (9999, lambda r, k: {"messages": _chat(k, _text(r, 100))}),
    "parts": (
        59_000,
        lambda r, k: {"messages": _chat(k // 1000, [{"type": "text", "text": "a"}] * 1000)},
    ),
    "token ids": (7000, lambda r, k: {"prompt": _prompts(r, 1, k)}),
    "short prompts": (64, lambda r, k: {"prompt": _prompts(r, k, 4)}),
    "tiny prompts": (1024, lambda r, k: {"prompt": _prompts(r, k, 1)}),
    "long prompts": (16, lambda r, k: {"prompt": _prompts(r, k, 2000)}),
    "images": (32, lambda r, k: {"messages": _images(r, k, 512)}),
    "pixels a side": (8192, lambda r, k: {"messages": _images(r, 1, k)}),
}
CONSTRAINTS = {
    "early regex": (45_000, lambda r, k: {"regex": "x" * 70 + "a?" * k}),
    "late regex": (45_000, lambda r, k: {"regex": "[0-9]{66}" + ".?" * k}),
    "slow regex": (30, lambda r, k: {"regex": f"(.*[a-m].{{{k}}}[n-z])+"}),
    "properties": (15_000, lambda r, k: {"json_schema": random_schema(r, k)}),
    "choices": (10_000, lambda r, k: {"choices": [_text(r, 80) for _ in range(k)]}),
    "tools": (128, lambda r, k: {"tools": _tools(r, k), "tool_choice": "required"}),
}
OPTIONS = {
    "n": (16, lambda r, k: {"n": k}),
    "logprobs": (20, lambda r, k: {"logprobs": k}),
    "echo": (1, lambda r, k: {"echo": True}),
    "truncate": (1, lambda r, k: {"truncate": "left"}),
    "max_tokens": (4000, lambda r, k: {"max_tokens": k}),
    "stops": (128, lambda r, k: {"stop": _stops(r, k)}),
    "biases": (1024, lambda r, k: {"logit_bias": {str(100 + i): 1 for i in range(k)}}),
    "penalties": (1, lambda r, k: {"frequency_penalty": 1, "repetition_penalty": 1.3}),
    "top_k": (40_000, lambda r, k: {"top_k": k, "top_p": 0.999, "temperature": 50}),
}
_TRAITS = PROMPTS | CONSTRAINTS | OPTIONS


@dataclass(frozen=True)
class Costly:
    sizes: dict = field(default_factory=dict)
    is_cog: bool = False
    reading: str = "whole"
    """`whole`, `stream`, `unread` for a stream that nobody reads, or `stalled` for an upload."""
    copies: int = 1
    turns: int = 1
    """It gets so many times as long as the others, to reach its costly part."""

    def __str__(self):
        traits = ", ".join(f"{name} {size:,}" for name, size in self.sizes.items())
        copies = f"{self.copies} at once: " * (self.copies > 1)
        return f"{copies}{traits or 'none'} ({'Cog' if self.is_cog else 'OpenAI'}, {self.reading})"

    def encode(self, rng):
        """The path, the body and the headers."""
        fields = {"messages": _chat(1, "Tell a story."), "max_tokens": 200, "seed": 0}
        for name, size in self.sizes.items():
            fields |= _TRAITS[name][1](rng, size)
        if self.sizes.keys().isdisjoint(CONSTRAINTS):
            fields["min_tokens"] = fields["max_tokens"]
        if "prompt" in fields:
            del fields["messages"]
            fields = {k: v for k, v in fields.items() if not k.startswith("tool")}
        return encode(fields, self.is_cog, self.reading in ("stream", "unread"))


def encode(fields, is_cog, is_stream):
    headers = {"Content-Type": "application/json"}
    if (is_cog or "messages" in fields) and fields.pop("echo", False):
        fields["prompt_logprobs"] = True
    if is_cog:
        if "prompt" in fields:
            fields["prompt_token_ids"] = fields.pop("prompt")[0]
        if "n" in fields:
            fields["output_format"] = "jsonl" if is_stream else "json"
        headers |= {"Accept": "text/event-stream"} if is_stream else {}
        return COG, json.dumps({"input": fields}).encode(), headers
    if "messages" in fields and "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    body = json.dumps(fields | {"stream": is_stream}).encode()
    return CHAT if "messages" in fields else TEXT, body, headers


NAMED = [
    Costly(copies=0),
    Costly({"early regex": 45_000}, is_cog=True),
    Costly({"late regex": 45_000, "n": 16}),
    Costly({"long prompts": 16, "n": 16, "echo": 1, "logprobs": 20}),
    Costly({"long prompts": 16}),
    Costly({"token ids": 7000, "n": 16, "max_tokens": 1000}, reading="stream", turns=4),
    Costly({"tiny prompts": 1024, "max_tokens": 4000}),
    Costly({"n": 16, "logprobs": 20}, reading="unread"),
    Costly({"n": 16, "logprobs": 20}, is_cog=True, reading="unread"),
    Costly({"characters": 30_000_000}, reading="stalled", copies=16),
    Costly({"properties": 5, "max_tokens": 2}, copies=200),
    Costly({"properties": 1000, "max_tokens": 2}, copies=200),
    Costly({"tiny prompts": 1024, "properties": 3000, "biases": 1024}),
    Costly({"short prompts": 64, "n": 16}),
    *(
        Costly({name: PROMPTS[name][0], "truncate": 1}, is_cog)
        for name in ("messages", "parts", "escapes")
        for is_cog in (False, True)
    ),
    Costly({"pixels a side": 8192}),
    Costly({"images": 32}),
]


def draw(rng):
    names = [rng.choice(list(PROMPTS)), *rng.sample(list(CONSTRAINTS), rng.random() < 0.4)]
    names += [name for name in OPTIONS if rng.random() < 0.4]
    sizes = {name: _size(rng, name) for name in names}
    return Costly(sizes, rng.random() < 0.4, rng.choice(["whole", "stream", "unread"]))


def vary(rng, costly):
    """Changes two traits, and may change the route."""
    sizes = dict(costly.sizes)
    for name in rng.sample(sorted(sizes.keys() | OPTIONS.keys()), 2):
        sizes[name] = _size(rng, name)
    return replace(costly, sizes=sizes, is_cog=costly.is_cog != (rng.random() < 0.2))


def _size(rng: random.Random, name):
    """Often the limit itself, and otherwise any order of magnitude."""
    most = _TRAITS[name][0]
    return most if rng.random() < 0.5 else round(most ** rng.random())
