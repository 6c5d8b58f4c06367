"""Stops a fine-tune whose configs name only its base model's end token."""

import copy
import logging
import re

from tokenmill.chat.reasoning import ReasoningModel
from tokenmill.chat.template import PROBE, ChatTemplate
from tokenmill.tokenizer.tokenizer import Tokenizer

_MARKER = re.compile(r"<.+>|\[.+\]")
"""Other added tokens may be ordinary text, such as "###" or "User", which an answer can hold."""

log = logging.getLogger(__name__)


def with_end_of_turn(tokenizer: Tokenizer) -> Tokenizer:
    """Adds the token that the chat template puts after an answer, if it puts no end token there."""
    if "default" not in tokenizer.chat_templates:
        return tokenizer
    template = ChatTemplate(tokenizer.chat_templates["default"], tokenizer.named_tokens)
    question, answer = template.say("user", "a"), template.say("assistant", PROBE)
    # Some templates close only the last turn with an end token, and some only the earlier ones.
    chats = ([question, answer], [question, answer, question])
    tails = [template.probe(chat).partition(PROBE)[2].lstrip() for chat in chats]
    if any(set(tokenizer.encode(tail)) & set(tokenizer.end_ids) for tail in tails):
        return tokenizer
    # Solar's template closes an answer with a token that also closes the thinking before one.
    thinking_end = ReasoningModel(template, set()).format.end
    closers = [
        (len(spelling), token_id)
        for token_id, spelling in tokenizer.added_tokens.items()
        if (tails[0] or tails[1]).startswith(spelling)
        and (token_id in tokenizer.special_ids or _MARKER.fullmatch(spelling))
        and spelling not in thinking_end
        and len(spelling.strip()) > 2
    ]
    if not closers:
        return tokenizer
    _, end_id = max(closers)
    log.info(
        "The chat template ends a turn with %s, which no config names. It ends the output too.",
        tokenizer.added_tokens[end_id],
    )
    tokenizer = copy.copy(tokenizer)
    tokenizer.end_ids = (*tokenizer.end_ids, end_id)
    return tokenizer
