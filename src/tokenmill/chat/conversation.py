"""The caller's text and images as a list of messages, whichever inputs they came in."""

from collections.abc import Sequence

from tokenmill.errors import Code, RequestError
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.messages import Message, image_part, text_message, text_part
from tokenmill.inputs.schema import Inputs

MAX_SLOTS = 16


def conversation_of(inputs: Inputs) -> list[Message]:
    """The messages, without `system_prompt`, which each prompt format places in its own way."""
    messages = list(inputs.messages) or [text_message("user", inputs.prompt)]
    if inputs.image:
        asked = [index for index, message in enumerate(messages) if message.role == "user"]
        if not asked:
            raise invalid("image needs a user's message to go with. Add one to messages.")
        last = messages[asked[-1]]
        messages[asked[-1]] = last.with_content([*map(image_part, inputs.image), *last.content])
    if inputs.system_prompt and messages[0].role == "system":
        raise invalid("system_prompt and a system message were both given. Send one of them.")
    if inputs.continue_final_message:
        _check_continuation(messages[-1])
    if inputs.prompt_template is not None:
        _check_raw_template(inputs.prompt_template, inputs)
    elif not (inputs.suffix or any(m.tool_calls or m.image_urls or any(m.texts) for m in messages)):
        raise prompt_required()
    return messages


def prompt_required() -> RequestError:
    return RequestError(
        Code.PROMPT_REQUIRED, "There is nothing to continue from. Send prompt or messages."
    )


def _check_continuation(last: Message) -> None:
    ends_in_image = last.content and last.content[-1].is_image
    if last.role != "assistant" or last.tool_calls or ends_in_image:
        raise invalid(
            "continue_final_message needs messages that end with an assistant's text, without "
            "tool_calls. Add it, or leave the input out."
        )


def _check_raw_template(template: str, inputs: Inputs) -> None:
    texts = {"prompt": inputs.prompt, "system_prompt": inputs.system_prompt}
    for name, text in texts.items():
        if text and f"{{{name}}}" not in template:
            raise RequestError(
                Code.BAD_PROMPT_TEMPLATE,
                f"prompt_template has no {{{name}}}, so the {name} would be lost. "
                f"Put {{{name}}} where it belongs.",
            )
    if (num_slots := sum(template.count(f"{{{name}}}") for name in texts)) > MAX_SLOTS:
        raise invalid(f"prompt_template has {num_slots} slots. Use at most {MAX_SLOTS}.")


def image_urls(messages: Sequence[Message]) -> list[str]:
    return [url for message in messages for url in message.image_urls]


def with_last_characters(message: Message, count: int) -> Message:
    """Keeps the end of the message's text, and all its images."""
    parts = []
    for part in reversed(message.content):
        parts.append(part if part.is_image else text_part(part.text[-count:] if count else ""))
        count = max(0, count - len(part.text)) if not part.is_image else count
    return message.with_content(parts[::-1])
