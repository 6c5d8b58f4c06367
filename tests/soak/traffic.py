"""Seeded requests. Each is a function of its number, so a failure can be sent again by itself."""

import base64
import io
import json
import random
from functools import cache

import torch
from PIL import Image

from tests.media.payloads import payload_of
from tests.media.tiny_vision import HIDDEN_SIZE
from tests.soak.setups import RANKS

WORDS = [
    "the",
    "mill",
    "turns",
    "slowly",
    "river",
    "42",
    "café",
    "世界",
    "🦩",
    "مرحبا",
    "\n",
    "yes",
]
ODD_TEXTS = ["", " ", "\0", "\r\n", "\ufffd", "\u202e", "e" + "\u0301" * 300, "{", "{prompt}", "%s"]
ODD_TEXTS += ["<image>", "<end_of_utterance>", "<|im_start|>", "{{ 1/0 }}", "cancelled", "null"]
ODD_TEXTS += ["[" * 5000, "a" * 3000, " a" * 600, "data:text/plain;base64,/w==", "\\ud800"]
ODD_INTEGERS = [
    -(2**63),
    -2,
    -1,
    0,
    1,
    2,
    3.0,
    20,
    21,
    511,
    512,
    513,
    2**31,
    2**53,
    2**64 - 1,
    1e30,
]
ODD_NUMBERS = [-1e308, -2, -1e-30, 0, 5e-324, 1e-30, 1e-6, 0.01, 0.999999, 1, 2, 100, 3e38, 1e308]

POINT = {
    "type": "object",
    "properties": {"x": {"type": "boolean"}, "y": {"enum": [1, "two"]}},
    "required": ["x"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "move", "parameters": POINT}}
CONSTRAINTS = {
    "json_schema": [POINT, json.dumps(POINT), {"type": "array", "items": {"type": "null"}}],
    "regex": ["[a-f]{3,9}", "(yes|no)( 🦩)?", r"\d+"],
    "choices": [["yes", "no"], ["世界", "世"], '["a"]'],
}
ODD_VALUES = {
    "prompt_template": ["{prompt}", "{system_prompt}{prompt}{prompt}", '{"a": {prompt}}'],
    "json_schema": [{}, {"$ref": "#"}, {"type": "integer", "minimum": 2, "maximum": 1}, "false"],
    "regex": ["(", "(a*)*b", "a{0}", r"[^\s\S]", "(?=a)", r"\xff", "a{99999999}"],
    "choices": [[], [""], ["a"] * 10_001, ["<end_of_utterance>"]],
    "tools": [[], [{}], [TOOL, TOOL], [{"type": "function", "function": {"name": ""}}]],
    "tool_choice": ["required", "none", "move", {}, {"function": {"name": "absent"}}],
    "stop_sequences": [",", "a,,b", [], [""], ["e", " "], ["x"] * 129, ["x" * 1025]],
    "lora": [*RANKS, "dora", "..", "a/", "../loras/a", "owner/name"],
    "truncate": ["left", "right"],
}
RIVALS = [
    {"prompt", "system_prompt", "prompt_template", "messages", "image", "prompt_embeds"},
    {*CONSTRAINTS, "tools", "tool_choice", "stop_sequences"},
    {"max_tokens", "max_new_tokens"},
]
BAD = [
    ({"prompt": ""}, "E1001"),
    ({"prompt": " a" * 2000}, "E1002"),
    ({"prompt_template": "no slot"}, "E1003"),
    ({"top_p": 7}, "E1100"),
    ({"min_tokens": 900, "max_tokens": 4}, "E1101"),
    ({"max_new_tokens": 1, "max_tokens": 2}, "E1102"),
    ({"image": "data:image/png;base64,AAAA"}, "E1302"),
    ({"prompt": "", "prompt_embeds": "AAAA"}, "E1401"),
    ({"regex": "("}, "E1501"),
    ({"lora": "absent"}, "E1601"),
    ({"lora": "dora"}, "E1602"),
]


@cache
def picture(number):
    rng = random.Random(number)
    size = rng.choice([(1, 1), (40, 30), (3, 90), (64, 64)])
    file = io.BytesIO()
    image = Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
    image.save(file, rng.choice(["PNG", "JPEG", "WEBP"]))
    return file.getvalue()


class Traffic:
    def __init__(self, pictures_url, seed):
        self._pictures_url = pictures_url
        self._seed = seed

    def rng(self, purpose, number):
        return random.Random(f"{self._seed} {purpose} {number}")

    def good(self, number, has_vision=True):
        """A request that must succeed. Its seed is its number."""
        rng = self.rng("lora", number)
        inputs = self._plain(number, has_vision)
        if rng.random() < 0.5 and inputs.get("min_tokens", 0) < 100:
            inputs["lora"] = rng.choice([*RANKS, "changing"])
            inputs["lora_scale"] = rng.choice([1, 1, 0.5, -1])
        return inputs

    def _plain(self, number, has_vision):
        rng = self.rng("good", number)
        if number % 250 < 12:  # admitted while short, these outgrow the pool together
            return {"seed": number, "prompt": "A", "min_tokens": 110, "max_tokens": 120}
        inputs = {"seed": number, "max_tokens": rng.choice([1, 4, 8, 8, 16, 16, 32])}
        inputs |= self._subject(rng, has_vision)
        if rng.random() < 0.15:
            name = rng.choice([*CONSTRAINTS, "tools"])
            if name == "regex" and rng.random() < 0.3:  # A new grammar takes a new process.
                return inputs | {name: f"[a-f]{{3,9}}|{number}"}
            if name != "tools":
                return inputs | {name: rng.choice(CONSTRAINTS[name])}
            if "prompt" in inputs and "image" not in inputs and "prompt_template" not in inputs:
                return inputs | {"tools": [TOOL], "tool_choice": rng.choice(["auto", "required"])}
        options = {
            "temperature": rng.choice([0, 1.5]),
            "top_k": 40,
            "top_p": 0.5,
            "min_p": 0.1,
            "presence_penalty": 1,
            "frequency_penalty": -1,
            "repetition_penalty": 1.3,
            "stop_sequences": ["ing", "th"],
            "min_tokens": 1,
            "logprobs": rng.choice([0, 3]),
            "output_special_tokens": True,
        }
        inputs |= dict(rng.sample(sorted(options.items()), rng.randrange(4)))
        if "prompt" in inputs and "image" not in inputs and rng.random() < 0.03:
            inputs[rng.choice(["prompt_logprobs", "dry_run"])] = True
        return inputs

    def bad(self, number, has_vision=True):
        """A request and the code that it must get."""
        changes, code = self.rng("bad", number).choice(BAD)
        if "image" in changes and not has_vision:
            code = "E1304"
        return {"prompt": "Hello", "seed": number} | changes, code

    def odd(self, number, schemas):
        """A good request with a few inputs set to anything that Cog's schema lets through."""
        rng = self.rng("odd", number)
        inputs = self.good(number)
        # In turn, so that even a short run changes every input.
        names = [list(schemas)[number % len(schemas)], *rng.sample(list(schemas), rng.randrange(3))]
        if rng.random() < 0.8:  # or most would end at the first check of combinations
            for rivals in RIVALS:
                if rivals & set(names):
                    inputs = {name: inputs[name] for name in inputs if name not in rivals}
            if not {"messages", "prompt_embeds"} & {*inputs, *names}:
                inputs.setdefault("prompt", words(rng))
            if "tool_choice" in names:
                inputs["tools"] = [TOOL]
        return inputs | {name: self._odd_value(rng, name, schemas[name]) for name in names}

    def _subject(self, rng, has_vision):
        text = words(rng)
        kind = rng.choices(
            ["prompt", "system", "raw", "chat", "image", "embeds"], [8, 4, 2, 4, has_vision, 1]
        )
        match kind[0]:
            case "system":
                return {"prompt": text, "system_prompt": "You are a miller. " * rng.choice([1, 8])}
            case "raw":
                return {"prompt": text, "prompt_template": "Q: {prompt}\nA:"}
            case "chat":
                roles = ["user", "assistant"] * rng.randrange(3) + ["user"]
                return {"messages": [{"role": role, "content": words(rng)} for role in roles]}
            case "image":
                return {"prompt": text, "image": self._image(rng)}
            case "embeds":
                return {"prompt_embeds": embeddings(rng, rng.randrange(1, 40), HIDDEN_SIZE)}
        return {"prompt": text}

    def _image(self, rng):
        number = rng.randrange(100)
        if rng.random() < 0.5:
            return f"{self._pictures_url}/{number}"
        return f"data:image/png;base64,{base64.b64encode(picture(number)).decode()}"

    def _odd_value(self, rng, name, schema):
        kind = rng.choice(schema.get("anyOf", [schema]))["type"]
        if kind == "boolean":
            return True
        if kind in ("integer", "number"):
            odd, tame = (ODD_INTEGERS, [1, 2]) if kind == "integer" else (ODD_NUMBERS, [1e-2, 1])
            return rng.choice(rng.choice([odd, odd, tame]))
        if rng.random() < 0.2:
            return rng.choice(ODD_TEXTS)
        if name == "image":
            images = [self._image(rng), f"{self._pictures_url}/missing", "data:,", "a.png"]
            return rng.choice([*images, images[:1] * rng.choice([0, 2, 9, 2000])])
        if name == "prompt_embeds":
            rows, width = rng.choice([0, 1, 511, 512]), rng.choice([HIDDEN_SIZE, HIDDEN_SIZE, 1])
            return embeddings(rng, rows, width, scale=rng.choice([0, 1, 1e4, float("nan")]))
        if name == "messages":
            messages = [self._odd_message(rng) for _ in range(rng.choice([0, 1, 2, 5]))]
            return json.dumps(messages) if kind == "string" else messages
        known = ODD_VALUES.get(name, ODD_TEXTS) + CONSTRAINTS.get(name, [])
        return rng.choice(known + [[TOOL]] * 3 * (name == "tools"))

    def _odd_message(self, rng):
        parts = [{"type": "text", "text": rng.choice(ODD_TEXTS)}, {"type": "audio"}, None]
        parts += [{"type": "image_url", "image_url": {"url": self._image(rng)}}]
        content = rng.choice([words(rng), rng.choice(ODD_TEXTS), None, 7, rng.sample(parts, 1)])
        message = {"role": rng.choice(["system", "user", "user", "assistant", "tool", "x"])}
        if rng.random() < 0.2:
            arguments = rng.choice(["{}", "{", {"x": True}])
            message["tool_calls"] = [{"function": {"name": "move", "arguments": arguments}}]
        return message | {"content": content}


def is_cut_short(inputs, result):
    """As plain text, a constrained answer or a call that has not ended by itself is an error."""
    return result.code == "E1503" and not inputs.keys().isdisjoint({*CONSTRAINTS, "tools"})


def words(rng):
    return "A " + " ".join(rng.choices(WORDS, k=rng.choice([1, 3, 10, 25])))


def embeddings(rng, rows, width, scale=1.0):
    generator = torch.Generator().manual_seed(rng.randrange(2**32))
    return payload_of(torch.randn(rows, width, generator=generator) * scale)
