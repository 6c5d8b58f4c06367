"""`tokenmill chat`, through a pipe and at a terminal."""

from contextlib import closing

import pexpect

from tests.support.hub import model_folder
from tests.support.server import TIMEOUT, TOKENMILL, clean_environment, run_tokenmill
from tokenmill import LLM


def test_a_conversation_remembers_until_it_is_cleared(tmp_path):
    lines = ["My name is Ada.", "What is my name?", "/clear", "/system Be rude.", "/sytem", "Hi"]
    flags = ["-i", "temperature=0", "-i", "max_tokens=10", "-i", "stop=\n"]
    result = run_tokenmill(
        "chat", model_folder(), *flags, stdin="\n".join(lines), cwd=tmp_path, model="./unused"
    )
    assert result.returncode == 0, result.stderr
    with LLM(model_folder(), kv_cache_tokens=256) as llm:

        def answer(*turns, **inputs):
            roles = ["user", "assistant", "user"]
            messages = [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]
            return llm.generate(
                messages=messages, temperature=0, max_tokens=10, stop="\n", **inputs
            ).text

        first = answer(lines[0])
        expected = [
            first,
            answer(lines[0], first, lines[1]),
            answer("Hi", system_prompt="Be rude."),
        ]
    assert result.stdout.splitlines() == expected


def test_at_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_answer(tiny_model, tmp_path):
    endless = ["-i", "min_tokens=60000"]
    program, *arguments = [*TOKENMILL, "chat", str(tiny_model), *endless]
    environment = clean_environment() | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with closing(pexpect.spawn(program, arguments, TIMEOUT, cwd=tmp_path, env=environment)) as chat:
        chat.expect("Loading ")
        chat.expect(">>>")
        chat.send("clear\x01/\r")  # Ctrl-A goes to the line's start
        chat.expect("is cleared")
        chat.expect(">>>")
        chat.send("Hi\r")
        chat.read(1000)
        chat.sendintr()
        chat.expect(">>>")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0
