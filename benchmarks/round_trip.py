"""Whether a model's thinking and tool calls are read back as its chat template writes them.

    python -m benchmarks.round_trip FOLDER...

Each `*.jinja` in the folders prints an assistant's turn with calls. The grammar has to allow that
turn token by token, and the parser has to give the calls back wherever the text is cut.
"""

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenmill.backends.step import Token
from tokenmill.chat.template import ChatTemplate
from tokenmill.engine.generation import Generation, Update
from tokenmill.errors import RequestError, SetupError
from tokenmill.output.call_format import common_start
from tokenmill.output.processor import OutputOptions, OutputProcessor
from tokenmill.output.reasoning import Phase, ReasoningOptions
from tokenmill.processing.processor import InputProcessor, Limits, ValidatedRequest
from tokenmill.tokenizer.pretrained import TokenizerFiles
from tokenmill.tokenizer.token_bytes import Decoding
from tokenmill.tokenizer.tokenizer import Tokenizer

ENDS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<sep>"),
    *("<|call|>", "<|return|>", "<turn|>", "<|tool_response>", "<|observation|>", "<seed:eos>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|message_sep|>", "<|tools_suffix|>"),
    *("[e~[", "<|calls|>", "<end_of_sentence>", "</assistant>", "<|ifm|im_end|>", "<|role_end|>"),
    *("<｜hy_eos:opensource｜>", "<|end_of_msg|>", "<|content_model_end_sampling|>"),
)
"""A template does not say which of its tokens end a turn. These do in the known models."""
_SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]")
_LEAST_TRAILER = 100
_ADDED = re.compile(r"</?(?:seed:)?(?:think|tool_call|arg_key|arg_value)>")


def _tool(name: str, required: list[str], **properties: dict[str, Any]) -> dict[str, Any]:
    described = {key: node | {"description": key} for key, node in properties.items()}
    parameters = {"type": "object", "properties": described, "required": required}
    function = {"name": name, "description": "Does it", "parameters": parameters}
    return {"type": "function", "function": function}


_STRING = {"type": "string"}
_GUEST = {"type": "object", "properties": {"age": {"type": "integer"}, "name": _STRING}}
TOOLS = [
    _tool(
        "book_room",
        ["zone", "code"],
        at={"type": "string", "maxLength": 10},
        code=_STRING,
        guests={"type": "array", "items": _GUEST},
        late={"type": "boolean"},
        note=_STRING,
        price={"type": "number"},
        zone={"type": "string", "enum": ["east", "west"]},
    ),
    _tool("book", []),
]
BOOKING = {
    "name": "book_room",
    "arguments": {
        "zone": "west",
        "code": "007",
        "note": '  Say "hi" {to} <b>Zoë</b> \\ 🦩\n\n  twice ',
        "price": -12.5,
        "late": True,
        "guests": [{"age": 36, "name": "Ada, L."}, {}],
        "at": "noon",
    },
}
NO_ARGUMENTS = {"name": "book", "arguments": {}}
QUESTION = {"role": "user", "content": "Book a room."}
THOUGHT = "A room is wanted.\n\nSo 1 < 2."


class MismatchError(Exception):
    pass


def tokenizer_for(source: str, has_tag_tokens: bool = True) -> Tokenizer:
    """A small vocabulary, in which the template's tags are tokens as they are in its model's."""
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator([source, json.dumps([TOOLS, BOOKING])], trainer)
    # In gpt-oss's format and Solar's, <|end|> also ends the thinking.
    ends = ENDS if re.search(r"<\|(channel|begin)\|>", source) else (*ENDS, "<|end|>")
    pipeline.add_special_tokens(sorted({"<s>", *ends, *_SPECIAL.findall(source)}))
    pipeline.add_tokens(sorted(set(_ADDED.findall(source))) if has_tag_tokens else [])
    end_ids = [pipeline.token_to_id(end) for end in ends]
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(TokenizerFiles(pipeline, named, end_ids, {"default": source}, False))


def processor_of(tokenizer: Tokenizer) -> InputProcessor:
    no_media: Any = SimpleNamespace(image_token_id=None, image_margin="")
    return InputProcessor(tokenizer, Limits(32768, 30000, tokenizer.vocab_size), no_media)


def require_allowed(validated: ValidatedRequest, token_ids: list[int]) -> None:
    """Follows the request's matcher as the engine does, up to the end of the turn."""
    request, spelling = validated.request, validated.output.token_bytes
    assert request.new_matcher
    matcher = request.new_matcher()
    for index, token_id in enumerate([*token_ids, request.end_token_ids[0]]):
        rest = b"".join(spelling[i] for i in token_ids[index:])
        if matcher.is_complete() and not rest.strip():
            return
        mask = None if matcher.is_complete() else matcher.allowed()
        if matcher.is_complete() or not (mask is None or mask[token_id // 32] >> token_id % 32 & 1):
            raise MismatchError(f"the grammar forbids {rest[:40].decode(errors='replace')!r}")
        if index < len(token_ids):
            matcher.accept(token_id)


def read(options: OutputOptions, token_ids: list[int]) -> dict[str, Any]:
    """The answer that a stream's deltas join to."""
    processor = OutputProcessor(options, Generation(lambda _: None))
    updates = [*(Update([Token(i)]) for i in token_ids), Update([], "eos")]
    deltas = [processor.process(update) for update in updates]
    names, arguments = {}, dict[int, str]()
    for call in (call for delta in deltas for call in delta.tool_calls):
        names.setdefault(call.index, call.name)
        arguments[call.index] = arguments.get(call.index, "") + call.arguments
    try:
        calls = [{"name": names[i], "arguments": json.loads(arguments[i])} for i in names]
    except ValueError:
        raise MismatchError("the deltas join to no JSON") from None
    if calls != processor.tool_calls:
        raise MismatchError("the deltas differ from the calls")
    return {
        "reasoning": "".join(delta.reasoning for delta in deltas),
        "content": "".join(delta.content for delta in deltas),
        "calls": calls,
    }


class Pieces(dict[int, bytes]):
    decoding = Decoding.BYTE_LEVEL


def readings(options: OutputOptions, token_ids: list[int]) -> Iterator[dict[str, Any]]:
    """Token by token, byte by byte, and cut in two at every byte."""
    yield read(options, token_ids)
    shown = (i for i in token_ids if i not in options.hidden_ids)
    data = b"".join(options.token_bytes[i] for i in shown)
    singly = [data[i : i + 1] for i in range(len(data))]
    for pieces in (singly, *([data[:i], data[i:]] for i in range(len(data)))):
        spelled: Any = Pieces(enumerate(pieces))
        yield read(replace(options, token_bytes=spelled, hidden_ids=frozenset()), list(spelled))


def _printed(template: ChatTemplate, calls: list[dict[str, Any]], **variables: Any) -> str:
    """The chat up to the end of a turn with these calls, or "" if it does not hold them all."""
    for spell in (dict, partial(json.dumps, ensure_ascii=False)):
        functions = [call | {"arguments": spell(call["arguments"])} for call in calls]
        tool_calls = [
            {"id": f"abcdefgh{n}", "type": "function", "function": function}
            for n, function in enumerate(functions)
        ]
        thought = dict.fromkeys(("reasoning_content", "thinking"), THOUGHT) if variables else {}
        turn = {"role": "assistant", "content": "", "tool_calls": tool_calls} | thought
        text = template.probe([QUESTION, turn], TOOLS, variables=variables)
        if text.rpartition(QUESTION["content"])[2].count("book") >= len(calls):
            return text
    return ""


def _completion(printed: str, prompt: str, reasoning: ReasoningOptions | None) -> str:
    """What the model has to write. A prompt may open or close thinking that the turn lacks."""
    printed, prompt = (text.rpartition(QUESTION["content"])[2] for text in (printed, prompt))
    text = printed.removeprefix(common_start(printed, prompt)[0])
    if reasoning is None:
        return text
    before_name, end = text.partition("book")[0], reasoning.format.end
    if reasoning.phase is Phase.THINKING and end not in before_name:
        return end + text
    return (
        text.partition(end)[2] if reasoning.phase is Phase.ANSWER and end in before_name else text
    )


def round_trip(source: str, has_tag_tokens: bool = True) -> int:
    """Returns how many turns it tried. Raises `MismatchError` for the first that fails."""
    tokenizer = tokenizer_for(source, has_tag_tokens)
    template, processor = ChatTemplate(source, tokenizer.named_tokens), processor_of(tokenizer)
    cases = [([BOOKING], "auto", {}), ([NO_ARGUMENTS, BOOKING], "required", {})]
    thinking_on: dict[str, Any] = {"enable_thinking": True, "thinking": True}
    if template.mentions("no_think") and template.mentions("reasoning_effort"):  # Hy3's switch.
        thinking_on["reasoning_effort"] = "high"
    if THOUGHT in _printed(template, [BOOKING], **thinking_on):
        cases.append(([BOOKING], "required", thinking_on))
    num_tried = 0
    for calls, choice, variables in cases:
        if not (printed := _printed(template, calls, **variables)):
            continue
        inputs = {"tools": TOOLS, "tool_choice": choice, "chat_template_kwargs": variables}
        validated = processor.validate({"messages": [QUESTION]} | inputs)
        prompt = tokenizer.decode(validated.request.token_ids)
        free = processor.validate({"messages": [QUESTION], "chat_template_kwargs": variables})
        asked = template.probe([QUESTION], TOOLS, variables=variables)
        if not printed.startswith(asked):  # Command R+ puts instructions after the last turn.
            asked = asked.rpartition(QUESTION["content"])[2]
            trailer = "".join(common_start(printed[::-1], asked[::-1]))[::-1]
            if len(trailer) > _LEAST_TRAILER:
                printed, prompt = printed.removesuffix(trailer), prompt.replace(trailer, "")
        turn = tokenizer.encode(_completion(printed, prompt, free.output.reasoning))
        token_ids = list(takewhile(lambda token_id: token_id not in tokenizer.end_ids, turn))
        require_allowed(validated, token_ids)
        expected = {"reasoning": THOUGHT if variables else "", "content": "", "calls": calls}
        for reading in readings(validated.output, token_ids):
            if reading != expected:
                raise MismatchError(f"the parser reads {json.dumps(reading)[:90]}")
        num_tried += 1
    return num_tried


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    paths = sorted(
        path for folder in parser.parse_args().folders for path in folder.glob("*.jinja")
    )
    passed, failed, without_calls = [], [], []
    for path in paths:
        try:
            (passed if round_trip(path.read_text("utf-8")) else without_calls).append(path.stem)
        except (MismatchError, RequestError, SetupError) as error:
            failed.append(path.stem)
            print(f"{path.stem}: {error}")
    print(f"Print no calls: {', '.join(without_calls) or 'none'}")
    print(f"Passed: {len(passed)} of the {len(passed) + len(failed)} that print calls")


if __name__ == "__main__":
    main()
