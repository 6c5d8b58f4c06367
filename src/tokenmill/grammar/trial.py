"""Tries a grammar out, in a process of its own.

llguidance limits most of its own work, but not all: a long chain of `$ref`s overflows its stack,
which ends the process. So a new grammar first runs here, with less stack than the server gives it
and with limits on time and memory. It imports nothing of Tokenmill's, to start quickly.

The source comes on stdin. Stdout gets the bytes of memory taken, a line break, and any objection.
"""

import contextlib
import random
import resource
import sys
import threading
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS = 5
"""Of processor time, so that a busy server refuses nothing that an idle one takes."""
_MAX_MEMORY = 128 << 20
_STACK = 1 << 20
_NUM_STEPS = 64


def parser_limits() -> LLParserLimits:
    """Verbose errors would quote the output. Each lexer state takes up to 2 kB."""
    return LLParserLimits(max_items_in_row=8000, max_lexer_states=50_000, verbose_errors=False)


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * resource.getpagesize() if statm.exists() else 0


def _report(source: str) -> str:
    """Compiles the grammar and walks a little way through it, one byte at a time."""
    before = _resident_bytes()
    matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0, limits=parser_limits())
    if matcher.is_error() or matcher.get_grammar_warnings():
        return f"0\n{matcher.get_error() or matcher.get_grammar_warnings()[0]}"
    draw = random.Random(0)
    for _ in range(_NUM_STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if not allowed or not matcher.consume_token(draw.choice(allowed)):
            break
    return f"{_resident_bytes() - before}\n{matcher.get_error()}"


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    source = sys.stdin.buffer.read().decode()
    reports = ["0\nllguidance fails on it"]
    threading.stack_size(_STACK)
    thread = threading.Thread(target=lambda: reports.append(_report(source)))
    thread.start()
    thread.join()
    sys.stdout.buffer.write(reports[-1].encode())


if __name__ == "__main__":
    _main()
