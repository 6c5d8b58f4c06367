"""`tokenmill chat`."""

import sys
from collections.abc import Callable
from contextlib import closing, suppress

import typer

from tokenmill.entrypoints.cli.arguments import inputs_from_flags
from tokenmill.entrypoints.cli.model import loaded
from tokenmill.entrypoints.cog.schema import read_signature
from tokenmill.entrypoints.python.results import pieces_of
from tokenmill.errors import RequestError
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import read_settings

_HELP = (
    "/system TEXT sets the instructions, /clear starts over, and /exit or Ctrl-D leaves. "
    "Ctrl-C stops an answer."
)
_CUT_SHORT = {"length": "max_tokens", "context": "the end of the context"}


def run(model: str | None, flags: list[str]) -> None:
    inputs = inputs_from_flags(flags, read_signature().inputs)
    with loaded(read_settings(model=model)) as service:
        conversation = Conversation(service, inputs)
        read_line = _line_reader()
        _note(f"{service.model_name}. {_HELP}")
        with suppress(EOFError):
            while True:
                with suppress(KeyboardInterrupt):
                    conversation.take(read_line())


class Conversation:
    def __init__(self, service: Service, inputs: dict[str, object]) -> None:
        self._service = service
        self._inputs = {"truncate": "left", "max_tokens": service.limits.context_length} | inputs
        if inputs.keys() & {"max_new_tokens", "max_completion_tokens"}:
            self._inputs["max_tokens"] = inputs.get("max_tokens")
        self._messages: list[dict[str, str]] = []
        # Fails now, and not at every turn, on a bad input or a model without a chat template.
        Prediction(service).validate(
            self._inputs | {"messages": [{"role": "user", "content": "Hi"}]}
        )

    def take(self, line: str) -> None:
        """Raises `EOFError` when the person leaves."""
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/exit" | "/quit" | "/bye"]:
                raise EOFError
            case ["/clear"]:
                self._messages.clear()
                _note("The conversation is cleared.")
            case ["/system", *text]:
                self._inputs["system_prompt"] = "".join(text).strip()
                _note(f"The instructions are {'set' if text else 'removed'}.")
            case [word, *_] if word[0] == "/" and word[1:].isalpha():
                _note(_HELP)
            case _:
                try:
                    self._answer({"role": "user", "content": line.rstrip("\r\n")})
                except RequestError as error:
                    _note(str(error))

    def _answer(self, question: dict[str, str]) -> None:
        prediction = Prediction(self._service)
        validated = prediction.validate(self._inputs | {"messages": [*self._messages, question]})
        answer, is_thinking = "", False
        try:
            with closing(pieces_of(prediction, validated)) as pieces:
                for piece in pieces:
                    if piece.reasoning:
                        is_thinking = True
                        _note(piece.reasoning, ends_line=False)
                    if piece and is_thinking:
                        is_thinking = False
                        _note("\n")
                    answer += piece
                    print(piece, end="", flush=True)
        finally:
            print(flush=True)
            # What the person has read of a stopped answer is part of the conversation.
            if answer:
                self._messages += [question, {"role": "assistant", "content": answer}]
        if calls := prediction.metrics.get("tool_calls"):
            _note(f"The model calls {calls}.")
        if limit := _CUT_SHORT.get(prediction.outcome):
            _note(f"The answer reached {limit}.")


def _line_reader() -> Callable[[], str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return input
    from prompt_toolkit import PromptSession

    return PromptSession[str](">>> ").prompt


def _note(text: str, ends_line: bool = True) -> None:
    """On stderr, so that a pipe gets the answers alone."""
    typer.secho(text, dim=True, err=True, nl=ends_line)
