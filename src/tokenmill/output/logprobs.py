"""Log probabilities as metrics that survive JSON."""

from typing import Any

from tokenmill.backends.step import Token
from tokenmill.tokenizer.token_bytes import TokenBytes

LOWEST_LOGPROB = -9999.0
"""JSON has no minus infinity. OpenAI's API uses the same floor."""


def json_safe(logprob: float | None) -> float:
    return float(logprob) if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def logprobs_entry(token: Token, token_bytes: TokenBytes) -> dict[str, Any]:
    def describe(token_id: int, logprob: float | None) -> dict[str, Any]:
        text = token_bytes[token_id].decode(errors="backslashreplace")
        return {"token": text, "id": int(token_id), "logprob": json_safe(logprob)}

    return describe(token.id, token.logprob) | {"top": [describe(*other) for other in token.top]}
