"""Tries a grammar out, as a process of its own: the source on stdin, any objection on stdout.

llguidance limits most of its own work, but not all: a long chain of `$ref`s overflows its stack,
which ends the process. So a new grammar first runs here, with less stack than the server gives it
and with limits on time and memory. It imports nothing of Tokenmill's, to start quickly.
"""

import contextlib
import random
import resource
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS = 5
"""Of processor time, so that a busy server refuses nothing that an idle one takes."""
_MAX_MEMORY = 256 << 20
_STACK = 1 << 20
_NUM_STEPS = 64


def parser_limits() -> LLParserLimits:
    """Verbose errors would quote the output. Each lexer state takes up to 2 kB."""
    return LLParserLimits(max_lexer_states=50_000, verbose_errors=False)


def _objection(source: str) -> str:
    """Compiles the grammar and walks a little way through it, one byte at a time."""
    tokenizer = LLTokenizer("byte")
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=parser_limits())
    if matcher.is_error() or matcher.get_grammar_warnings():
        return matcher.get_error() or matcher.get_grammar_warnings()[0]
    draw = random.Random(0)
    for _ in range(_NUM_STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if not allowed or not matcher.consume_token(draw.choice(allowed)):
            break
    return matcher.get_error()


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    source = sys.stdin.buffer.read().decode()
    objections = ["llguidance fails on it"]
    threading.stack_size(_STACK)
    thread = threading.Thread(target=lambda: objections.append(_objection(source)))
    thread.start()
    thread.join()
    sys.stdout.buffer.write(objections[-1].encode()[:4096])


if __name__ == "__main__":
    _main()
